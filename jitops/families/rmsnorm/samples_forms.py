import torch
from torch import Tensor

from jitops.families.sampling import Function, Random, Sample
from jitops.pytorch.dtypes import fp8_dtype

OPS = "quantised_forms"


def _into(op: Function, random: Random) -> list[Tensor]:
    op(out := random.normal(9, 2048), random.normal(9, 2048), random.normal(2048), 1e-6, True)
    return [out]


def _gemma(op: Function, random: Random) -> list[Tensor]:
    out, scales = (
        random.normal(9, 2048, dtype=fp8_dtype(random.device)),
        random.normal(9, 1, dtype=torch.float32),
    )
    op(out, scales, None, random.normal(9, 2048), None, None, random.normal(2048), 1e-6, 0, 0, False)
    return [out, scales]


def _static(op: Function, random: Random) -> list[Tensor]:
    out, scale = (
        random.normal(9, 2048, dtype=fp8_dtype(random.device)),
        torch.full((1,), 0.03, device=random.device),
    )
    op(out, scale, None, random.normal(9, 2048), None, None, random.normal(2048), 1e-6, False)
    return [out]


SAMPLES = [
    Sample("rmsnorm", torch.bfloat16, _into),
    Sample("gemma_norm_quant", torch.bfloat16, _gemma),
    Sample("static_norm_quant", torch.bfloat16, _static),
]
