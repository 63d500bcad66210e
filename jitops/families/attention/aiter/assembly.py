"""Calling the libraries of `jitops build --aiter-asm`, on the tensors that their assembly can address."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from jitops import devices
from jitops.families.attention.aiter import catalogue
from jitops.families.attention.call import Call, batch_of
from jitops.loader.module import Module

# The objects' offsets have 32 bits and run some tiles past a tensor's end, and they multiply a row's stride
# in 24 bits. These limits are in elements.
_LARGEST_EXTENT, _OVERRUN_ROWS, _LARGEST_ROW_STRIDE = 1 << 30, 1024, 1 << 19
_LARGEST_GRID = 65535
_SMALLEST_TILE = 128
_GRAD_K, _GRAD_V = 2, 3  # their places among the backward export's arguments


@lru_cache(maxsize=1024)
def _can_address(shape: tuple[int, ...], strides: tuple[int, ...]) -> bool:
    rows, width = shape[-3], shape[-1]
    others = sorted(zip((*strides[:-3], strides[-2]), (*shape[:-3], shape[-2]), strict=True))
    # They bound a head by its rows times their stride, less its offset along the axes with no larger stride.
    # A single row is given the least stride that allows for that.
    row_stride, least_stride = strides[-3] * (rows > 1), width
    for stride, size in others:
        if stride <= max(row_stride, least_stride):
            least_stride += (size - 1) * stride
    row_stride = row_stride if rows > 1 else least_stride
    extent = (rows + _OVERRUN_ROWS) * row_stride + sum((size - 1) * stride for stride, size in others)
    return least_stride <= row_stride <= _LARGEST_ROW_STRIDE and extent <= _LARGEST_EXTENT


def _can_address_new(like: Tensor, heads: int) -> bool:
    """Whether it can address a contiguous tensor that has so many heads."""
    rows, width = like.shape[-3], like.shape[-1]
    strides = (rows * heads * width, heads * width, width, 1)
    return _can_address((*like.shape[:-2], heads, width), strides[-like.ndim :])


def _pieces(rows: Tensor, query_offsets: Tensor | None) -> int:
    """No fewer than the slots of csrc/ops/attention/aiter/pieces.h's Plan."""
    packed = rows.shape[0] // _SMALLEST_TILE if rows.ndim == 3 else 0
    return packed + batch_of(rows, query_offsets)


def _plan_words(pieces: int) -> int:
    return 4 * (pieces + 1)


class Assembly:
    """A loaded library. It takes the export's arguments."""

    def __init__(self, module: Module) -> None:
        self.variants, self._is_forward = module.variants, module.name == catalogue.FORWARD
        self._export = module["forward" if self._is_forward else "backward"]

    def can_address(self, call: Call, others: Sequence[Tensor]) -> bool:
        q, k = call.q, call.k
        heads, pieces = q.shape[-2], _pieces(q if self._is_forward else k, call.query_offsets)
        if not all(t.ndim == q.ndim and _can_address(t.shape, t.stride()) for t in (q, k, call.v, *others)):
            return False
        if max(pieces, q.shape[-3] // _SMALLEST_TILE) >= _LARGEST_GRID or not _can_address_new(q, heads):
            return False
        # The backward's plan goes in its scratch's spare float for each head and row of query tiles.
        spare = heads * _SMALLEST_TILE * _pieces(q, call.query_offsets)
        return self._is_forward or (
            _can_address_new(k, heads) and (q.ndim == 4 or _plan_words(pieces) <= spare)
        )

    def __call__(self, *arguments: Any) -> None:
        call = Call(*arguments[-len(Call._fields) :])
        (self._forward if self._is_forward else self._backward)(call, *arguments)

    def _forward(self, call: Call, out: Tensor, lse: Tensor, scratch: Tensor, *_: Any) -> None:
        if call.q.ndim == 3:
            scratch = scratch.new_empty(_plan_words(_pieces(call.q, call.query_offsets)))
        self._export(out, lse, scratch, *call)

    def _backward(self, call: Call, *arguments: Any) -> None:
        heads, grads = call.q.shape[-2], arguments[_GRAD_K : _GRAD_V + 1]
        if not 0 < grads[0].shape[-2] < heads:
            self._export(*arguments)
            return
        each_head = [grad.new_empty((*grad.shape[:-2], heads, grad.shape[-1])) for grad in grads]
        self._export(*arguments[:_GRAD_K], *each_head, *arguments[_GRAD_V + 1 :])
        with torch.no_grad():
            for grad, terms in zip(grads, each_head, strict=True):
                torch.sum(terms.unflatten(-2, (grad.shape[-2], -1)), -2, out=grad)


def find(name: str, device: devices.Device, dtype: str, head_qk: int, head_v: int) -> Assembly | None:
    """The library for these sizes, if a cache has one."""
    if device.arch not in catalogue.ARCHS or head_v != 128:
        return None
    for module, objects in catalogue.bundles(device.arch):
        if module.name == name and module.variants[0]["DTYPE"] == dtype:
            covered = any(found.head == head_qk for found in objects)
            if covered and module._only_library().load_if_cached(device):
                return Assembly(module)
    return None
