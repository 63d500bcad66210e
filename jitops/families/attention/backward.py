"""The torch op of attention's backward, and the tensors that it writes."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, are_deterministic_algorithms_enabled

from jitops.families.attention.call import (
    BIAS,
    SINKS,
    batch_of,
    from_ops,
    sink_probabilities,
    with_adjacent_features,
)
from jitops.families.attention.table import BACKWARD
from jitops.pytorch.op import op


def _in_torch(*arguments: Any) -> None:
    from jitops.families.attention import reference_backward as reference

    dq, dk, dv, dbias, dsink, dout, dlse, out, lse, *others = arguments
    reference.attention_backward(dq, dk, dv, dbias, dout, dlse, out, lse, *from_ops(*others))
    if dsink is not None:
        dsink.copy_(reference.grad_sinks_by_row(others[SINKS], dout, out, lse))


@op(BACKWARD, export="backward", mutates=("dq", "dk", "dv", "dbias", "dsink"), fallback=_in_torch)
def attention_backward_into(
    dq: Tensor,
    dk: Tensor,
    dv: Tensor,
    dbias: Tensor | None,
    dsink: Tensor | None,
    dout: Tensor,
    dlse: Tensor | None,
    out: Tensor,
    softmax_lse: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor | None,
    cu_seqlens_k: Tensor | None,
    cu_seqlens_kv: Tensor | None,
    cu_seqlens_q_padded: Tensor | None,
    cu_seqlens_k_padded: Tensor | None,
    bias: Tensor | None,
    alibi_slopes: Tensor | None,
    dropout_seed: Tensor | None,
    sink_ptr: Tensor | None,
    softmax_scale: float,
    window_size_left: int,
    window_size_right: int,
    top_left: bool,
    logits_soft_cap: float,
    dropout_p: float,
    deterministic: bool,
    num_splits: int,
) -> None:
    """Writes the gradients. dbias is zeroed float32, with an element for each score.

    dsink is zeroed and like the LSE. It gets what each row of dout adds to its sink's gradient.
    """


def gradients(
    arguments: Sequence[Any],
    out: Tensor,
    lse: Tensor,
    grad_out: Tensor,
    grad_lse: Tensor | None,
    with_bias: bool,
    with_sinks: bool,
    into: Sequence[Tensor | None] = (None, None, None),
) -> tuple[Tensor, Tensor, Tensor, Tensor | None, Tensor | None]:
    """For a forward op's arguments, the gradients of q, k, v and, in float32, of the bias and the sinks."""
    q, k, v, query_offsets = arguments[:4]
    dq, dk, dv = into
    dq = q.new_empty(*q.shape) if dq is None else dq
    dk = k.new_empty(*k.shape) if dk is None else dk
    dv = v.new_empty(*v.shape) if dv is None else dv
    bias, dbias = arguments[BIAS], None
    if with_bias:
        extent = bias.shape[-2:] if q.ndim == 3 else (q.shape[1], k.shape[1])
        dbias = q.new_zeros((batch_of(q, query_offsets), q.shape[-2], *extent), dtype=torch.float32)
    dsink = lse.new_zeros(lse.shape) if with_sinks else None
    deterministic = arguments[-2] or are_deterministic_algorithms_enabled()
    options: Sequence[Any] = (*arguments[:-2], deterministic, arguments[-1])
    grad_out = with_adjacent_features(grad_out)
    attention_backward_into(dq, dk, dv, dbias, dsink, grad_out, grad_lse, out, lse, *options)
    if dsink is not None:
        if grad_lse is not None:
            shares = sink_probabilities(arguments[SINKS], lse)
            dsink = dsink + shares * grad_lse.masked_fill(shares == 0, 0)
        dsink = dsink.sum(-1 if q.ndim == 3 else (0, 2))
    return dq, dk, dv, None if dbias is None else dbias.sum_to_size(bias.shape), dsink
