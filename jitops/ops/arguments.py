"""Checks for entry points that look at an argument before their op does."""

import numbers

from torch import SymInt, Tensor


def given(name: str, tensor: Tensor | None) -> Tensor:
    """Refuses None too, which could mean something else to the op."""
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a torch.Tensor, not {type(tensor)}")
    return tensor


def check_integer(name: str, value: object) -> None:
    if not isinstance(value, (int, SymInt, numbers.Integral)):
        raise TypeError(f"{name} must be an integer, not {type(value)}")


def width_of(name: str, tensor: Tensor) -> int:
    if given(name, tensor).ndim == 0:
        raise ValueError(f"{name} must have at least one dimension")
    return tensor.shape[-1]
