"""Checks for entry points that look at an argument before their op does."""

import numbers
import re

import torch
from torch import SymInt, Tensor

from jitops.families.variants import FLOAT_DTYPES

FLOATS = tuple(getattr(torch, name) for name in FLOAT_DTYPES)


def given(name: str, tensor: Tensor | None) -> Tensor:
    """Refuses None too, which could mean something else to the op."""
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a torch.Tensor, not {type(tensor)}")
    return tensor


def check_float_dtype(name: str, dtype: torch.dtype) -> None:
    if dtype not in FLOATS:
        raise TypeError(f"{name} must be bfloat16, float16 or float32, not {dtype}")


def check_integer(name: str, value: object) -> None:
    if not isinstance(value, (int, SymInt, numbers.Integral)):
        raise TypeError(f"{name} must be an integer, not {type(value)}")


def integer(name: str, value: int) -> int:
    """NumPy's integers become Python's, with which a size cannot overflow. A symbolic one stays symbolic."""
    if isinstance(value, (int, SymInt)):
        return value
    check_integer(name, value)
    return int(value)


def width_of(name: str, tensor: Tensor) -> int:
    if given(name, tensor).ndim == 0:
        raise ValueError(f"{name} must have at least one dimension")
    return tensor.shape[-1]


def respelled(error: Exception, **spellings: str) -> Exception:
    """An op's complaint, with its parameters named as those of the entry point that called it."""
    return type(error)(re.sub(r"\w+", lambda word: spellings.get(word[0], word[0]), str(error)))
