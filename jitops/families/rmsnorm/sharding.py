"""How DTensors may divide the norms: by rows. Each function is the rule of the op of its name."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor

from jitops.pytorch.sharding import Split


def rms_norm(input: Tensor, **_: Any) -> Iterator[Split]:
    for dim in range(input.ndim - 1):
        yield {"input": dim, "return": dim}


def rmsnorm2d_fwd_with_add(input: Tensor, **_: Any) -> Iterator[Split]:
    for dim in range(input.ndim - 1):
        yield dict.fromkeys(("out", "input", "residual_in", "residual_out"), dim)


def norm_quant(input: Tensor, yscale: Tensor, shuffle_scale: bool, **_: Any) -> Iterator[Split]:
    if not shuffle_scale and yscale.shape[: input.ndim - 1] == input.shape[:-1]:
        for dim in range(input.ndim - 1):
            yield dict.fromkeys(("out", "yscale", "unquantised", "input", "residual_in", "residual_out"), dim)


gemma_norm_quant = norm_quant


def rmsnorm(input: Tensor, **_: Any) -> Iterator[Split]:
    for dim in range(input.ndim - 1):
        yield {"out": dim, "input": dim}


def static_norm_quant(input: Tensor, **_: Any) -> Iterator[Split]:
    for dim in range(input.ndim - 1):
        yield dict.fromkeys(("out", "unquantised", "input", "residual_in", "residual_out"), dim)
