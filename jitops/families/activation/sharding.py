"""How DTensors may divide the activations. Each function is the rule of the op of its name."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor

from jitops.pytorch.sharding import Split


def gated(gate: Tensor, up: Tensor | None, **_: Any) -> Iterator[Split]:
    # Without up, a cut through the last dimension would part the gate from its other half.
    for dim in range(gate.ndim - (up is None)):
        yield {"gate": dim, "up": dim, "return": dim}


def silu_and_mul(input: Tensor, **_: Any) -> Iterator[Split]:
    for dim in range(input.ndim - 1):
        yield {"out": dim, "input": dim}


gelu_and_mul = gelu_tanh_and_mul = silu_and_mul
