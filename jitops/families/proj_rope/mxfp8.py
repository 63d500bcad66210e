"""The MXFP8 quantiser and its inverse."""

import torch
from torch import Tensor

from jitops.families.arguments import FLOATS, check_float_dtype, given, integer
from jitops.families.proj_rope import reference_mxfp8 as reference
from jitops.families.proj_rope.modules import mxfp8_kernels
from jitops.families.proj_rope.reference_mxfp8 import BLOCK
from jitops.loader.table import Dtype, Table, Value
from jitops.pytorch.op import op

__all__ = ["dequantize_mxfp8", "quantize_mxfp8"]

CODE_DTYPE = torch.float8_e4m3fn


def _shape_of_scales(name: str, tensor: Tensor, dim: int) -> list[int]:
    shape, dim = list(tensor.shape), integer("dim", dim)
    if not -len(shape) <= dim < len(shape):
        raise ValueError(f"{name} has shape {shape}, and so no dimension {dim}")
    if shape[dim] % BLOCK:
        raise ValueError(f"{name} has shape {shape}, but dimension {dim} must be a multiple of {BLOCK}")
    shape[dim] //= BLOCK
    return shape


def check_scales(name: str, scales: Tensor, codes_name: str, codes: Tensor, dim: int) -> None:
    if given(name, scales).dtype != torch.uint8:
        raise TypeError(f"{name} must be uint8, not {scales.dtype}")
    expected = _shape_of_scales(codes_name, codes, dim)
    if list(scales.shape) != expected:
        raise ValueError(
            f"{name} has shape {list(scales.shape)}, but must have {expected}: "
            f"a scale for every {BLOCK} elements along dimension {dim} of {codes_name}"
        )


def _quantize_in_torch(codes: Tensor, scales: Tensor, input: Tensor, dim: int) -> None:
    for output, result in zip((codes, scales), reference.quantize_mxfp8(input, dim), strict=True):
        output.copy_(result)


@op(
    Table({"DTYPE": Dtype("input")}, [mxfp8_kernels]),
    name="quantize_mxfp8",
    fallback=_quantize_in_torch,
)
def quantize(input: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    scales = input.new_empty(_shape_of_scales("input", input, dim), dtype=torch.uint8)
    return input.new_empty(input.shape, dtype=CODE_DTYPE), scales


def _dequantize_in_torch(values: Tensor, codes: Tensor, scales: Tensor, dim: int, dtype: int) -> None:
    values.copy_(reference.dequantize_mxfp8(codes, scales, dim, FLOATS[dtype]))


@op(
    Table({"DTYPE": Value("dtype", FLOATS)}, [mxfp8_kernels]),
    name="dequantize_mxfp8",
    fallback=_dequantize_in_torch,
)
def dequantize(codes: Tensor, scales: Tensor, dim: int, dtype: int) -> Tensor:
    """`dtype` is an index into FLOATS, as saved graphs hold it."""
    return codes.new_empty(codes.shape, dtype=FLOATS[dtype])


def quantize_mxfp8(input: Tensor, dim: int = -1) -> tuple[Tensor, Tensor]:
    """Returns e4m3fn codes shaped like input, and a uint8 E8M0 scale for every 32 of them along dim."""
    check_float_dtype("input", given("input", input).dtype)
    _shape_of_scales("input", input, dim)
    return quantize(input.contiguous(), dim)


def dequantize_mxfp8(
    codes: Tensor, scales: Tensor, dim: int = -1, dtype: torch.dtype = torch.bfloat16
) -> Tensor:
    """Returns codes * 2 ** (scales - 127), rounded once to dtype. A scale of 255 gives NaN."""
    if given("codes", codes).dtype != CODE_DTYPE:
        raise TypeError(f"codes must be float8_e4m3fn, not {codes.dtype}")
    check_float_dtype("dtype", dtype)
    check_scales("scales", scales, "codes", codes, dim)
    return dequantize(codes.contiguous(), scales.contiguous(), dim, FLOATS.index(dtype))
