"""AITER's other forms of the norm, which write into given or padded tensors."""

from torch import Tensor

from jitops.families.arguments import integer, respelled, width_of
from jitops.families.rmsnorm import reference
from jitops.families.rmsnorm.api import TABLE, rmsnorm2d_fwd_with_add
from jitops.pytorch.op import op

__all__ = ["add_rmsnorm", "fused_add_rms_norm_cu", "fused_add_rmsnorm_pad", "rms_norm_cu", "rmsnorm"]


@op(TABLE, mutates=["out"], fallback=reference.rmsnorm, export="rms_norm_into")
def rmsnorm(out: Tensor, input: Tensor, weight: Tensor, epsilon: float, gemma_norm: bool = False) -> None:
    """Writes rms_norm's result to out, which may be input. gemma_norm multiplies by 1 + weight."""


def rms_norm_cu(out: Tensor, input: Tensor, weight: Tensor, epsilon: float) -> None:
    """rmsnorm, under another of AITER's names."""
    rmsnorm(out, input, weight, epsilon)


def add_rmsnorm(
    out: Tensor,
    input: Tensor,
    residual_in: Tensor,
    residual_out: Tensor,
    weight: Tensor,
    epsilon: float,
    gemma_norm: bool = False,
) -> None:
    """rmsnorm2d_fwd_with_add, under another of AITER's names."""
    rmsnorm2d_fwd_with_add(out, input, residual_in, residual_out, weight, epsilon, gemma_norm)


def fused_add_rms_norm_cu(input: Tensor, residual_in: Tensor, weight: Tensor, epsilon: float) -> None:
    """Writes input + residual_in over residual_in, and the norm of that over input."""
    try:
        rmsnorm2d_fwd_with_add(input, input, residual_in, residual_in, weight, epsilon)
    except (TypeError, ValueError) as error:
        raise respelled(error, out="input", residual_out="residual_in") from None


def fused_add_rmsnorm_pad(
    x: Tensor, weight: Tensor, epsilon: float, res: Tensor | None = None, x_pad_to_multiple: int = 0
) -> Tensor | tuple[Tensor, Tensor]:
    """The norm of x + res, its rows padded with zeros to a multiple of that width. With res, also the sum."""
    width, multiple = width_of("x", x), integer("x_pad_to_multiple", x_pad_to_multiple)
    padded_width = (width + multiple - 1) // multiple * multiple if multiple > 0 else width
    out = padded = x.new_empty((*x.shape[:-1], padded_width))
    if padded_width != width:
        out = padded[..., :width]
        padded[..., width:].zero_()
    try:
        if res is None:
            rmsnorm(out, x, weight, epsilon)
            return padded
        rmsnorm2d_fwd_with_add(out, x, res, total := x.new_empty(x.shape), weight, epsilon)
    except (TypeError, ValueError) as error:
        raise respelled(error, input="x", residual_in="res") from None
    return padded, total
