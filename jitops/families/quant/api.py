"""Quantisation to int8 or fp8, with a scale for each tensor, token or group."""

import enum
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from jitops.families.activation.kinds import ACTIVATIONS as ACTIVATIONS
from jitops.families.activation.kinds import kind_of
from jitops.families.arguments import integer, width_of
from jitops.families.quant import reference
from jitops.families.quant.modules import kernels
from jitops.loader.table import Dtype, Table
from jitops.pytorch.dtypes import fp8_dtype, fp8_e8m0
from jitops.pytorch.op import op

__all__ = [
    "QuantType",
    "act_mul_and_fp8_group_quant",
    "dynamic_per_tensor_quant",
    "dynamic_per_token_scaled_quant",
    "fp8_dtype",
    "get_hip_quant",
    "get_triton_quant",
    "per_group_quant_hip",
    "per_tensor_quant_hip",
    "per_token_quant_hip",
    "static_per_tensor_quant",
]


class QuantType(enum.Enum):
    No = 0
    per_Tensor = 1
    per_Token = 2
    per_1x32 = 3
    per_1x128 = 4
    per_128x128 = 5


_TABLE = Table({"DTYPE": Dtype("input"), "CODE": Dtype("out")}, [kernels])


@op(
    _TABLE,
    mutates=["out"],
    fallback=reference.static_per_tensor_quant,
)
def static_per_tensor_quant(out: Tensor, input: Tensor, scale: Tensor) -> None:
    """Writes input / scale to out, rounded to nearest even and saturated."""


@op(
    _TABLE,
    mutates=["out", "scale"],
    fallback=reference.dynamic_per_tensor_quant,
)
def dynamic_per_tensor_quant(out: Tensor, input: Tensor, scale: Tensor) -> None:
    """Writes the scale that fits input's largest magnitude to out's dtype, and the quantised input."""


@op(
    _TABLE,
    mutates=["out", "scales"],
    fallback=reference.dynamic_quant,
)
def dynamic_quant(
    out: Tensor,
    input: Tensor,
    scales: Tensor,
    group_size: int,
    shuffled: bool,
    activation: int,
    scale_ub: Tensor | None,
    num_rows: Tensor | None,
    num_rows_factor: int,
) -> None:
    """The op behind every per-token (`group_size` 0) and per-group entry point."""


def group_count(width: int, group_size: int) -> int:
    if type(group_size) is not int:
        group_size = integer("group_size", group_size)
    if group_size <= 0:
        raise ValueError(f"group_size must be positive, and is {group_size}")
    return (width + group_size - 1) // group_size


def empty_scales(input: Tensor, width: int, group_size: int, dtype: torch.dtype = torch.float32) -> Tensor:
    """For rows that have input's leading dimensions and that width."""
    return input.new_empty((*input.shape[:-1], group_count(width, group_size)), dtype=dtype)


def dynamic_per_token_scaled_quant(
    out: Tensor,
    input: Tensor,
    scales: Tensor,
    scale_ub: Tensor | None = None,
    shuffle_scale: bool = False,
    num_rows: Tensor | None = None,
    num_rows_factor: int = 1,
) -> None:
    """Quantises each row of input with a scale of its own.

    If input is a view of out's shape with shorter rows, those are groups of out's rows, and shuffle_scale
    writes their scales column-major. scale_ub caps each row's amax. With num_rows, an int32 on the device,
    only out's first num_rows * num_rows_factor rows are written, and a column of shuffled scales is as long.
    """
    width, out_width = width_of("input", input), width_of("out", out)
    group_size = 0
    if input.shape != out.shape and input.numel() == out.numel() and width and out_width % width == 0:
        input, group_size = input.reshape(out.shape), width
    dynamic_quant(out, input, scales, group_size, shuffle_scale, 0, scale_ub, num_rows, num_rows_factor)


def _refuse_static(scale: Tensor | None) -> None:
    if scale is not None:
        raise NotImplementedError("a given scale is supported per tensor only: pass scale=None")


def per_tensor_quant_hip(
    x: Tensor,
    scale: Tensor | None = None,
    quant_dtype: torch.dtype = torch.int8,
    num_rows: Tensor | None = None,
    num_rows_factor: int = 1,
) -> tuple[Tensor, Tensor]:
    """The codes, and the scale: the given one, or one that fits x."""
    if num_rows is not None or num_rows_factor != 1:
        raise NotImplementedError("num_rows is supported per token and per group only")
    out = torch.empty_like(x, dtype=quant_dtype, memory_format=torch.contiguous_format)
    if scale is None:
        dynamic_per_tensor_quant(out, x, scale := x.new_empty(1, dtype=torch.float32))
    else:
        static_per_tensor_quant(out, x, scale)
    return out, scale.view(1)


def per_token_quant_hip(
    x: Tensor,
    scale: Tensor | None = None,
    quant_dtype: torch.dtype = torch.int8,
    num_rows: Tensor | None = None,
    num_rows_factor: int = 1,
) -> tuple[Tensor, Tensor]:
    """The codes, and scales of shape [..., 1]."""
    return per_group_quant_hip(
        x, scale, quant_dtype, max(width_of("x", x), 1), False, num_rows, num_rows_factor
    )


def _swizzled(scales: Tensor) -> Tensor:
    """Tiles of 32 rows by 8 groups, each ordered by group % 4, row % 16, group // 4 and row // 16."""
    rows, groups = math.prod(scales.shape[:-1]), scales.shape[-1]
    if rows % 32 or groups % 8:
        raise ValueError(
            "transpose_scale swizzles e8m0 scales only if x has a multiple of 32 rows and of 8 groups, "
            f"not {rows} and {groups}"
        )
    return scales.view(rows // 32, 2, 16, groups // 8, 2, 4).permute(0, 3, 5, 2, 4, 1).reshape(scales.shape)


def per_group_quant_hip(
    x: Tensor,
    scale: Tensor | None = None,
    quant_dtype: torch.dtype = torch.int8,
    group_size: int = 128,
    transpose_scale: bool = False,
    num_rows: Tensor | None = None,
    num_rows_factor: int = 1,
    scale_type: torch.dtype = torch.float32,
) -> tuple[Tensor, Tensor]:
    """The codes, and scales of shape [..., ceil(width / group_size)], column-major if transpose_scale.

    A scale_type of float8_e8m0fnu rounds each scale up to a power of two. For groups of 32, transpose_scale
    then swizzles them as AMD's matrix instructions load them.
    """
    _refuse_static(scale)
    swizzles = False
    if scale_type is not torch.float32:
        if scale_type is not fp8_e8m0:
            raise TypeError(f"scale_type must be float32 or float8_e8m0fnu, not {scale_type}")
        if transpose_scale and group_size == 32:
            swizzles, transpose_scale = True, False
    # Compilers know more of bytes than of e8m0.
    scales = empty_scales(
        x, width_of("x", x), group_size, torch.uint8 if scale_type is fp8_e8m0 else scale_type
    )
    out = torch.empty_like(x, dtype=quant_dtype, memory_format=torch.contiguous_format)
    dynamic_quant(out, x, scales, group_size, transpose_scale, 0, None, num_rows, num_rows_factor)
    if scale_type is fp8_e8m0:
        scales = (_swizzled(scales) if swizzles else scales).view(scale_type)
    return out, scales


def _unquantised(x: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, None]:
    return x, None


def get_hip_quant(qType: QuantType) -> Callable[..., tuple[Tensor, Tensor | None]]:
    """The function that quantises in that way, and returns the codes and scales."""
    if not isinstance(qType, QuantType):
        raise TypeError(f"qType must be a jitops.QuantType, not {qType!r}")
    functions: dict[QuantType, Callable[..., tuple[Tensor, Tensor | None]]] = {
        QuantType.No: _unquantised,
        QuantType.per_Tensor: per_tensor_quant_hip,
        QuantType.per_Token: per_token_quant_hip,
        QuantType.per_1x128: per_group_quant_hip,
    }
    if qType not in functions:
        raise NotImplementedError(f"{qType} is not implemented")
    return functions[qType]


# AITER's has other kernels behind the same calls.
get_triton_quant = get_hip_quant


def act_mul_and_fp8_group_quant(
    x: Tensor, activation: str, group_size: int, dtype_quant: torch.dtype | None = None
) -> tuple[Tensor, Tensor]:
    """Quantises activation(x's first half) * x's second half by groups, to the device's fp8 by default."""
    kind = kind_of(activation)
    width = width_of("x", x) // 2
    scales = empty_scales(x, width, group_size)
    out = x.new_empty((*x.shape[:-1], width), dtype=dtype_quant or fp8_dtype(x.device))
    dynamic_quant(out, x, scales, group_size, False, kind, None, None, 1)
    return out, scales
