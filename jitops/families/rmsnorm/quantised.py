"""RMSNorm, alone or after a residual add, fused with quantisation of its unrounded result."""

import torch
from torch import Tensor

from jitops.families.arguments import width_of
from jitops.families.quant.api import group_count
from jitops.families.rmsnorm import reference
from jitops.families.rmsnorm.api import rms_norm
from jitops.families.rmsnorm.modules import mixed_quantising_kernels, quantising_kernels
from jitops.loader.table import Dtype, Row, Table
from jitops.pytorch.dtypes import fp8_dtype
from jitops.pytorch.op import op

__all__ = [
    "fused_rms_fp8_group_quant",
    "rmsnorm2d_fwd_with_add_dynamicquant",
    "rmsnorm2d_fwd_with_dynamicquant",
]

_FACTS = {"DTYPE": Dtype("input"), "CODE": Dtype("out"), "WEIGHT": Dtype("weight")}
TABLE = Table(_FACTS, [Row(quantising_kernels, same=("DTYPE", "WEIGHT")), mixed_quantising_kernels])


@op(TABLE, mutates=["out", "yscale", "unquantised", "residual_out"], fallback=reference.norm_quant)
def norm_quant(
    out: Tensor,
    yscale: Tensor,
    unquantised: Tensor | None,
    input: Tensor,
    residual_in: Tensor | None,
    residual_out: Tensor | None,
    weight: Tensor,
    epsilon: float,
    use_model_sensitive_rmsnorm: int,
    group_size: int,
    shuffle_scale: bool,
) -> None:
    """The op behind every entry point here."""


def weight_for_kernels(weight: Tensor, input: Tensor) -> Tensor:
    """They take the rows' dtype or float32. Widening the rarer weights spares twelve libraries."""
    is_narrow = isinstance(weight, Tensor) and weight.dtype in (torch.bfloat16, torch.float16)
    return weight.float() if is_narrow and weight.dtype is not getattr(input, "dtype", None) else weight


def rmsnorm2d_fwd_with_dynamicquant(
    out: Tensor,
    input: Tensor,
    yscale: Tensor,
    weight: Tensor,
    epsilon: float,
    use_model_sensitive_rmsnorm: int = 0,
    group_size: int = 0,
    shuffle_scale: bool = False,
) -> None:
    """Writes the norm's codes to out, and to yscale a scale for each row, or each `group_size` elements."""
    norm_quant(
        out,
        yscale,
        None,
        input,
        None,
        None,
        weight_for_kernels(weight, input),
        epsilon,
        use_model_sensitive_rmsnorm,
        group_size,
        shuffle_scale,
    )


def rmsnorm2d_fwd_with_add_dynamicquant(
    out: Tensor,
    input: Tensor,
    residual_in: Tensor,
    residual_out: Tensor,
    yscale: Tensor,
    weight: Tensor,
    epsilon: float,
    use_model_sensitive_rmsnorm: int = 0,
    group_size: int = 0,
    shuffle_scale: bool = False,
) -> None:
    """As rmsnorm2d_fwd_with_dynamicquant, of input + residual_in, which it also writes to residual_out."""
    options = (epsilon, use_model_sensitive_rmsnorm, group_size, shuffle_scale)
    norm_quant(
        out, yscale, None, input, residual_in, residual_out, weight_for_kernels(weight, input), *options
    )


def second_norm(inp2: Tensor | None, inp2_weight: Tensor | None, inp2_epsilon: float | None) -> Tensor | None:
    if inp2 is None and inp2_weight is None:
        return None
    if inp2 is None or inp2_weight is None or inp2_epsilon is None:
        raise ValueError("inp2 needs inp2_weight and inp2_epsilon, and inp2_weight needs inp2")
    return rms_norm(inp2, inp2_weight, inp2_epsilon)


def fused_rms_fp8_group_quant(
    inp1: Tensor,
    inp1_weight: Tensor,
    inp1_epsilon: float,
    inp2: Tensor | None = None,
    inp2_weight: Tensor | None = None,
    inp2_epsilon: float | None = None,
    group_size: int = 128,
    dtype_quant: torch.dtype | None = None,
    res1: Tensor | None = None,
    output_unquantized_inp1: bool = False,
    transpose_scale: bool = False,
    is_x_scale_strided: bool = False,
) -> tuple[tuple[Tensor, Tensor], Tensor | None, Tensor | None, Tensor | None]:
    """Returns (codes, scales) of the norm of inp1 + res1, that norm, the norm of inp2, and inp1 + res1.

    Those not asked for are None. transpose_scale fills the scales column-major, and is_x_scale_strided then
    gives them the strides to match.
    """
    groups = group_count(width_of("inp1", inp1), group_size)
    # Allocated as they lie in memory: a view from the other shape would fix a traced batch's size.
    is_strided = transpose_scale and is_x_scale_strided
    shape = (groups, *inp1.shape[:-1]) if is_strided else (*inp1.shape[:-1], groups)
    scales = inp1.new_empty(shape, dtype=torch.float32)
    norm2 = second_norm(inp2, inp2_weight, inp2_epsilon)
    codes = inp1.new_empty(inp1.shape, dtype=dtype_quant or fp8_dtype(inp1.device))
    norm1 = inp1.new_empty(inp1.shape) if output_unquantized_inp1 else None
    residual = None if res1 is None else inp1.new_empty(inp1.shape)
    norm_quant(
        codes,
        scales,
        norm1,
        inp1,
        res1,
        residual,
        weight_for_kernels(inp1_weight, inp1),
        inp1_epsilon,
        0,
        group_size,
        transpose_scale,
    )
    if is_strided:
        scales = scales.movedim(0, -1)
    return (codes, scales), norm1, norm2, residual
