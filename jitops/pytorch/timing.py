"""Timing exports against each other, on copies of the tensors that they write."""

import os
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from jitops.base.errors import Error
from jitops.build import inputs, machine

Name = TypeVar("Name")

_FEWEST_ROUNDS, _MOST_ROUNDS = 3, 30
_SECONDS_EACH = 0.025  # after which no further round starts
_HOPELESS = 2.0  # times the best, after the fewest rounds
_ALIGNMENT = 512  # that of torch's GPU allocator
_FLUSHED_BYTES = 256 << 20  # an MI300X's last cache
# What tells that an export cannot serve a call. Anything else is no fault of one candidate.
_FAILURES = (Error, ValueError, MemoryError, torch.cuda.OutOfMemoryError)


def tensors_in(arguments: Iterable[Any]) -> Iterator[Tensor]:
    for argument in arguments:
        if isinstance(argument, Tensor):
            yield argument
        elif isinstance(argument, list | tuple):
            yield from tensors_in(argument)


def device_of(arguments: Iterable[Any]) -> torch.device:
    """Where a call runs. Host tensors may stand beside a GPU's."""
    return next((each.device for each in tensors_in(arguments) if each.is_cuda), torch.device("cpu"))


def card_of(device: torch.device) -> str:
    """Devices of one name can be expected to prefer the same candidate."""
    if device.type == "cpu":
        return f"{os.uname().machine} {inputs.digest_of(machine.processor())[:8]}"
    properties = torch.cuda.get_device_properties(device)
    return f"{properties.name}, {properties.multi_processor_count} multiprocessors"


def is_capturing(device: torch.device) -> bool:
    if device.type == "cpu":
        return False
    with torch.cuda.device(device):
        return torch.cuda.is_current_stream_capturing()


def await_stream(device: torch.device) -> None:
    if device.type != "cpu":
        torch.cuda.current_stream(device).synchronize()


class Stage:
    """A call's arguments, with copies for those that it writes. Raises RuntimeError if memory runs out.

    A copy keeps its tensor's strides and alignment. Arguments that shared memory with it still do.
    """

    def __init__(self, arguments: Sequence[Any], written: Iterable[Any]) -> None:
        self._device = device_of(arguments)
        sharers: dict[object, list[Tensor]] = {_memory_of(each): [] for each in tensors_in(written)}
        for tensor in tensors_in(arguments):
            if tensor.numel() and _memory_of(tensor) in sharers:
                sharers[_memory_of(tensor)].append(tensor)
        self._bytes: list[tuple[Tensor, Tensor]] = []  # each copy, and its original
        copies = {key: copy for group in sharers.values() if group for key, copy in self._copy(group)}
        self._arguments = [
            [copies.get(id(item), item) for item in each]
            if isinstance(each, list | tuple)
            else copies.get(id(each), each)
            for each in arguments
        ]
        is_gpu = self._device.type != "cpu"
        self._flushed = torch.empty(_FLUSHED_BYTES * is_gpu, dtype=torch.uint8, device=self._device)

    def seconds(self, export: Callable[..., Any]) -> float:
        """Of one call. Each starts from the caller's values, as a kernel that advances an index must."""
        for copy, original in self._bytes:
            copy.copy_(original)
        if self._device.type == "cpu":
            started = time.perf_counter()
            export(*self._arguments)
            return time.perf_counter() - started
        stream = torch.cuda.current_stream(self._device)
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        self._flushed.zero_()  # empties the caches, and keeps the GPU busy while the call is queued
        start.record(stream)
        try:
            export(*self._arguments)
        finally:
            end.record(stream)
            end.synchronize()
        return float(start.elapsed_time(end)) / 1e3

    def _copy(self, sharers: list[Tensor]) -> Iterator[tuple[int, Tensor]]:
        """Each one's id and its copy. Only the part of their storage that they span is copied."""
        first = sharers[0]
        start = (
            min(each.storage_offset() * each.element_size() for each in sharers) // _ALIGNMENT * _ALIGNMENT
        )
        whole = torch.empty(0, dtype=torch.uint8, device=first.device).set_(first.untyped_storage())
        original = whole[start : max(map(_end_of, sharers))]
        is_pinned = first.device != self._device and first.is_pinned()
        copy = torch.empty(original.shape, dtype=torch.uint8, device=first.device, pin_memory=is_pinned)
        self._bytes.append((copy, original))
        for each in sharers:
            offset, view = each.storage_offset() - start // each.element_size(), each.new_empty(0)
            yield id(each), view.set_(copy.untyped_storage(), offset, each.shape, each.stride())


def race(
    stage: Stage, exports: Mapping[Name, Callable[..., Any]]
) -> tuple[dict[Name, float], dict[Name, str]]:
    """The least seconds of each export that ran, and the error of each other."""
    least: dict[Name, float] = {}
    failed: dict[Name, str] = {}
    running, deadline = list(exports), float("inf")
    # They take turns, so that a change of the clock rate or the load falls on all alike.
    for finished in range(_MOST_ROUNDS + 1):
        for name in running:
            try:
                seconds = stage.seconds(exports[name])
            except _FAILURES as error:
                failed[name] = str(error)  # and not the error, whose traceback would keep the copies
                least.pop(name, None)
            else:
                # The first round, which loads the code, does not count.
                least[name] = min(seconds, least[name]) if finished > 1 else seconds
        if not finished:
            deadline = time.monotonic() + _SECONDS_EACH * len(least)
        is_settled = finished >= _FEWEST_ROUNDS
        worst = _HOPELESS * min(least.values(), default=0) if is_settled else float("inf")
        running = [name for name, seconds in least.items() if seconds <= worst]
        if is_settled and (len(running) < 2 or time.monotonic() > deadline):
            break
    return least, failed


def _memory_of(tensor: Tensor) -> object:
    return tensor.device, tensor.untyped_storage().data_ptr()


def _end_of(tensor: Tensor) -> int:
    """In bytes from the start of its storage."""
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return int(tensor.storage_offset() + last + 1) * tensor.element_size()
