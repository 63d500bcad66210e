"""The one table that says which library serves a call of attention."""

import enum
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from jitops import devices
from jitops.build import lookup
from jitops.families.attention import modules
from jitops.families.attention.aiter import assembly as attention_aiter
from jitops.families.attention.aiter import catalogue
from jitops.families.attention.aiter.assembly import Assembly
from jitops.families.attention.call import Call
from jitops.loader.declaration import macro_text
from jitops.loader.module import Module


class Need(enum.Flag):
    """What a call may ask of kernels, beyond unmasked attention on a batch."""

    CAUSAL = enum.auto()
    WINDOW = enum.auto()  # any other mask
    TOP_LEFT = enum.auto()
    PACKED = enum.auto()
    PADDED = enum.auto()  # padded offsets if packed, or else a length for each batch entry
    EXTRAS = enum.auto()  # bias, ALiBi, soft cap or dropout
    UNALIGNED = enum.auto()  # a row that starts off a multiple of 16 bytes
    NONPOSITIVE_SCALE = enum.auto()
    HUGE_SCALE = enum.auto()
    DETERMINISTIC = enum.auto()
    ANY_STRIDES = enum.auto()  # a layout or a size that AITER's assembly cannot address


class Row(NamedTuple):
    """Serves the archs, dtypes and head sizes that its module declares, unless a call needs what it lacks."""

    module: Module
    lacks: Need = Need(0)

    @property
    def kind(self) -> str:
        return self.module.variants[0]["KERNELS"]

    def runs_on(self, arch: str) -> bool:
        return self.module._declaration.supports(arch)

    def library(
        self, device: devices.Device, dtype: str, head_qk: int, head_v: int, needs: Need
    ) -> Module | None:
        if needs & self.lacks or not self.runs_on(device.arch):
            return None
        wanted = {
            "DTYPE": dtype,
            **dict(zip(("HEAD_QK", "HEAD_V"), map(str, padded_sizes(head_qk, head_v)), strict=True)),
        }
        found = (variant for variant in self.module.variants if wanted.items() <= variant.items())
        return next((self.module.variant(**variant) for variant in found), None)


class AiterRow(NamedTuple):
    """Serves from a library that `jitops build --aiter-asm` has put in a cache. It never builds one."""

    name: str
    lacks: Need
    kind: str = catalogue.KIND

    def runs_on(self, arch: str) -> bool:
        return lookup.has_module(self.name, arch)

    def library(
        self, device: devices.Device, dtype: str, head_qk: int, head_v: int, needs: Need
    ) -> Assembly | None:
        if needs & self.lacks or (Need.PADDED in needs and Need.PACKED not in needs):
            return None
        return attention_aiter.find(self.name, device, dtype, head_qk, head_v)


_HOPPER_LACKS = Need.EXTRAS | Need.UNALIGNED | Need.NONPOSITIVE_SCALE | Need.HUGE_SCALE
_AITER_LACKS = _HOPPER_LACKS | Need.WINDOW | Need.ANY_STRIDES

# The first row that serves a call is taken.
TABLE: dict[str, list[Row | AiterRow]] = {
    "forward": [
        AiterRow(catalogue.FORWARD, _AITER_LACKS),
        Row(modules.hopper_forward, _HOPPER_LACKS),
        Row(modules.portable_forward),
    ],
    "backward": [
        AiterRow(catalogue.BACKWARD, _AITER_LACKS | Need.DETERMINISTIC),
        Row(modules.hopper_backward, _HOPPER_LACKS),
        Row(modules.portable_backward),
    ],
}


def padded_sizes(head_qk: int, head_v: int) -> tuple[int, int]:
    """The narrowest variant's head sizes that hold these."""
    for sizes in modules.HEAD_SIZES:
        if 0 < head_qk <= sizes[0] and 0 < head_v <= sizes[1]:
            return sizes
    raise ValueError(
        f"head sizes must be from 1 to {modules.HEAD_SIZES[-1][0]}, but q's is {head_qk} and v's is {head_v}"
    )


class _Watch(NamedTuple):
    forced: str | None
    taken: list[tuple[str, str]]


_choices: dict[tuple[Any, ...], Module | Assembly] = {}
_watch: _Watch | None = None  # not per thread, since autograd has threads of its own


def choose(direction: str, call: Call, others: Sequence[Tensor] = ()) -> Module | Assembly:
    """The library for a call. `others` are the tensors of rows that it has besides q, k and v."""
    q, k, v, query_offsets, key_offsets, query_starts, key_starts, bias, slopes, _ = call[:10]
    scale, left, right, top_left, soft_cap, dropout, deterministic = call[10:]
    if left > 0 or right > 0:
        left, right = (-1 if side >= max(q.shape[-3], k.shape[-3]) else side for side in (left, right))
    packed = q.ndim == 3
    # Plain bools in Need's order, since a Flag's arithmetic is slow.
    needs = (
        left < 0 and right == 0,
        left >= 0 or right > 0,
        top_left and (left >= 0 or right >= 0),
        packed,
        query_starts is not None or key_starts is not None
        if packed
        else query_offsets is not None or key_offsets is not None,
        bias is not None or slopes is not None or soft_cap != 0 or dropout != 0,
        not _are_aligned((q, k, v, *others)),
        not scale >= _SMALLEST_SCALE,
        scale > _LARGEST_SCALE,
        deterministic and direction == "backward",
    )
    device = devices.of(devices.HOST, 0) if q.is_cpu else q.device
    sizes = (direction, device, q.dtype, q.shape[-1], v.shape[-1])
    # The last need takes time to work out, and matters to one kind alone.
    library = _remembered(q, (*sizes, (*needs, False), _watch and _watch.forced))
    if isinstance(library, Assembly) and not library.can_address(call, others):
        library = _remembered(q, (*sizes, (*needs, True), _watch and _watch.forced))
    if _watch:
        _watch.taken.append((direction, library.variants[0]["KERNELS"]))
    return library


def _remembered(q: Tensor, key: tuple[Any, ...]) -> Module | Assembly:
    if (library := _choices.get(key)) is None:
        library = _choices[key] = _first_match(key[0], q.device, *key[2:])
    return library


# As is_usual_scale in csrc/ops/attention/params.h.
_SMALLEST_SCALE, _LARGEST_SCALE = torch.finfo(torch.float32).tiny, 2.0**120


def _are_aligned(tensors: Sequence[Tensor]) -> bool:
    for tensor in tensors:
        strides = tensor.stride()
        if tensor.data_ptr() & 15 or (
            (strides[0] | strides[1] | strides[-2]) & 7
            and any(size > 1 and stride & 7 for size, stride in zip(tensor.shape, strides[:-1], strict=False))
        ):
            return False
    return True


def _first_match(
    direction: str,
    device: torch.device,
    dtype: torch.dtype,
    head_qk: int,
    head_v: int,
    flags: Sequence[bool],
    forced: str | None,
) -> Module | Assembly:
    needs = Need(sum(need.value for need, flag in zip(Need, flags, strict=True) if flag))
    # For a meta tensor any library will do, since its export hands the call to the dispatcher.
    found = devices.named("cpu" if device.type == "meta" else device)
    for row in sorted(TABLE[direction], key=lambda row: row.kind != forced):
        if library := row.library(found, macro_text(dtype), head_qk, head_v, needs):
            return library
    raise TypeError(f"q must be {' or '.join(modules.DTYPES)}, not {macro_text(dtype)}")


def kinds_on(device: object) -> list[str]:
    """For tests and benchmarks: the kinds of kernels that the table has for a device, best first."""
    arch = devices.named(device).arch
    return list(dict.fromkeys(row.kind for rows in TABLE.values() for row in rows if row.runs_on(arch)))


@contextmanager
def watching(force: str | None = None) -> Iterator[list[tuple[str, str]]]:
    """For tests and benchmarks: yields a list that gains the (direction, kind) of each call.

    The rows of the kind `force` come first meanwhile. A call that they cannot serve still takes another.
    """
    global _watch
    if force not in {None, *(row.kind for rows in TABLE.values() for row in rows)}:
        raise ValueError(f"the table has no kernels of the kind {force!r}")
    outer, _watch = _watch, _Watch(force, [])
    try:
        yield _watch.taken
    finally:
        _watch = outer
