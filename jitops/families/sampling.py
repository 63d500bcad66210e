"""Small calls of each shipped op, which `jitops check` makes of both the op and its reference.

Each shipped module has a file here, which lists them as SAMPLES.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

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
    op: str  # its name in both jitops.ops.<module> and jitops.reference.<module>
    dtype: torch.dtype
    run: Callable[[Function, Random], list[Tensor]]  # calls the op, and returns all that it wrote
