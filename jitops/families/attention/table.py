"""The tables that say which library serves a call of attention.

What a table cannot see, such as alignment, is left to each kind's accept() in C++, which may decline.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from jitops import devices
from jitops.families.attention import modules
from jitops.families.attention.modules import padded_sizes
from jitops.loader.module import Module
from jitops.loader.table import Dtype, Equals, Fact, Given, Longer, Row, Size, Table

__all__ = ["BACKWARD", "FORWARD", "kinds_on", "padded_sizes", "watching"]

_FACTS: dict[str, Fact] = {
    "DTYPE": Dtype("q"),
    "HEAD_QK": Size("q", -1, round_up=True),
    "HEAD_V": Size("v", -1, round_up=True),
    "EXTRAS": Given(tensors=["alibi_slopes"], numbers=["logits_soft_cap"]),
    "SOFT_CAP": Given(numbers=["logits_soft_cap"]),
    "BIAS": Given(tensors=["bias"]),
    "ALIBI": Given(tensors=["alibi_slopes"]),
    "DROPOUT": Given(numbers=["dropout_p"]),
    "deterministic": Given(numbers=["deterministic"]),
}
_NO_BIAS_OR_DROPOUT = {"BIAS": False, "DROPOUT": False}
_PLAIN = {"EXTRAS": False, **_NO_BIAS_OR_DROPOUT}
# With num_splits=1 the choice of kernels must not depend on the other sequences.
_SPLIT_FACTS: dict[str, Fact] = {
    "long_keys": Longer("k", "q", -3, times=8, least=128),
    "unsplit": Equals("num_splits", 1),
    "offsets": Given(tensors=["cu_seqlens_q", "cu_seqlens_k", "cu_seqlens_kv"]),
}


def _paged_row(module: Module, **when: bool) -> Row:
    split = {"long_keys": True, "unsplit": False, **_NO_BIAS_OR_DROPOUT}
    return Row(module, split | when, label="paged", optional=True)


def aiters_rows(direction: str) -> list[Row]:
    from jitops.families.attention.aiter import catalogue

    is_forward = direction == "forward"
    when = _PLAIN if is_forward else {**_PLAIN, "deterministic": False}
    return [
        Row(module, {**when, "HEAD_QK": head, "HEAD_V": 128}, if_built=True)
        for arch in catalogue.ARCHS
        for module, objects in catalogue.bundles(arch)
        if module.name == (catalogue.FORWARD if is_forward else catalogue.BACKWARD)
        for head in sorted({found.head for found in objects})
    ]


class _Rows(Sequence[Row]):
    """Ours, with AITER's before the last. Only a process that can have an AMD GPU declares AITER's."""

    def __init__(self, direction: str, *ours: Row) -> None:
        self._direction, self._ours = direction, ours

    def _all(self) -> list[Row]:
        is_amd = torch.version.hip or devices.named("cpu").arch.startswith("gfx")  # or an emulated one
        return self.on_any_machine(with_aiters=bool(is_amd))

    def on_any_machine(self, with_aiters: bool = True) -> list[Row]:
        """For a C++ library, which may run on another."""
        return [*self._ours[:-1], *(aiters_rows(self._direction) if with_aiters else []), self._ours[-1]]

    def __iter__(self) -> Iterator[Row]:
        return iter(self._all())

    def __getitem__(self, index: Any) -> Any:
        return self._all()[index]

    def __len__(self) -> int:
        return len(self._all())


FORWARD = Table(
    _FACTS | _SPLIT_FACTS,
    _Rows(
        "forward",
        # Hopper's dense kernels split keys too, and sooner, but only where the host knows the lengths.
        _paged_row(modules.hopper_paged, offsets=True),
        Row(modules.hopper_forward, _PLAIN),
        Row(modules.hopper_changed_forward, optional=True),
        _paged_row(modules.hopper_paged, offsets=False),
        _paged_row(modules.portable_paged),
        Row(modules.portable_forward),
    ),
    device="q",
)
BACKWARD = Table(
    _FACTS,
    _Rows(
        "backward",
        Row(modules.hopper_backward, _PLAIN),
        Row(modules.hopper_changed_backward, optional=True),
        Row(modules.portable_backward),
    ),
    device="q",
    follows=FORWARD,
)


def kinds_on(device: object) -> list[str]:
    """For tests and benchmarks: the kinds of kernels that the tables have for a device, best first."""
    return list(dict.fromkeys(row.kind for table in (FORWARD, BACKWARD) for row in table.rows_on(device)))


class _Labelled(list[str]):
    """Passes one table's kinds on to the list of both."""

    def __init__(self, direction: str, taken: list[tuple[str, str]]) -> None:
        self._direction, self._taken = direction, taken

    def append(self, kind: str) -> None:
        self._taken.append((self._direction, kind))


@contextmanager
def watching(force: str | None = None) -> Iterator[list[tuple[str, str]]]:
    """For tests and benchmarks: yields a list that gains the (direction, kind) of each call.

    The rows of the kind `force` come first meanwhile. A call that they cannot serve still takes another.
    """
    if force is not None and all(row.kind != force for row in [*FORWARD.rows, *aiters_rows("forward")]):
        raise ValueError(f"the table has no kernels of the kind {force!r}")
    taken: list[tuple[str, str]] = []
    with (
        FORWARD.watching(force, _Labelled("forward", taken)),
        BACKWARD.watching(force, _Labelled("backward", taken)),
    ):
        yield taken
