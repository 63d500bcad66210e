import torch
from torch import Tensor

from jitops.families.sampling import FLOAT_DTYPES, Function, Random, Sample
from jitops.pytorch.dtypes import fp8_dtype


def _norm(op: Function, random: Random) -> list[Tensor]:
    return [op(random.normal(64, 8192), random.normal(8192), 1e-6)]


def _norm_with_fp32_weight(op: Function, random: Random) -> list[Tensor]:
    return [op(random.normal(64, 4096), random.normal(4096, dtype=torch.float32), 1e-6)]


def _add_norm(op: Function, random: Random) -> list[Tensor]:
    out, input, residual = (random.normal(33, 3584) for _ in range(3))
    op(out, input, residual, residual, random.normal(3584), 1e-6)
    return [out, residual]


def _backward(op: Function, random: Random) -> list[Tensor]:
    return list(op(random.normal(70, 2048), random.normal(70, 2048), random.normal(2048), 1e-6, 0)[:2])


def _add_norm_quant(op: Function, random: Random) -> list[Tensor]:
    out, scales = (
        random.normal(9, 4096, dtype=fp8_dtype(random.device)),
        random.normal(9, 32, dtype=torch.float32),
    )
    input, residual = random.normal(9, 4096), random.normal(9, 4096)
    op(out, scales, None, input, residual, residual, random.normal(4096), 1e-6, 0, 128, False)
    return [out, scales, residual]


SAMPLES = [
    *(Sample("rms_norm", dtype, _norm) for dtype in FLOAT_DTYPES),
    Sample("rms_norm", torch.bfloat16, _norm_with_fp32_weight),
    *(Sample("rmsnorm2d_fwd_with_add", dtype, _add_norm) for dtype in FLOAT_DTYPES),
    *(Sample("rms_norm_backward", dtype, _backward) for dtype in FLOAT_DTYPES),
    Sample("norm_quant", torch.bfloat16, _add_norm_quant),
]
