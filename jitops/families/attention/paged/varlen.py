"""flash_attn_varlen_func with a block_table."""

import torch
from torch import Tensor

from jitops.families.arguments import given
from jitops.families.attention.call import new_lse
from jitops.families.attention.paged import arguments
from jitops.families.attention.paged.tables import VARLEN
from jitops.pytorch.op import op


@op(VARLEN, mutates=["out", "softmax_lse"], fallback=arguments.in_torch("paged_varlen_attention_into"))
def paged_varlen_attention_into(
    out: Tensor,
    softmax_lse: Tensor | None,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    block_table: Tensor,
    cu_seqlens_q_padded: Tensor | None,
    alibi_slopes: Tensor | None,
    sink_ptr: Tensor | None,
    max_seqlen_q: int,
    softmax_scale: float,
    window_size_left: int,
    window_size_right: int,
    top_left: bool,
    logits_soft_cap: float,
    num_splits: int,
) -> None:
    """The op behind paged_varlen."""


def paged_varlen(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    block_table: Tensor,
    *,
    softmax_scale: float | None,
    mask: tuple[int, int, bool],
    logits_soft_cap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    sink_ptr: Tensor | None = None,
    num_splits: int = 0,
    out: Tensor | None = None,
    return_lse: bool = False,
    dropout_p: float = 0.0,
    bias: Tensor | None = None,
    cu_seqlens_q_padded: Tensor | None = None,
    cu_seqlens_k_padded: Tensor | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """k and v are [blocks, page, Hk, D]. cu_seqlens_k gives only lengths. mask is (left, right, top_left)."""
    if dropout_p or bias is not None or cu_seqlens_k_padded is not None:
        name = "dropout_p" if dropout_p else "bias" if bias is not None else "cu_seqlens_k_padded"
        raise NotImplementedError(f"attention with a block_table takes no {name}")
    if given("q", q).ndim != 3:
        raise ValueError(f"q must be [total, H, D], but has shape {list(q.shape)}")
    if torch.is_grad_enabled():
        for name, tensor in (("q", q), ("k", k), ("v", v), ("sink_ptr", sink_ptr)):
            if isinstance(tensor, Tensor) and tensor.requires_grad:
                raise NotImplementedError(
                    f"attention with a block_table has no gradient, but {name} requires one: "
                    "call it under torch.no_grad()"
                )
    lse = new_lse(q) if return_lse else None
    scale = arguments.default_scale(q) if softmax_scale is None else softmax_scale
    try:
        if out is None:
            out = arguments.new_out(q, given("v", v))
        paged_varlen_attention_into(
            out, lse, q, k, v, cu_seqlens_q, cu_seqlens_k, block_table, cu_seqlens_q_padded, alibi_slopes,
            sink_ptr, arguments.most_queries(max_seqlen_q), scale, *mask, logits_soft_cap, num_splits,
        )  # fmt: skip
    except arguments.REFUSALS:
        arguments.blame(q, None if out is None else ("out", out), k=k, v=v)
        raise
    return out if lse is None else (out, lse)
