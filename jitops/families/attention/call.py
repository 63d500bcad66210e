"""One call of attention, as its ops, its table and its reference all see it."""

from typing import NamedTuple

from torch import Tensor, sym_max


class Call(NamedTuple):
    """The last arguments of both exports: see Arguments in csrc/ops/attention/arguments.h."""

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


def shortened_offset_words(q: Tensor, query_offsets: Tensor | None, bias: Tensor | None) -> int:
    """The scratch that the exports need for themselves: see Call::use_scratch."""
    return 2 * (batch_of(q, query_offsets) + 1) if bias is not None and q.ndim == 3 else 0


def with_adjacent_features(tensor: Tensor) -> Tensor:
    return tensor if tensor.stride(-1) == 1 else tensor.contiguous()
