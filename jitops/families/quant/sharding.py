"""How DTensors may divide quantisation: by rows. Each function is the rule of the op of its name."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor

from jitops.pytorch.sharding import Split


def dynamic_quant(
    input: Tensor, scales: Tensor, shuffled: bool, num_rows: Tensor | None, **_: Any
) -> Iterator[Split]:
    if not shuffled and num_rows is None and scales.shape[: input.ndim - 1] == input.shape[:-1]:
        for dim in range(input.ndim - 1):
            yield dict.fromkeys(("out", "input", "scales"), dim)
