"""RoPE over an image: each head's first half turns by the pixel's row, and its second half by the column."""

from typing import Any

from torch import Tensor

from jitops.families.arguments import given
from jitops.families.rope import reference
from jitops.families.rope.rotations import refuse_table_gradients, rounding_index, table_for
from jitops.pytorch.op import op

__all__ = ["rope_2d_bwd", "rope_2d_fwd", "rope_2d_fwd_inplace"]


@op(table_for("input"), fallback=lambda out, *arguments: out.copy_(reference.rope_2d(*arguments)))
def rope_2d(
    input: Tensor,
    cos_h: Tensor,
    sin_h: Tensor,
    cos_w: Tensor,
    sin_w: Tensor,
    img_height: int,
    img_width: int,
    rotate_style: int,
    reuse_freqs_front_part: bool,
    nope_first: bool,
    backward: bool,
    rounding: int,
) -> Tensor:
    """The op behind these entry points. The input is contiguous, and the tables are matrices."""
    return input.new_empty(input.shape)


def _save_for_backward(context: Any, arguments: tuple[Any, ...], _: Tensor) -> None:
    context.save_for_backward(*arguments[1:5])
    context.scalars = arguments[5:]


def _backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    refuse_table_gradients(context.needs_input_grad[1:])
    *scalars, backward, rounding = context.scalars
    rotation: Any = rope_2d
    return rotation(gradient.contiguous(), *context.saved_tensors, *scalars, not backward, rounding), *[
        None
    ] * 11


rope_2d.register_autograd(_backward, setup_context=_save_for_backward)


def _matrix(name: str, table: Tensor) -> Tensor:
    if given(name, table).ndim < 2 or len([size for size in table.shape[:-1] if size != 1]) > 1:
        raise ValueError(
            f"{name} must be [1, rows, 1, width] or [rows, width], but has shape {list(table.shape)}"
        )
    return table.flatten(0, -2)


def _rotated(
    input: Tensor,
    tables: tuple[Tensor, Tensor, Tensor, Tensor],
    sizes: tuple[int, int],
    flags: tuple[int, bool, bool],
    backward: bool,
    rounding: str,
) -> Tensor:
    cos_h, sin_h, cos_w, sin_w = map(_matrix, ("cos_h", "sin_h", "cos_w", "sin_w"), tables)
    options = *sizes, *flags, backward, rounding_index(rounding)
    return rope_2d(given("input", input).contiguous(), cos_h, sin_h, cos_w, sin_w, *options)


def rope_2d_fwd(
    input: Tensor,
    cos_h: Tensor,
    sin_h: Tensor,
    cos_w: Tensor,
    sin_w: Tensor,
    img_height: int,
    img_width: int,
    rotate_style: int,
    reuse_freqs_front_part: bool,
    nope_first: bool,
    *,
    rounding: str = "fp32",
) -> Tensor:
    """Rotates [b, img_height * img_width, h, d]. Each half of a head is rotated as a whole head would be."""
    flags = rotate_style, reuse_freqs_front_part, nope_first
    return _rotated(input, (cos_h, sin_h, cos_w, sin_w), (img_height, img_width), flags, False, rounding)


def rope_2d_bwd(
    output_grads: Tensor,
    cos_h: Tensor,
    sin_h: Tensor,
    cos_w: Tensor,
    sin_w: Tensor,
    img_height: int,
    img_width: int,
    rotate_style: int,
    reuse_freqs_front_part: bool,
    nope_first: bool,
    *,
    rounding: str = "fp32",
) -> Tensor:
    """The gradient of rope_2d_fwd's input."""
    flags = rotate_style, reuse_freqs_front_part, nope_first
    return _rotated(
        output_grads, (cos_h, sin_h, cos_w, sin_w), (img_height, img_width), flags, True, rounding
    )


def rope_2d_fwd_inplace(
    input: Tensor,
    cos_h: Tensor,
    sin_h: Tensor,
    cos_w: Tensor,
    sin_w: Tensor,
    img_height: int,
    img_width: int,
    rotate_style: int,
    reuse_freqs_front_part: bool,
    nope_first: bool,
    *,
    rounding: str = "fp32",
) -> None:
    """rope_2d_fwd, copied over its input."""
    flags = rotate_style, reuse_freqs_front_part, nope_first
    input.copy_(
        _rotated(input, (cos_h, sin_h, cos_w, sin_w), (img_height, img_width), flags, False, rounding)
    )
