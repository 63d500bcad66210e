"""MXFP8 in plain torch."""

import torch
from torch import Tensor

BLOCK = 32
_LARGEST_CODE = 448
_LARGEST_SCALE = 254


def _power_of(scales: Tensor) -> Tensor:
    """2 ** (scales - 127), from its bits: exp2 need not be exact, nor give a subnormal."""
    return (scales.int() << 23).clamp(min=1 << 22).view(torch.float32)


def quantize_mxfp8(input: Tensor, dim: int = -1) -> tuple[Tensor, Tensor]:
    dim %= input.ndim
    blocks = input.float().unflatten(dim, (input.shape[dim] // BLOCK, BLOCK))
    amax = blocks.abs().where(~blocks.isnan(), 0).amax(dim + 1, keepdim=True)
    ratio = (amax * (1 / _LARGEST_CODE)).view(torch.int32)
    scales = ((ratio + 0x7FFFFF) >> 23).clamp(max=_LARGEST_SCALE).where(ratio > 1 << 22, 0)
    codes = (blocks * _power_of(_LARGEST_SCALE - scales)).clamp(-_LARGEST_CODE, _LARGEST_CODE)
    return codes.to(torch.float8_e4m3fn).flatten(dim, dim + 1), scales.squeeze(dim + 1).to(torch.uint8)


def dequantize_mxfp8(
    codes: Tensor, scales: Tensor, dim: int = -1, dtype: torch.dtype = torch.bfloat16
) -> Tensor:
    powers = _power_of(scales).where(scales <= _LARGEST_SCALE, torch.nan)
    return (codes.float() * powers.repeat_interleave(BLOCK, dim)).to(dtype)
