"""The ops over a cache in plain torch, in float32. They read lengths and tables on the host."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

_SCORES_AT_ONCE = 1 << 24  # so that memory stays linear in the length


class _Cache(NamedTuple):
    """See Positions and Pages in csrc/ops/attention/paged/params.h."""

    k: Tensor
    v: Tensor
    table: Tensor  # [entries, pages]
    starts: Sequence[int]
    ends: Sequence[int]
    entries: Sequence[int] | None = None

    def of(self, b: int) -> tuple[Tensor, Tensor]:
        """A sequence's keys and values, with heads first. Those in no block are zeros."""
        blocks, page = self.k.shape[:2]
        start, end = max(self.starts[b], 0), min(self.ends[b], self.table.shape[1] * page)
        positions = torch.arange(start, max(start, end), device=self.k.device)
        entry = b if self.entries is None else self.entries[b]
        block = self.table[entry, positions // page] if 0 <= entry < len(self.table) else positions * 0 - 1
        exists = (block >= 0) & (block < blocks)

        def gather(cache: Tensor) -> Tensor:
            rows = cache.new_zeros((len(positions), *cache.shape[2:]), dtype=torch.float32)
            bits = cache.view(torch.uint8) if cache.element_size() == 1 else cache  # which torch can index
            rows[exists] = bits[block[exists], positions[exists] % page].view(cache.dtype).float()
            return rows.transpose(0, 1)

        return gather(self.k), gather(self.v)


class _Scoring(NamedTuple):
    scale: float
    left: int
    right: int
    soft_cap: float = 0.0
    slopes: Tensor | None = None
    sinks: Tensor | None = None
    descales: Sequence[Tensor | None] = (None, None, None)
    top_left: bool = False
    chunk: int = 0
    slopes_from_first: bool = False


def _descaled(rows: Tensor, descale: Tensor | None, b: int) -> Tensor:
    if descale is None:
        return rows
    factors = descale[min(b, len(descale) - 1)] if descale.ndim == 2 else descale.flatten()[:1]
    factors = factors[:1] if factors.stride(0) == 0 else factors
    return rows * factors.repeat_interleave(len(rows) // len(factors))[:, None, None]


def _if_fp8(descales: Sequence[Tensor | None], *tensors: Tensor) -> list[Tensor | None]:
    return [x if of.element_size() == 1 else None for x, of in zip(descales, tensors, strict=True)]


def _attend_to(
    q: Tensor, k: Tensor, v: Tensor, i: Tensor, shift: int, b: int, how: _Scoring
) -> tuple[Tensor, Tensor]:
    """The output and the LSE of the queries at these indices of sequence b, with heads first."""
    heads, key_heads = len(q), len(k)
    place, j = i[:, None] + shift, torch.arange(k.shape[1], device=k.device)
    scores = (q.reshape(key_heads, -1, q.shape[-1]) @ k.mT).view(heads, len(i), len(j)) * how.scale
    if how.soft_cap:
        scores = (scores / how.soft_cap).tanh() * how.soft_cap
    if how.slopes is not None:
        distance = (place - j).abs() - i[:, None] * how.slopes_from_first
        scores -= (how.slopes[b] if how.slopes.ndim == 2 else how.slopes)[:, None, None] * distance
    hidden = ((place - j > how.left) & (how.left >= 0)) | ((j - place > how.right) & (how.right >= 0))
    if how.chunk:
        hidden |= j // how.chunk != place // how.chunk
    sinks = scores.new_full((heads,), -torch.inf) if how.sinks is None else how.sinks.float()
    scores = torch.cat(
        [scores.masked_fill(hidden, -torch.inf), sinks[:, None, None].expand(-1, len(i), 1)], -1
    )
    weights = scores.softmax(-1)[..., :-1].masked_fill(hidden, 0)
    # A weight of 0 does not undo a NaN.
    out = weights.reshape(key_heads, heads // key_heads * len(i), len(j)) @ v.masked_fill(
        hidden.all(0)[:, None], 0
    )
    return out.view(heads, len(i), -1), scores.logsumexp(-1)


def _attend(
    out: Tensor,
    lse: Tensor | None,  # with its rows before its heads
    q: Tensor,
    queries: Sequence[int | slice],
    cache: _Cache,
    how: _Scoring,
    fills_padding: bool,
) -> None:
    if fills_padding:
        out.zero_()
    if fills_padding and lse is not None:
        lse.fill_(-torch.inf)
    with torch.autocast(out.device.type, enabled=False):
        for b, rows in enumerate(queries):
            if not (count := len(q[rows])):
                continue
            tensors = (q[rows].float().transpose(0, 1), *cache.of(b))
            q_b, k_b, v_b = (_descaled(x, scale, b) for x, scale in zip(tensors, how.descales, strict=True))
            keys = k_b.shape[1]
            for i in torch.arange(count, device=q.device).split(
                max(_SCORES_AT_ONCE // (keys + 1) // len(q_b), 1)
            ):
                values, sums = _attend_to(q_b[:, i], k_b, v_b, i, 0 if how.top_left else keys - count, b, how)
                out[rows][i] = values.transpose(0, 1).to(out.dtype)
                if lse is not None:
                    lse[rows][i] = sums.T


def _packed(offsets: Tensor, starts: Tensor | None = None) -> list[slice]:
    firsts = (offsets if starts is None else starts).clamp(min=0).tolist()
    lengths = offsets.diff().clamp(min=0).tolist()
    return [slice(first, first + length) for first, length in zip(firsts, lengths, strict=False)]


def unified_attention_into(*arguments: Any) -> None:
    out, q, k, v, offsets, lengths, table, *descales, slopes, sinks = arguments[:12]
    _, scale, left, right, cap, fills_padding = arguments[12:]
    cache = _Cache(k, v, table, [0] * len(lengths), lengths.tolist())
    how = _Scoring(scale, left, right, cap, slopes, sinks, descales, slopes_from_first=True)
    _attend(out, None, q, _packed(offsets[: len(lengths) + 1]), cache, how, fills_padding)


def paged_varlen_attention_into(*arguments: Any) -> None:
    out, lse, q, k, v, offsets, key_offsets, table, starts, slopes, sinks = arguments[:11]
    _, scale, left, right, top_left, cap, _ = arguments[11:]
    cache = _Cache(k, v, table, [0] * len(key_offsets), key_offsets.diff().tolist())
    how = _Scoring(scale, left, right, cap, slopes, sinks, top_left=top_left)
    _attend(out, None if lse is None else lse.mT, q, _packed(offsets, starts), cache, how, True)


def kvcache_attention_into(*arguments: Any) -> None:
    out, lse, q, k, v, lengths, entries, starts, block_table, page_table = arguments[:10]
    offsets, new_offsets, *descales, slopes, sinks = arguments[10:17]
    more, _, scale, left, right, chunk, cap, _ = arguments[17:]
    queries = range(len(q)) if offsets is None else _packed(offsets)
    table = page_table if block_table is None else block_table
    if table is None:
        table = torch.arange(len(k), device=k.device)[:, None]
    ends = torch.full((len(queries),), table.shape[1] * k.shape[1] if more < 0 else more, device=k.device)
    ends += (0 if lengths is None else lengths) + (0 if new_offsets is None else new_offsets.diff())
    firsts = [0] * len(queries) if starts is None else starts.tolist()
    cache = _Cache(k, v, table, firsts, ends.tolist(), None if entries is None else entries.tolist())
    how = _Scoring(scale, left, right, cap, slopes, sinks, _if_fp8(descales, q, k, v), chunk=chunk)
    _attend(out, None if lse is None else lse.mT, q, queries, cache, how, True)


def mla_decode_into(*arguments: Any) -> None:
    out, lse, q, kv, offsets, page_offsets, pages, tails, q_scale, kv_scale = arguments[:10]
    _, page, scale, causal, _ = arguments[10:]
    batch, positions = len(offsets) - 1, page_offsets.long() * page
    ends = positions[1 : batch + 1] + (tails[:batch].long() - page if page > 1 else 0)
    cache = _Cache(kv, kv[..., : out.shape[-1]], pages[None], positions.tolist(), ends.tolist(), [0] * batch)
    descales = _if_fp8((q_scale, kv_scale, kv_scale), q, kv, kv)
    how = _Scoring(scale, -1, 0 if causal else -1, descales=descales)
    _attend(out, lse, q, _packed(offsets), cache, how, lse is not None)
