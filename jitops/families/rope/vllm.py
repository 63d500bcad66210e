"""vLLM's RoPE entries. The path is AITER's; the kernel is that of jitops.ops.rope, and needs no Triton.

Each rotates x, [t, h, d], and y, [t, kh, d], and returns both. Like AITER's, it computes in their dtype.
With reuse_freqs_front_part, only the first half of a table that is d wide is read.
"""

from torch import Tensor

from jitops.families.arguments import given
from jitops.families.rope.rotations import THD, rope_2c, rotate_in_place, rounding_index

__all__ = [
    "rope_cached_thd_positions_2c_fwd",
    "rope_cached_thd_positions_2c_fwd_inplace",
    "rope_cached_thd_positions_offsets_2c_fwd",
    "rope_cached_thd_positions_offsets_2c_fwd_inplace",
]

_Flags = tuple[int, bool, bool]


def _width(name: str, tensor: Tensor) -> int:
    return tensor.shape[-1] if given(name, tensor).ndim else 0


def _tables(
    x: Tensor, cos: Tensor, sin: Tensor, flags: _Flags, transpose_output: bool
) -> tuple[Tensor, Tensor]:
    if transpose_output:
        raise NotImplementedError("transpose_output cannot apply to [t, h, d] tensors")
    size = _width("x", x)
    if flags[1] and size and _width("cos", cos) == size == _width("sin", sin):
        return cos[..., : size // 2], sin[..., : size // 2]
    return cos, given("sin", sin)


def _in_place(
    x: Tensor,
    y: Tensor,
    tables: tuple[Tensor, Tensor],
    positions: Tensor,
    offsets: Tensor | None,
    flags: _Flags,
    rounding: str,
) -> tuple[Tensor, Tensor]:
    lookup = *tables, given("positions", positions), offsets, None, THD
    rotate_in_place(x, given("y", y), *lookup, *flags, rounding_index(rounding))
    return x, y


def _batch_of_one(name: str, tensor: Tensor, ndim: int) -> Tensor:
    if given(name, tensor).ndim != ndim:
        raise ValueError(
            f"{name} must be {'[t]' if ndim == 1 else '[t, h, d]'}, but has shape {list(tensor.shape)}"
        )
    return tensor.unsqueeze(1)


def _into_new(
    x: Tensor,
    y: Tensor,
    tables: tuple[Tensor, Tensor],
    positions: Tensor,
    offsets: Tensor | None,
    flags: _Flags,
    rounding: str,
) -> tuple[Tensor, Tensor]:
    x, y, positions = (
        _batch_of_one("x", x, 3),
        _batch_of_one("y", y, 3),
        _batch_of_one("positions", positions, 1),
    )
    offsets = None if offsets is None else _batch_of_one("offsets", offsets, 1)
    x, y = rope_2c(
        x, y, tables[0], tables[1], positions, offsets, *flags, False, False, rounding_index(rounding)
    )
    return x.squeeze(1), y.squeeze(1)


def rope_cached_thd_positions_2c_fwd(
    x: Tensor,
    y: Tensor,
    cos: Tensor,
    sin: Tensor,
    positions: Tensor,
    rotate_style: int,
    reuse_freqs_front_part: bool,
    nope_first: bool,
    transpose_output: bool = False,
    *,
    rounding: str = "native",
) -> tuple[Tensor, Tensor]:
    """Rotates x and y into new tensors, by the rows at positions."""
    flags = rotate_style, reuse_freqs_front_part, nope_first
    return _into_new(x, y, _tables(x, cos, sin, flags, transpose_output), positions, None, flags, rounding)


def rope_cached_thd_positions_2c_fwd_inplace(
    x: Tensor,
    y: Tensor,
    cos: Tensor,
    sin: Tensor,
    positions: Tensor,
    rotate_style: int,
    reuse_freqs_front_part: bool,
    nope_first: bool,
    transpose_output: bool = False,
    *,
    rounding: str = "native",
) -> tuple[Tensor, Tensor]:
    """Rotates x and y in place, by the rows at positions."""
    flags = rotate_style, reuse_freqs_front_part, nope_first
    return _in_place(x, y, _tables(x, cos, sin, flags, transpose_output), positions, None, flags, rounding)


def rope_cached_thd_positions_offsets_2c_fwd(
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
    rounding: str = "native",
) -> tuple[Tensor, Tensor]:
    """Rotates x and y into new tensors, by the rows at positions + offsets."""
    flags = rotate_style, reuse_freqs_front_part, nope_first
    return _into_new(x, y, _tables(x, cos, sin, flags, transpose_output), positions, offsets, flags, rounding)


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
    rounding: str = "native",
) -> tuple[Tensor, Tensor]:
    """Rotates x and y in place, by the rows at positions + offsets."""
    flags = rotate_style, reuse_freqs_front_part, nope_first
    return _in_place(x, y, _tables(x, cos, sin, flags, transpose_output), positions, offsets, flags, rounding)
