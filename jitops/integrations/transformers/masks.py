"""Masks that are descriptions, not tensors of all pairs. Each is made once for all layers, and can attend."""

import copy
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_compiling

from jitops.families.attention import inputs
from jitops.families.attention.api import flash_attn_func
from jitops.integrations.transformers import ops


class Scoring(NamedTuple):
    """What a layer says of its attention, besides the mask."""

    dropout: float
    scale: float | None
    soft_cap: float
    sinks: Tensor | None


def attend(q: Tensor, k: Tensor, v: Tensor, scoring: Scoring, window: Any, **options: Any) -> Tensor:
    """Tensors are [B, S, H, D], here and in each mask's attend()."""
    dropout, scale, soft_cap, sinks = scoring
    out: Tensor = flash_attn_func(
        q, k, v, dropout, scale, False, window, deterministic=False, sink_ptr=sinks, logits_soft_cap=soft_cap,
        **options,
    )  # fmt: skip
    return out


class Pattern:
    """Query i sees the keys from i + shift - left to i + shift + right, where a side of -1 has no bound."""

    def __init__(
        self,
        shape: tuple[int, int, int, int],
        shift: Any,
        left: int,
        right: int,
        dtype: torch.dtype,
        device: Any,
    ) -> None:
        self.shape, self.shift, self.left, self.right = shape, shift, left, right
        self.is_causal, self.dtype, self.device = right == 0, dtype, device

    def is_square(self) -> bool:
        return self.ends_together() and self.shape[2] == self.shape[3]

    def ends_together(self) -> bool:
        return not isinstance(self.shift, Tensor) and self.shift + self.shape[2] == self.shape[3]

    def is_windowed(self) -> bool:
        return 0 <= self.left < self.shape[3] - 1

    def needs_no_mask(self) -> bool:
        if self.is_causal or self.left >= 0:
            return self.ends_together() and not self.is_windowed()
        return True

    def used_keys(self) -> int:
        """As far as the host knows. A static cache has more."""
        return (
            self.shift + self.shape[2]
            if self.is_causal and not isinstance(self.shift, Tensor)
            else self.shape[3]
        )

    def pairs(self) -> Tensor:
        queries, keys = (torch.arange(size, device=self.device) for size in self.shape[2:])
        ahead: Tensor = keys - (queries[:, None] + self.shift)
        return ((ahead >= -self.left) | (self.left < 0)) & ((ahead <= self.right) | (self.right < 0))


class Mask(inputs.NoBias):
    """To a model that computes with its mask, this behaves as the additive one that it stands for."""

    ndim = 4

    def __init__(self, pattern: Pattern) -> None:
        self.pattern = pattern

    def attend(self, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> Tensor:
        raise NotImplementedError

    def pairs(self) -> Tensor:
        """Whether each is visible. It broadcasts to the shape."""
        return self.pattern.pairs()

    @property
    def shape(self) -> torch.Size:
        return torch.Size(self.pattern.shape)

    def additive(self) -> Tensor:
        pairs, dtype = self.pairs(), self.pattern.dtype
        return (
            torch.zeros_like(pairs, dtype=dtype)
            .masked_fill(~pairs, torch.finfo(dtype).min)
            .expand(self.shape)
        )

    def to(self, *arguments: Any, **keywords: Any) -> "Mask | Tensor":
        """A model that is spread over devices moves each layer's arguments."""
        if (
            len(arguments) != 1
            or not isinstance(arguments[0], (torch.device, str, int))
            or "dtype" in keywords
        ):
            return self.additive().to(*arguments, **keywords)
        moved = copy.copy(self)
        moved.pattern = copy.copy(self.pattern)
        moved.pattern.device = arguments[0]
        for part in (moved, moved.pattern):
            for name, value in vars(part).items():
                if isinstance(value, Tensor) and name != "host_count":
                    setattr(part, name, value.to(*arguments, **keywords))
        return moved

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(name)
        return getattr(self.additive(), name)

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, arguments: Any = (), keywords: Any = None) -> Any:
        return function(
            *_as_tensors(arguments), **{key: _as_tensors(x) for key, x in (keywords or {}).items()}
        )


def _on_additive(operator: str) -> Any:
    return lambda mask, *others: getattr(mask.additive(), operator)(*_as_tensors(others))


# Python looks for these on the class, and not through __getattr__.
for _name in "getitem eq ne lt le gt ge neg add radd sub rsub mul rmul truediv".split():  # noqa: SIM905
    setattr(Mask, f"__{_name}__", _on_additive(f"__{_name}__"))


def _as_tensors(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(_as_tensors, value))
    return value.additive() if isinstance(value, Mask) else value


class Band(Mask):
    """No padding."""

    def attend(self, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> Tensor:
        return attend(q, *_used(self.pattern, k, v), scoring, (self.pattern.left, self.pattern.right))


def _used(pattern: Pattern, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    count = pattern.used_keys()
    return (k, v) if count == k.shape[1] else (k[:, :count], v[:, :count])


class Padded(Mask):
    """Each sequence's tokens move to its front, and the kernels read their number on the device.

    That serves padding anywhere, and the host need not ask where it is.
    """

    def __init__(self, pattern: Pattern, keys: Tensor | None) -> None:
        super().__init__(pattern)
        self.keys, self.top_left = keys, pattern.used_keys() == pattern.shape[2]
        self.key_order = self.query_order = self.query_offsets = None
        self.is_known_full = False
        batch, _, length, _ = pattern.shape
        if keys is None:  # a static cache, whose later rows are all that is hidden
            self.top_left = False
            self.key_offsets = (
                torch.arange(batch + 1, device=pattern.device) * (pattern.shift + length)
            ).int()
            return
        keys, queries = keys[:, : pattern.used_keys()], None
        if isinstance(pattern.shift, Tensor) and pattern.is_causal:
            self.top_left = False
            keys = keys & (torch.arange(keys.shape[1], device=keys.device) < pattern.shift + length)
        if self.top_left and pattern.right >= 0:
            # The padding after the last token attends too, as in the stock model.
            queries = keys | (keys.cumsum(1) == keys.sum(1, keepdim=True))
            self.key_order = self.query_order = ops.order_of(queries)
        else:
            self.key_order = ops.order_of(keys)
            if pattern.is_causal:
                queries = keys[:, torch.arange(length, device=keys.device) + pattern.shift]
                self.query_order = ops.order_of(queries)
        self.key_offsets = inputs.offsets_of(keys.sum(1))
        if queries is not None:
            self.query_offsets = inputs.offsets_of(queries.sum(1))

    def pairs(self) -> Tensor:
        return super().pairs() if self.keys is None else super().pairs() & self.keys[:, None, None]

    def beside_offsets(self) -> Band:
        """A collator's offsets count every row, so the mask must be all ones. The first layer looks."""
        if not self.is_known_full:
            if self.keys is None or is_compiling() or not (self.pattern.is_square() and self.keys.all()):
                raise ValueError(
                    "cu_seq_lens_q goes with no static cache and no attention_mask, "
                    "but for one of all ones in a model that is not compiled"
                )
            self.is_known_full = True
        return Band(self.pattern)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> Tensor:
        k, v = _used(self.pattern, k, v)
        out = attend(
            ops.reordered(q, self.query_order),
            ops.reordered(k, self.key_order),
            ops.reordered(v, self.key_order),
            scoring,
            (self.pattern.left, self.pattern.right),
            cu_seqlens_q=self.query_offsets,
            cu_seqlens_kv=self.key_offsets,
            causal_align="top_left" if self.top_left else "bottom_right",
        )
        return ops.reordered(out, self.query_order, back=True)


class Packed(Mask):
    """Several sequences to a batch entry. `starts` marks the first token of each."""

    def __init__(self, pattern: Pattern, starts: Tensor, looks_ahead: Tensor) -> None:
        super().__init__(pattern)
        self.starts = starts
        self.offsets, self.host_count = ops.packed_offsets(starts, looks_ahead)

    def pairs(self) -> Tensor:
        sequences = self.starts.cumsum(1)[:, None]
        return super().pairs() & (sequences[..., None] == sequences[..., None, :])

    def attend(self, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> Tensor:
        dropout, scale, soft_cap, sinks = scoring
        out: Tensor = ops.packed_attention(
            q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1), sinks, self.offsets, self.host_count,
            inputs.seed(q, dropout, None), scale, self.pattern.left, self.pattern.right, soft_cap, dropout,
        )[0]  # fmt: skip
        return out.view(*q.shape[:2], *out.shape[1:])


class Step(Mask):
    """One query to a sequence. The keys that it sees are pages of one row, so any pattern needs no copy."""

    def __init__(
        self, pattern: Pattern, lengths: Tensor, keys: Tensor | None, positions: Tensor | None
    ) -> None:
        super().__init__(pattern)
        self.lengths, self.keys, self.positions = lengths, keys, positions
        self._tables: dict[tuple[int, torch.device], Tensor] = {}

    @staticmethod
    def of_first_keys(pattern: Pattern) -> "Step":
        ones = torch.ones(pattern.shape[0], dtype=torch.int32, device=pattern.device)
        return Step(pattern, ones + pattern.shift, None, None)

    @staticmethod
    def of_keys(pattern: Pattern, keys: Tensor) -> "Step":
        counts = keys.cumsum(1, dtype=torch.int32)
        ranks = torch.arange(keys.shape[1], dtype=torch.int32, device=keys.device).repeat(keys.shape[0], 1)
        positions = torch.searchsorted(counts, ranks, right=True, out_int32=True)
        return Step(pattern, counts[:, -1].contiguous(), keys, positions)

    def pairs(self) -> Tensor:
        return super().pairs() if self.keys is None else self.keys[:, None, None]

    def attend(self, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> Tensor:
        dropout, scale, soft_cap, sinks = scoring
        if dropout or (
            torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in (q, k, v, sinks))
        ):
            return attend(q, k, v, scoring, None, bias=inputs.bias_of(self.pairs(), q.dtype))
        table = None if self.positions is None else self._table(self.positions, k.shape[2])
        step = ops.attention_step if is_compiling() else ops.attend_one_query
        out: Tensor = step(q, k, v, self.lengths, table, sinks, scale, soft_cap)
        return out

    def _table(self, positions: Tensor, key_heads: int) -> Tensor:
        if is_compiling():
            return ops.page_table(positions, key_heads)
        if (key := (key_heads, positions.device)) not in self._tables:
            self._tables[key] = ops.page_table(positions, key_heads)
        return self._tables[key]
