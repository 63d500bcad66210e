from functools import partial

import torch
from torch import Tensor

from jitops.families.proj_rope.reference_mxfp8 import quantize_mxfp8
from jitops.families.sampling import FLOAT_DTYPES, Function, Random, Sample


def _project(rounding: str, w_out_in: bool, op: Function, random: Random) -> list[Tensor]:
    tokens, depth, heads = 128, 96, 2
    # Whole numbers sum to the same in any order, so the scales can be compared exactly.
    x, w = ((4 * random.normal(rows, depth)).round() for rows in (tokens, heads * 192))
    tables = random.normal(tokens, 64), random.normal(tokens, 64)
    return list(op(x, w if w_out_in else w.T.contiguous(), *tables, w_out_in=w_out_in, rounding=rounding))


def _quantize(op: Function, random: Random) -> list[Tensor]:
    return [output for dim in (0, 1) for output in op(random.normal(64, 96), dim)]


def _dequantize(op: Function, random: Random) -> list[Tensor]:
    return [op(*quantize_mxfp8(random.normal(64, 96), dim), dim, random.dtype) for dim in (0, 1)]


SAMPLES = [
    Sample("gemm_proj_rope_mxfp8", torch.bfloat16, partial(_project, "fp32", True)),
    Sample("gemm_proj_rope_mxfp8", torch.bfloat16, partial(_project, "fma", False)),
    *(Sample("quantize_mxfp8", dtype, _quantize) for dtype in FLOAT_DTYPES),
    *(Sample("dequantize_mxfp8", dtype, _dequantize) for dtype in FLOAT_DTYPES),
]
