"""Checks for entry points that look at an argument before their op does."""

from torch import Tensor


def given(name: str, tensor: Tensor | None) -> Tensor:
    """Refuses None too, which could mean something else to the op."""
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a torch.Tensor, not {type(tensor)}")
    return tensor


def width_of(name: str, tensor: Tensor) -> int:
    if given(name, tensor).ndim == 0:
        raise ValueError(f"{name} must have at least one dimension")
    return tensor.shape[-1]
