from functools import partial

import torch
from torch import Tensor

from jitops.families.sampling import Function, Random, Sample
from jitops.pytorch.dtypes import fp8_dtype


def _per_tensor(op: Function, random: Random) -> list[Tensor]:
    out, scale = random.normal(40, 1024, dtype=torch.int8), torch.full((1,), 0.03, device=random.device)
    op(out, random.normal(40, 1024), scale)
    return [out, scale]


def _dynamic(groups: int, activation: int, op: Function, random: Random) -> list[Tensor]:
    out, scales = (
        random.normal(9, 4096, dtype=fp8_dtype(random.device)),
        random.normal(9, groups, dtype=torch.float32),
    )
    op(
        out,
        random.normal(9, 8192 if activation else 4096),
        scales,
        4096 // groups,
        False,
        activation,
        None,
        None,
        1,
    )
    return [out, scales]


SAMPLES = [
    Sample("static_per_tensor_quant", torch.float16, _per_tensor),
    Sample("dynamic_per_tensor_quant", torch.float16, _per_tensor),
    Sample("dynamic_quant", torch.bfloat16, partial(_dynamic, 1, 0)),
    Sample("dynamic_quant", torch.bfloat16, partial(_dynamic, 32, 1)),
]
