from functools import partial

import torch
from torch import Tensor

from jitops.families.sampling import FLOAT_DTYPES, Function, Random, Sample


def _training(op: Function, random: Random) -> list[Tensor]:
    return [op(random.normal(33, 2, 8, 128), 100 * random.normal(33, 1, 1, 128, dtype=torch.float32))]


def _backward(op: Function, random: Random) -> list[Tensor]:
    return [op(random.normal(9, 2, 3, 111), random.normal(9, 1, 1, 22), 1, True, True)]


def _serving(op: Function, random: Random, rotate_style: int = 0, rounding: str = "fp32") -> list[Tensor]:
    query, key = random.normal(17, 1, 32, 128), random.normal(17, 1, 8, 128)
    cos, sin = random.normal(64, 1, 1, 128).chunk(2, -1)
    positions = 3 * torch.arange(17, device=random.device)[:, None]
    op(query, key, cos, sin, positions, rotate_style, True, False, rounding=rounding)
    return [query, key]


_SERVING = "rope_cached_positions_2c_fwd_inplace"
SAMPLES = [
    *(Sample("apply_rotary_pos_emb", dtype, _training) for dtype in FLOAT_DTYPES),
    Sample("rope_bwd", torch.bfloat16, _backward),
    Sample(_SERVING, torch.bfloat16, _serving),
    Sample(_SERVING, torch.bfloat16, partial(_serving, rotate_style=1, rounding="native")),
    Sample(_SERVING, torch.bfloat16, partial(_serving, rotate_style=2, rounding="fma")),
]
