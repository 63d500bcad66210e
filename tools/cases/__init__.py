"""What bench_kernels.py times: each shipped op, and the same work by its peers. Data is bf16.

Each file here has GROUPS, which maps a name to a function that yields cases.
"""

from collections.abc import Callable, Iterator
from importlib import import_module, util
from typing import Any

import torch
from kernel_timing import Case
from torch import Tensor

Function = Callable[..., Any]


def normal(*shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    return torch.randn(shape, device="cuda", dtype=dtype)


def activations(count: int, *shape: int) -> tuple[Tensor, ...]:
    return tuple(normal(*shape) for _ in range(count))


def compiled(function: Function) -> Function:
    torch.compiler.reset()
    return torch.compile(function, dynamic=False, fullgraph=True)


def from_flashinfer(name: str, call: Function) -> dict[str, Function]:
    """`call` takes FlashInfer's function and then the inputs. Nothing, if it is not installed."""
    if not util.find_spec("flashinfer"):
        return {}
    # Imported on its first call, where a failure only leaves it out.
    return {"FlashInfer": lambda *inputs: call(getattr(import_module("flashinfer"), name), *inputs)}


def over(shapes: list[Any], case: Callable[..., Case]) -> Callable[[], Iterator[Case]]:
    return lambda: (case(*shape) for shape in shapes)
