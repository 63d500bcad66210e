"""What bench_kernels.py times: each shipped op, and the same work by its peers. Data is bf16.

Each file here has GROUPS, which maps a name to a function that yields cases.
"""

import math
from collections.abc import Callable, Iterator
from importlib import import_module, util
from typing import Any, NamedTuple

import torch
from kernel_timing import Case
from torch import Tensor

Function = Callable[..., Any]


def normal(*shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    return torch.randn(shape, device="cuda", dtype=dtype)


def activations(count: int, *shape: int) -> tuple[Tensor, ...]:
    return tuple(normal(*shape) for _ in range(count))


class Placement(NamedTuple):
    """Where rows lie in memory: so many elements into it, and with so many between them."""

    offset: int = 0
    gap: int = 0

    def __str__(self) -> str:
        return "".join(f", {name} {value}" for name, value in self._asdict().items() if value)

    def activations(self, count: int, *shape: int) -> tuple[Tensor, ...]:
        *leading, width = shape
        size = self.offset + math.prod(leading) * (width + self.gap)
        return tuple(normal(size)[self.offset :].view(*leading, -1)[..., :width] for _ in range(count))


DENSE, OFF_BY_ONE, ODD_STRIDE = Placement(), Placement(offset=1), Placement(gap=1)
# Rows that start on 8 and on 2 bytes, and short ones.
ODD_SHAPES = [(4096, 4100), (4096, 4097), (131072, 130)]


def compiled(function: Function) -> Function:
    torch.compiler.reset()
    return torch.compile(function, dynamic=False, fullgraph=True)


def from_flashinfer(name: str, call: Function, *lengths: int) -> dict[str, Function]:
    """`call` takes FlashInfer's function and then the inputs. Nothing, if it is not installed.

    Nothing too unless the rows' `lengths` and offsets are whole vectors: its fault would end the process.
    """
    if not util.find_spec("flashinfer") or any(length % 8 for length in lengths):
        return {}
    # Imported on its first call, where a failure only leaves it out.
    return {"FlashInfer": lambda *inputs: call(getattr(import_module("flashinfer"), name), *inputs)}


def over(shapes: list[Any], case: Callable[..., Case]) -> Callable[[], Iterator[Case]]:
    return lambda: (case(*shape) for shape in shapes)
