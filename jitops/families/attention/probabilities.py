"""What return_attn_probs gives, for tests of dropout. It is plain torch, and takes quadratic memory."""

import torch
from torch import Tensor

from jitops.families.attention import reference
from jitops.families.attention.call import Call, batch_of
from jitops.families.attention.reference_dropout import keeps


def signed(call: Call, longest_q: int, longest_k: int) -> Tensor:
    """As flash-attention gives them: [B, H, Sq, Sk], and negative where dropped."""
    result = call.q.new_zeros(batch_of(call.q, call.query_offsets), call.q.shape[-2], longest_q, longest_k)
    with torch.no_grad(), torch.autocast(result.device.type, enabled=False):
        for block in reference.blocks(call):
            found = block.scores.softmax(-1).masked_fill(block.blind, 0)
            if result[block.pairs].shape != found.shape:
                raise ValueError("a sequence is longer than max_seqlen_q or max_seqlen_k")
            result[block.pairs] = found.where(torch.as_tensor(block.kept) > 0, -found)
    return result


def dropout_bytes(call: Call, longest_k: int) -> Tensor:
    """As AITER gives them: uint8 [B, H, Sq, Sk] or [H, total_q, longest_k], 255 where dropped, else 0."""
    q, device = call.q, call.q.device
    if not call.dropout or call.seed is None:
        return q.new_empty(0)
    queries = torch.arange(q.shape[-3], device=device)
    starts = call.query_offsets if call.query_starts is None else call.query_starts
    if q.ndim == 4 or starts is None:
        sequences = torch.arange(q.shape[0], device=device)[:, None, None, None]
    else:
        sequences = torch.searchsorted(starts[1:-1].long(), queries, right=True)
        queries, sequences = queries - starts[sequences], sequences[:, None]
    kept = keeps(
        call.seed, call.dropout, sequences, q.shape[-2], queries, torch.arange(longest_k, device=device)
    )
    return (~kept).to(torch.uint8) * 255
