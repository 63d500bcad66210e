"""vLLM's RoPE entry. The path is AITER's; the kernel is that of jitops.ops.rope, and needs no Triton."""

from torch import Tensor

from jitops.families.arguments import given
from jitops.families.rope.rotations import THD, rotate_in_place, rounding_index

__all__ = ["rope_cached_thd_positions_offsets_2c_fwd_inplace"]


def _width(name: str, tensor: Tensor) -> int:
    return tensor.shape[-1] if given(name, tensor).ndim else 0


def rope_cached_thd_positions_offsets_2c_fwd_inplace(
    x: Tensor,
    y: Tensor,
    cos: Tensor,
    sin: Tensor,
    positions: Tensor,
    offsets: Tensor | None,
    rotate_style: int,
    reuse_freqs_front_part: bool,
    nope_first: bool,
    transpose_output: bool = False,
    *,
    rounding: str = "fp32",
) -> tuple[Tensor, Tensor]:
    """Rotates x, [t, h, d], and y, [t, kh, d], in place by the rows at positions + offsets, and returns them.

    With reuse_freqs_front_part, only the first half of a table that is d wide is read.
    """
    if transpose_output:
        raise NotImplementedError(
            "transpose_output cannot apply to [t, h, d] tensors that are rotated in place"
        )
    size = _width("x", x)
    if reuse_freqs_front_part and size and _width("cos", cos) == size == _width("sin", sin):
        cos, sin = cos[..., : size // 2], sin[..., : size // 2]
    lookup = cos, given("sin", sin), given("positions", positions), offsets, None, THD
    flags = rotate_style, reuse_freqs_front_part, nope_first
    rotate_in_place(x, given("y", y), *lookup, *flags, rounding_index(rounding))
    return x, y
