"""Small calls of each shipped op, which `jitops check` makes of both the op and its reference.

A family lists them as SAMPLES in its samples.py, or in several files whose names begin so.
"""

import pkgutil
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from jitops import families

FLOAT_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
Function = Callable[..., Any]


class Random:
    """Makes the same tensors each time."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device, self.dtype = device, dtype
        self._generator = torch.Generator().manual_seed(0)

    def normal(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return torch.randn(shape, generator=self._generator).to(dtype or self.dtype).to(self.device)


class Sample(NamedTuple):
    op: str  # its name in both the file of ops and the reference
    dtype: torch.dtype
    run: Callable[[Function, Random], list[Tensor]]  # calls the op, and returns all that it wrote


class Suite(NamedTuple):
    """One file of samples. It may set MODULE, OPS and REFERENCE, if they are not the usual ones."""

    family: str
    module: str
    samples: list[Sample]
    files: tuple[str, str]  # of the family: the one with the ops, and the reference

    def implementations(self, sample: Sample) -> list[Function]:
        """The op and its reference."""
        return [getattr(families.part(self.family, file), sample.op) for file in self.files]


def suites() -> Iterator[Suite]:
    for family in families.names():
        for file in pkgutil.iter_modules(families.package(family).__path__):
            if file.name.startswith("samples"):
                found = vars(families.part(family, file.name))
                files = found.get("OPS", "api"), found.get("REFERENCE", "reference")
                yield Suite(family, found.get("MODULE", family), found["SAMPLES"], files)
