"""One call of attention, as its reference sees it, and as its ops take it."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, sym_max

BIAS, SLOPES, SINKS = 8, 9, 11  # their places among the ops' arguments, counted from q


class Call(NamedTuple):
    """See Arguments in csrc/ops/attention/arguments.h. The ops in released.py take just these fields."""

    q: Tensor
    k: Tensor
    v: Tensor
    query_offsets: Tensor | None = None
    key_offsets: Tensor | None = None
    query_starts: Tensor | None = None
    key_starts: Tensor | None = None
    bias: Tensor | None = None
    slopes: Tensor | None = None
    seed: Tensor | None = None
    scale: float = 1.0
    left: int = -1
    right: int = -1
    top_left: bool = False
    soft_cap: float = 0.0
    dropout: float = 0.0
    deterministic: bool = False  # of the backward


def batch_of(q: Tensor, query_offsets: Tensor | None) -> int:
    return sym_max(query_offsets.numel() - 1, 0) if q.ndim == 3 and query_offsets is not None else q.shape[0]


def for_ops(call: Call, sinks: Tensor | None = None, splits: int = 0) -> tuple[Any, ...]:
    """The ops name each argument as the user did, so they have both cu_seqlens_k and cu_seqlens_kv."""
    # The torch.compile of torch 2.6 can neither slice a NamedTuple nor call its _replace.
    q, k, v, query_offsets, key_offsets, *others = call
    either = (key_offsets, None) if q.ndim == 3 else (None, key_offsets)
    return q, k, v, query_offsets, *either, *others[:5], sinks, *others[5:], splits


def from_ops(*arguments: Any) -> Call:
    q, k, v, query_offsets, packed_key_offsets, batch_key_offsets, *others = arguments[:SINKS]
    key_offsets = packed_key_offsets if q.ndim == 3 else batch_key_offsets
    return Call(q, k, v, query_offsets, key_offsets, *others, *arguments[SINKS + 1 : -1])


def new_rows(like: Tensor, width: int) -> Tensor:
    """A contiguous tensor like this one, with heads of that width. Not for Dynamo to trace."""
    # The quicker way, but its tests could tie a graph to the strides of a fake tensor.
    if type(like) is Tensor and like.is_contiguous() and like.shape[-1] == width:
        return torch.empty_like(like)
    return like.new_empty(*like.shape[:-1], width)


def new_lse(q: Tensor) -> Tensor:
    *batch, rows, heads, _ = q.shape
    return q.new_empty(*batch, heads, rows, dtype=torch.float32)


def sink_probabilities(sinks: Tensor, lse: Tensor) -> Tensor:
    """The share of each row's softmax that its sink has, laid out like the LSE."""
    sinks = sinks.float()[:, None]
    return (sinks - lse).exp().masked_fill(sinks >= lse, 1).masked_fill(lse.isneginf(), 0)


def with_adjacent_features(tensor: Tensor) -> Tensor:
    return tensor if tensor.stride(-1) == 1 else tensor.contiguous()
