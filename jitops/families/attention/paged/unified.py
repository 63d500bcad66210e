"""AITER's unified_attention: prefill, extend and decode in one call, over a paged cache."""

from collections.abc import Sequence

import torch
from torch import Tensor

from jitops.families.arguments import given
from jitops.families.attention.paged import arguments
from jitops.families.attention.paged.arguments import REFUSALS, window_sides
from jitops.families.attention.paged.tables import PAGED
from jitops.pytorch.op import op

__all__ = ["unified_attention"]


@op(PAGED, mutates=["out"], fallback=arguments.in_torch("unified_attention_into"))
def unified_attention_into(
    out: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    seqused_k: Tensor,
    block_table: Tensor,
    q_descale: Tensor | None,
    k_descale: Tensor | None,
    v_descale: Tensor | None,
    alibi_slopes: Tensor | None,
    sinks: Tensor | None,
    max_seqlen_q: int,
    softmax_scale: float,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    fills_padding: bool,
) -> None:
    """The op behind unified_attention."""


def unified_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    cu_seqlens_q: Tensor,
    max_seqlen_q: int,
    seqused_k: Tensor,
    max_seqlen_k: int,
    softmax_scale: float,
    causal: bool,
    window_size: Sequence[int] | None,
    block_table: Tensor,
    softcap: float,
    q_descale: Tensor | None,
    k_descale: Tensor | None,
    v_descale: Tensor | None,
    q_scales: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    output_scale: Tensor | None = None,
    qq_bias: Tensor | None = None,
    sinks: Tensor | None = None,
    shuffled_kv_cache: bool = False,
    skip_reduce: bool = False,
) -> Tensor:
    """Writes and returns out [T, H, Dv]: the attention of q [T, H, D] over k and v [blocks, page, Hk, D].

    Sequence s has the queries from cu_seqlens_q[s] on, and seqused_k[s] keys in the blocks block_table[s].
    """
    if q_scales is not None or qq_bias is not None or shuffled_kv_cache or skip_reduce:
        _refuse(q_scales, qq_bias, shuffled_kv_cache)
    left, right = window_sides(window_size, causal)
    result = out if output_scale is None else _before_quantising(q, out, output_scale)
    try:
        unified_attention_into(
            result, q, k, v, cu_seqlens_q, seqused_k, block_table, q_descale, k_descale, v_descale,
            alibi_slopes, sinks, arguments.most_queries(max_seqlen_q), softmax_scale, left, right, softcap,
            output_scale is not None,
        )  # fmt: skip
    except REFUSALS:
        arguments.blame(q, ("out", result), k=k, v=v)
        raise
    if output_scale is not None:
        from jitops.families.quant.api import static_per_tensor_quant

        static_per_tensor_quant(out, result, output_scale)
    return out


def _refuse(q_scales: Tensor | None, qq_bias: Tensor | None, shuffled: bool) -> None:
    if q_scales is not None:
        raise NotImplementedError("attention takes no MXFP4 queries: q_scales must be None")
    if qq_bias is not None:
        raise NotImplementedError("paged attention has no bias: qq_bias must be None")
    if shuffled:
        raise NotImplementedError("attention reads no shuffled cache: shuffled_kv_cache must be False")
    raise NotImplementedError("attention does not return its parts: skip_reduce must be False")


def _before_quantising(q: Tensor, out: Tensor, scale: Tensor) -> Tensor:
    if given("out", out).dtype not in arguments.CODES:
        raise TypeError(f"with an output_scale, out must be fp8, not {out.dtype}")
    if given("output_scale", scale).numel() != 1:
        raise ValueError(f"output_scale has shape {list(scale.shape)}, but must have one element")
    if scale.dtype is not torch.float32:
        raise TypeError(f"output_scale must be float32, not {scale.dtype}")
    return out.new_empty(out.shape, dtype=arguments.result_dtype(given("q", q)))
