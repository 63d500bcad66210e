"""Small calls of each shipped op, which `jitops check` makes of both the op and its reference."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

Function = Callable[..., Any]


class Random:
    """Makes the same tensors each time."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device, self.dtype = device, dtype
        self._generator = torch.Generator().manual_seed(0)

    def normal(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return torch.randn(shape, generator=self._generator).to(dtype or self.dtype).to(self.device)


class Sample(NamedTuple):
    op: str
    dtype: torch.dtype
    run: Callable[[Function, Random], list[Tensor]]  # calls the op, and returns all that it wrote


def _norm(op: Function, random: Random) -> list[Tensor]:
    return [op(random.normal(64, 8192), random.normal(8192), 1e-6)]


def _add_norm(op: Function, random: Random) -> list[Tensor]:
    out, input, residual = (random.normal(33, 3584) for _ in range(3))
    op(out, input, residual, residual, random.normal(3584), 1e-6)
    return [out, residual]


_CALLS = {
    "rmsnorm": {"rms_norm": _norm, "rmsnorm2d_fwd_with_add": _add_norm},
}


def of(module: str) -> Iterator[Sample]:
    for dtype in (torch.bfloat16, torch.float16, torch.float32):
        for op, run in _CALLS[module].items():
            yield Sample(op, dtype, run)
