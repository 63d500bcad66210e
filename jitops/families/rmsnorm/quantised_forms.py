"""AITER's other forms of the quantising norm: Gemma's, with a given scale, and beside a key's norm."""

import torch
from torch import Tensor

from jitops.families.arguments import given, respelled
from jitops.families.quant.api import QuantType
from jitops.families.rmsnorm import reference
from jitops.families.rmsnorm.into import add_rmsnorm, rmsnorm
from jitops.families.rmsnorm.quantised import (
    TABLE,
    norm_quant,
    second_norm,
    weight_for_kernels,
)
from jitops.pytorch.dtypes import fp8_dtype
from jitops.pytorch.op import op

__all__ = [
    "add_rmsnorm_quant",
    "fused_qk_rmsnorm",
    "fused_qk_rmsnorm_group_quant",
    "fused_qk_rmsnorm_per_token_quant",
    "fused_rms_fp8_per_tensor_static_quant",
    "rmsnorm_quant",
]

_GROUP_SIZES = {QuantType.per_1x32: 32, QuantType.per_1x128: 128, QuantType.per_128x128: 128}
# A tensor's scales, its unquantised norm, and the residuals that go in and out.
_Extras = tuple[Tensor | None, Tensor | None, Tensor | None, Tensor | None]


@op(TABLE, mutates=["out", "yscale", "unquantised", "residual_out"], fallback=reference.gemma_norm_quant)
def gemma_norm_quant(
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
    """norm_quant, by 1 + weight. Saved graphs hold that op's schema, so it can take no further argument."""


@op(TABLE, mutates=["out", "unquantised", "residual_out"], fallback=reference.static_norm_quant)
def static_norm_quant(
    out: Tensor,
    scale: Tensor,
    unquantised: Tensor | None,
    input: Tensor,
    residual_in: Tensor | None,
    residual_out: Tensor | None,
    weight: Tensor,
    epsilon: float,
    rounds_first: bool,
) -> None:
    """The op behind fused_rms_fp8_per_tensor_static_quant."""


def _quantise(
    out: Tensor,
    input: Tensor,
    extras: _Extras,
    weight: Tensor,
    epsilon: float,
    group_size: int,
    shuffle_scale: bool,
    gemma_norm: bool,
) -> None:
    scale, unquantised, residual_in, residual_out = extras
    quantise = gemma_norm_quant if gemma_norm else norm_quant
    try:
        quantise(
            out,
            given("scale", scale),
            unquantised,
            input,
            residual_in,
            residual_out,
            weight_for_kernels(weight, input),
            epsilon,
            0,
            group_size,
            shuffle_scale,
        )
    except (TypeError, ValueError) as error:
        raise respelled(error, yscale="scale") from None


def rmsnorm_quant(
    out: Tensor,
    input: Tensor,
    scale: Tensor,
    weight: Tensor,
    epsilon: float,
    group_size: int = 0,
    shuffle_scale: bool = False,
    gemma_norm: bool = False,
) -> None:
    """As rmsnorm2d_fwd_with_dynamicquant. gemma_norm multiplies by 1 + weight."""
    _quantise(out, input, (scale, None, None, None), weight, epsilon, group_size, shuffle_scale, gemma_norm)


def add_rmsnorm_quant(
    out: Tensor,
    input: Tensor,
    residual_in: Tensor,
    residual_out: Tensor,
    scale: Tensor,
    weight: Tensor,
    epsilon: float,
    group_size: int = 0,
    shuffle_scale: bool = False,
    gemma_norm: bool = False,
) -> None:
    """As rmsnorm2d_fwd_with_add_dynamicquant. gemma_norm multiplies by 1 + weight."""
    _quantise(
        out,
        input,
        (scale, None, residual_in, residual_out),
        weight,
        epsilon,
        group_size,
        shuffle_scale,
        gemma_norm,
    )


def fused_rms_fp8_per_tensor_static_quant(
    inp1: Tensor,
    inp1_weight: Tensor,
    inp1_epsilon: float,
    inp1_scale: Tensor,
    inp2: Tensor | None = None,
    inp2_weight: Tensor | None = None,
    inp2_epsilon: float | None = None,
    dtype_quant: torch.dtype | None = None,
    res1: Tensor | None = None,
    output_unquantized_inp1: bool = False,
    rmsnorm_convert_to_inp1_type: bool = False,
) -> tuple[Tensor, Tensor | None, Tensor | None, Tensor | None]:
    """Returns the codes of the norm of inp1 + res1, that norm, the norm of inp2, and inp1 + res1.

    Those not asked for are None. rmsnorm_convert_to_inp1_type rounds the norm before it is scaled.
    """
    codes = given("inp1", inp1).new_empty(inp1.shape, dtype=dtype_quant or fp8_dtype(inp1.device))
    norm1 = inp1.new_empty(inp1.shape) if output_unquantized_inp1 else None
    total = None if res1 is None else inp1.new_empty(inp1.shape)
    weight = weight_for_kernels(inp1_weight, inp1)
    try:
        static_norm_quant(
            codes, inp1_scale, norm1, inp1, res1, total, weight, inp1_epsilon, rmsnorm_convert_to_inp1_type
        )
    except (TypeError, ValueError) as error:
        raise respelled(
            error,
            out="dtype_quant",
            input="inp1",
            residual_in="res1",
            weight="inp1_weight",
            epsilon="inp1_epsilon",
            scale="inp1_scale",
        ) from None
    return codes, norm1, second_norm(inp2, inp2_weight, inp2_epsilon), total


def _norm_of_q(
    codes: Tensor | None,
    q: Tensor,
    extras: _Extras,
    weight: Tensor,
    epsilon: float,
    group_size: int,
    transpose_scale: bool,
    gemma_norm: bool,
) -> None:
    scale, unquantised, residual_in, residual_out = extras
    if (residual_in is None) != (residual_out is None):
        raise ValueError("q_residual and q_res_out go together")
    out_name = "q_out_unquantized" if scale is None else "q_out_quantized"
    out = given(out_name, unquantised if scale is None else codes)
    try:
        if scale is not None:
            # Scales whose strides are column-major already need only be written by those.
            shuffles = transpose_scale and given("scale", scale).is_contiguous()
            _quantise(out, q, extras, weight, epsilon, group_size, shuffles, gemma_norm)
        elif residual_in is None or residual_out is None:
            rmsnorm(out, q, weight, epsilon, gemma_norm)
        else:
            add_rmsnorm(out, q, residual_in, residual_out, weight, epsilon, gemma_norm)
    except (TypeError, ValueError) as error:
        raise respelled(
            error,
            out=out_name,
            scale="q_out_scale",
            unquantised="q_out_unquantized",
            input="q",
            weight="q_weight",
            epsilon="q_epsilon",
            residual_in="q_residual",
            residual_out="q_res_out",
        ) from None


def fused_qk_rmsnorm(
    q_out_quantized: Tensor | None = None,
    q_out_scale: Tensor | None = None,
    q: Tensor | None = None,
    q_weight: Tensor | None = None,
    q_epsilon: float = 1e-6,
    q_out_unquantized: Tensor | None = None,
    k_out: Tensor | None = None,
    q_res_out: Tensor | None = None,
    k: Tensor | None = None,
    k_weight: Tensor | None = None,
    k_epsilon: float | None = None,
    q_residual: Tensor | None = None,
    gemma_norm: bool = False,
    quant_type: QuantType | None = QuantType.No,
    group_size: int | None = None,
    transpose_scale: bool = False,
) -> None:
    """Writes the norm of q + q_residual, quantised as quant_type says, and the norm of k if that is given.

    With QuantType.No the norm goes to q_out_quantized. With another type but no q_out_scale, it goes only to
    q_out_unquantized. k_epsilon defaults to q_epsilon, and gemma_norm applies to both weights.
    """
    q, q_weight = given("q", q), given("q_weight", q_weight)
    if quant_type is QuantType.per_Tensor:
        raise NotImplementedError(f"a quant_type of {quant_type} is not implemented")
    if quant_type is QuantType.No:
        q_out_scale, q_out_unquantized = (
            None,
            q_out_unquantized if q_out_quantized is None else q_out_quantized,
        )
    if q_out_scale is None or quant_type is QuantType.per_Token:
        group_size = 0
    elif group_size is None and quant_type in _GROUP_SIZES:
        group_size = _GROUP_SIZES[quant_type]
    elif group_size is None or group_size <= 0:
        raise ValueError(f"group_size must be positive, and is {group_size}")
    if not (k is None) == (k_weight is None) == (k_out is None):
        raise ValueError("k, k_weight and k_out go together")
    extras = q_out_scale, q_out_unquantized, q_residual, q_res_out
    _norm_of_q(q_out_quantized, q, extras, q_weight, q_epsilon, group_size, transpose_scale, gemma_norm)
    if k is not None and k_weight is not None and k_out is not None:
        try:
            rmsnorm(k_out, k, k_weight, q_epsilon if k_epsilon is None else k_epsilon, gemma_norm)
        except (TypeError, ValueError) as error:
            raise respelled(error, out="k_out", input="k", weight="k_weight", epsilon="k_epsilon") from None


def fused_qk_rmsnorm_group_quant(
    q_out_quantized: Tensor | None = None,
    q_out_scale: Tensor | None = None,
    q: Tensor | None = None,
    q_weight: Tensor | None = None,
    q_epsilon: float = 1e-6,
    q_out_unquantized: Tensor | None = None,
    k_out: Tensor | None = None,
    q_res_out: Tensor | None = None,
    k: Tensor | None = None,
    k_weight: Tensor | None = None,
    k_epsilon: float | None = None,
    q_residual: Tensor | None = None,
    group_size: int = 128,
    transpose_scale: bool = False,
    gemma_norm: bool = False,
) -> None:
    """fused_qk_rmsnorm with a scale for each group, which transpose_scale stores column-major."""
    of_q = q_out_quantized, q_out_scale, q, q_weight, q_epsilon, q_out_unquantized
    fused_qk_rmsnorm(
        *of_q,
        k_out,
        q_res_out,
        k,
        k_weight,
        k_epsilon,
        q_residual,
        gemma_norm,
        QuantType.per_1x128,
        group_size,
        transpose_scale,
    )


def fused_qk_rmsnorm_per_token_quant(
    q_out_quantized: Tensor,
    q_out_scale: Tensor,
    q: Tensor,
    q_weight: Tensor,
    q_epsilon: float,
    q_out_unquantized: Tensor | None = None,
    k_out: Tensor | None = None,
    q_res_out: Tensor | None = None,
    k: Tensor | None = None,
    k_weight: Tensor | None = None,
    k_epsilon: float | None = None,
    q_residual: Tensor | None = None,
    gemma_norm: bool = False,
) -> None:
    """fused_qk_rmsnorm with a scale for each row."""
    of_q = q_out_quantized, given("q_out_scale", q_out_scale), q, q_weight, q_epsilon, q_out_unquantized
    fused_qk_rmsnorm(
        *of_q, k_out, q_res_out, k, k_weight, k_epsilon, q_residual, gemma_norm, QuantType.per_Token
    )
