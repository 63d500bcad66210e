"""What the entry points need of their arguments before an export checks them."""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from jitops.families.arguments import given
from jitops.families.attention.call import new_rows

HALVES = (torch.bfloat16, torch.float16)
CODES = (torch.float8_e4m3fn, torch.float8_e4m3fnuz)
# What an op raises when its table cannot read a tensor, or has no library for it.
REFUSALS = (TypeError, ValueError, IndexError)
_NO_HINT = 1 << 29  # more than q has rows


def result_dtype(q: Tensor) -> torch.dtype:
    return q.dtype if q.dtype is torch.float16 else torch.bfloat16


def new_out(q: Tensor, v: Tensor) -> Tensor:
    if not is_dynamo_compiling() and q.dtype in HALVES:
        return new_rows(q, v.shape[-1])  # the quicker way
    return q.new_empty((*q.shape[:-1], v.shape[-1]), dtype=result_dtype(q))


def default_scale(q: Tensor) -> Any:
    return max(q.shape[-1], 1) ** -0.5


def window_sides(window_size: Any, causal: bool) -> tuple[int, int]:
    if window_size is None:
        return -1, 0 if causal else -1
    if isinstance(window_size, (tuple, list)) and len(window_size) == 2:
        left, right = window_size[0], 0 if causal else window_size[1]
        if isinstance(left, int) and isinstance(right, int):
            return left, right
    from jitops.families.attention.inputs import mask  # only here, since it would slow every first call

    return mask(causal, window_size, "bottom_right")[:2]


def most_queries(hint: Any) -> Any:
    """Reading a tensor would wait for the GPU, and no result depends on the hint."""
    if isinstance(hint, int):
        return hint
    return _NO_HINT if hint is None or isinstance(hint, Tensor) else hint


def blame(q: Tensor, out: tuple[str, Tensor] | None, **caches: Tensor) -> None:
    """After a refusal, raises an error that names the argument, for faults where a table's own would not."""
    if given("q", q).dtype not in HALVES + CODES:
        raise TypeError(f"q must be bfloat16, float16 or fp8, not {q.dtype}") from None
    for name, cache in caches.items():
        if given(name, cache).ndim != 4:
            raise ValueError(
                f"{name} must be [blocks, page, Hk, D], but has shape {list(cache.shape)}"
            ) from None
        if cache.dtype is not q.dtype and (q.dtype in CODES or cache.dtype not in CODES):
            allowed = f"{q.dtype}, as q is" + ("" if q.dtype in CODES else ", or fp8")
            raise TypeError(f"{name} must be {allowed}, not {cache.dtype}") from None
    if out and q.dtype in HALVES and given(*out).dtype is not q.dtype:
        raise TypeError(f"{out[0]} must be {q.dtype}, as q is, not {out[1].dtype}") from None


def in_torch(name: str) -> Any:
    """A function of reference.py, which is imported only when needed: it would slow every first call."""

    def call(*arguments: Any) -> None:
        from jitops.families.attention.paged import reference

        getattr(reference, name)(*arguments)

    return call
