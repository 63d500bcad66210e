"""Attention in plain torch, in float32. It reads the offsets on the host."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from jitops.families.attention import reference_dropout as attention_dropout
from jitops.families.attention.call import Call, batch_of

_SCORES_AT_ONCE = 1 << 24  # so that memory stays linear in the length


class Block(NamedTuple):
    """Some queries of one sequence, with all of its keys. Tensors are float32, with heads first.

    Rows that are in no visible pair are zeros here, since a weight of 0 does not undo a NaN.
    """

    queries: tuple[Any, ...]  # indices into tensors like q
    keys: tuple[Any, ...]
    pairs: tuple[Any, ...]  # into [B, H, Sq, Sk]
    q: Tensor
    k: Tensor
    v: Tensor
    scores: Tensor  # -inf where masked
    slope: Tensor | float  # of a score over q.k
    kept: Tensor | float  # dropout's factor
    blind: Tensor  # whether each query sees no key

    def probabilities(self, lse: Tensor) -> Tensor:
        """As the backward finds them. None passes 1, however the LSE was rounded."""
        return (self.scores - lse.masked_fill(lse.isneginf(), 0)[..., None]).clamp(max=0).exp()


def heads_first(rows: Tensor) -> Tensor:
    return rows.float().transpose(0, 1)


def _spans(
    call: Call, rows: int, offsets: Tensor | None, starts: Tensor | None, bias_dim: int
) -> list[range]:
    batch, packed = batch_of(call.q, call.query_offsets), call.q.ndim == 3
    if offsets is None:
        return [range(rows)] * batch
    longest = call.bias.shape[bias_dim] if packed and call.bias is not None else rows
    firsts = (offsets if starts is None else starts).clamp(0, rows).tolist() if packed else [0] * batch
    lengths = offsets.diff().clamp(0, longest).tolist()
    return [range(first, min(first + length, rows)) for first, length in zip(firsts, lengths, strict=False)]


def _block(call: Call, b: int, queries: range, keys: range, some: range) -> Block:
    entry, heads, device = (b,) if call.q.ndim == 4 else (), call.q.shape[-2], call.q.device
    query_rows = (*entry, slice(queries.start + some.start, queries.start + some.stop))
    key_rows = (*entry, slice(keys.start, keys.stop))
    pairs = (b, slice(None), slice(some.start, some.stop), slice(len(keys)))
    q = heads_first(call.q[query_rows])
    k, v = (heads_first(x[key_rows]).repeat_interleave(heads // x.shape[-2], 0) for x in (call.k, call.v))
    i, j = torch.arange(some.start, some.stop, device=device), torch.arange(len(keys), device=device)
    ahead = j - (i[:, None] + (0 if call.top_left else len(keys) - len(queries)))

    scores = q @ k.mT * call.scale
    slope: Tensor | float = call.scale
    if call.soft_cap:
        capped = (scores / call.soft_cap).tanh()
        scores, slope = capped * call.soft_cap, (1 - capped.square()) * call.scale
    if call.bias is not None:
        extent = (call.q.shape[1], call.k.shape[1]) if entry else (-1, -1)
        bias = call.bias.expand(batch_of(call.q, call.query_offsets), heads, *extent)[pairs]
        scores.add_(bias).masked_fill_(bias.isneginf(), -torch.inf)
    if call.slopes is not None:
        scores -= (call.slopes[b] if call.slopes.ndim == 2 else call.slopes)[:, None, None] * ahead.abs()
    for side, distance in ((call.left, -ahead), (call.right, ahead)):
        if side >= 0:
            scores.masked_fill_(distance > side, -torch.inf)
    kept: Tensor | float = 1.0
    if call.dropout:
        if call.seed is None:
            raise ValueError("dropout needs a dropout_seed of one element")
        kept = attention_dropout.keeps(call.seed, call.dropout, b, heads, i, j).float() / (1 - call.dropout)
    hidden = scores.isneginf()
    blind, unseen = hidden.all(-1, keepdim=True), hidden.all(-2)[..., None]
    q, k, v = q.masked_fill(blind, 0), k.masked_fill(unseen, 0), v.masked_fill(unseen, 0)
    return Block(query_rows, key_rows, pairs, q, k, v, scores, slope, kept, blind)


def _query_spans(call: Call) -> list[range]:
    return _spans(call, call.q.shape[-3], call.query_offsets, call.query_starts, 2)


def blocks(call: Call) -> Iterator[Block]:
    key_spans = _spans(call, call.k.shape[-3], call.key_offsets, call.key_starts, 3)
    for b, (queries, keys) in enumerate(zip(_query_spans(call), key_spans, strict=True)):
        step = max(_SCORES_AT_ONCE // max(len(keys) * call.q.shape[-2], 1), 1)
        for first in range(0, len(queries) if keys else 0, step):
            yield _block(call, b, queries, keys, range(first, min(first + step, len(queries))))


def _add_sinks(call: Call, sinks: Tensor, out: Tensor, lse: Tensor) -> None:
    """To the float32 results of the keys alone, both with rows before heads."""
    sinks = sinks.float()
    for b, queries in enumerate(_query_spans(call)):
        rows = (*((b,) if call.q.ndim == 4 else ()), slice(queries.start, queries.stop))
        out[rows] *= (lse[rows] - sinks).sigmoid().masked_fill(sinks.isneginf(), 1)[..., None]
        lse[rows] = lse[rows].logaddexp(sinks)


def attention_forward(*arguments: Any, sinks: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """The output and the LSE of a Call."""
    call = Call(*arguments)
    out = call.q.new_zeros((*call.q.shape[:-1], call.v.shape[-1]), dtype=torch.float32)
    lse = call.q.new_full(call.q.shape[:-1], -torch.inf, dtype=torch.float32)
    with torch.autocast(out.device.type, enabled=False):
        for block in blocks(call):
            lse[block.queries] = block.scores.logsumexp(-1).T
            weights = block.scores.softmax(-1).masked_fill(block.blind, 0) * block.kept
            out[block.queries] = (weights @ block.v).transpose(0, 1)
    if sinks is not None:
        _add_sinks(call, sinks, out, lse)
    return out.to(call.q.dtype), lse.mT
