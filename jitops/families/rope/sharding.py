"""How DTensors may divide RoPE: by heads, batch or steps. Each function is the rule of the op of its name."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor

from jitops.families.rope.rotations import BSHD
from jitops.pytorch.sharding import Split


def _cuts(
    input: Tensor, table: Tensor, positions: Tensor | None, **others: Any
) -> Iterator[tuple[int, Split]]:
    """A dimension of the rotated tensors, and what must be cut with it."""
    if input.ndim < 3:
        return
    yield -2, {}
    if positions is not None:
        if positions.shape == input.shape[:-2]:
            yield from ((dim, {"positions": dim, "offsets": dim}) for dim in range(positions.ndim))
    elif input.ndim == 4:
        steps = int(others.get("tensor_format") == BSHD)
        is_shifted = others.get("start_positions") is not None
        yield 1 - steps, {"start_positions": 0} if is_shifted else {}
        # A rank counts its steps from 0, so it needs its own rows of the table first.
        if table.shape[0] == input.shape[steps] and not is_shifted and others.get("cp_size", 1) == 1:
            yield steps, {"table": 0, "sin": 0}


def rope_1c(**arguments: Any) -> Iterator[Split]:
    for dim, lookup in _cuts(**arguments):
        yield {"input": dim, "return": dim, **lookup}


def rope_2c(input_x: Tensor, **others: Any) -> Iterator[Split]:
    for dim, lookup in _cuts(input_x, **others):
        yield {"input_x": dim, "input_y": dim, "return": (dim, dim), **lookup}


def rope_inplace(input_x: Tensor, **others: Any) -> Iterator[Split]:
    for dim, lookup in _cuts(input_x, **others):
        yield {"input_x": dim, "input_y": dim, **lookup}


def rope_2d(**_: Any) -> Iterator[Split]:
    for dim in (2, 0):
        yield {"input": dim, "return": dim}
