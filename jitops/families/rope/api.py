"""Rotary position embeddings, under AITER's and TransformerEngine's names.

rotate_style: 0 pairs feature i with i + r/2, 1 pairs 2i with 2i + 1, and 2 reads as 1 but writes as 0.
reuse_freqs_front_part: a table column serves a pair, not a feature, so r is twice the table's width.
nope_first: the r rotated features are a head's last, not its first.
transpose_output: the result is stored batch-major.
rounding: "fp32" computes in fp32, "native" as eager PyTorch in the data's dtype, and "fma" as Megatron.
"""

from collections.abc import Sequence
from importlib import import_module
from typing import Any

from torch import Tensor

from jitops.families.arguments import given, integer, respelled
from jitops.families.rope import PUBLIC
from jitops.families.rope.reference import FORMATS
from jitops.families.rope.rotations import SBHD, THD, rope_1c, rope_2c, rotate_in_place, rounding_index

__all__ = [
    "apply_fused_qkv_rotary_pos_emb",
    "apply_rotary_pos_emb",
    "rope_2c_bwd",
    "rope_2c_fwd",
    "rope_2c_fwd_inplace",
    "rope_bwd",
    "rope_cached_2c_bwd",
    "rope_cached_2c_fwd",
    "rope_cached_2c_fwd_inplace",
    "rope_cached_bwd",
    "rope_cached_fwd",
    "rope_cached_fwd_inplace",
    "rope_cached_positions_2c_fwd",
    "rope_cached_positions_2c_fwd_inplace",
    "rope_cached_positions_fwd",
    "rope_cached_positions_fwd_inplace",
    "rope_cached_positions_offsets_2c_fwd",
    "rope_cached_positions_offsets_2c_fwd_inplace",
    "rope_cached_positions_offsets_fwd",
    "rope_cached_positions_offsets_fwd_inplace",
    "rope_fwd",
    "rope_fwd_inplace",
    "rope_thd_bwd",
    "rope_thd_fwd",
    "rope_thd_fwd_inplace",
]

_Flags = tuple[int, bool, bool]


def _one(
    input: Tensor,
    flags: _Flags,
    transpose_output: bool,
    rounding: str,
    table: Tensor,
    sin: Tensor | None = None,
    positions: Tensor | None = None,
    offsets: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    backward: bool = False,
) -> Tensor:
    lookup = table, sin, positions, offsets, cu_seqlens, None, SBHD if cu_seqlens is None else THD, 1, 0
    return rope_1c(input, *lookup, *flags, backward, transpose_output, rounding_index(rounding))


def _two(
    x: Tensor,
    y: Tensor,
    flags: _Flags,
    transpose_output: bool,
    rounding: str,
    table: Tensor,
    sin: Tensor | None = None,
    positions: Tensor | None = None,
    offsets: Tensor | None = None,
    backward: bool = False,
) -> tuple[Tensor, Tensor]:
    lookup = table, sin, positions, offsets
    return rope_2c(x, y, *lookup, *flags, backward, transpose_output, rounding_index(rounding))


def _in_place(
    x: Tensor,
    y: Tensor | None,
    flags: _Flags,
    rounding: str,
    table: Tensor,
    sin: Tensor | None = None,
    positions: Tensor | None = None,
    offsets: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
) -> None:
    lookup = table, sin, positions, offsets, cu_seqlens, SBHD if cu_seqlens is None else THD
    rotate_in_place(x, y, *lookup, *flags, rounding_index(rounding))


def apply_rotary_pos_emb(
    t: Tensor,
    freqs: Tensor,
    tensor_format: str = "sbhd",
    start_positions: Tensor | None = None,
    interleaved: bool = False,
    fused: bool = False,
    cu_seqlens: Tensor | None = None,
    cp_size: int = 1,
    cp_rank: int = 0,
    *,
    rounding: str = "fp32",
) -> Tensor:
    """TransformerEngine's RoPE: rotates each head's first features by the angles in freqs.

    start_positions shifts each sequence. With context parallelism, t holds rank cp_rank's two chunks of each
    sequence, and cu_seqlens counts whole sequences. The kernel runs whatever `fused` says.
    """
    if tensor_format not in FORMATS:
        raise ValueError(f"tensor_format must be 'sbhd', 'bshd' or 'thd', not {tensor_format!r}")
    if (tensor_format == "thd") != (cu_seqlens is not None):
        raise ValueError("tensor_format 'thd' needs cu_seqlens, and no other format takes it")
    lookup = freqs, None, None, None, cu_seqlens, start_positions, FORMATS.index(tensor_format)
    flags = 1 if interleaved else 0, False, False
    return rope_1c(t, *lookup, cp_size, cp_rank, *flags, False, False, rounding_index(rounding))


def apply_fused_qkv_rotary_pos_emb(
    qkv: Tensor,
    q_freqs: Tensor,
    k_freqs: Tensor,
    qkv_split_arg_list: Sequence[int],
    tensor_format: str = "sbhd",
    start_positions: Tensor | None = None,
    interleaved: bool = False,
    cu_seqlens: Tensor | None = None,
    cp_size: int = 1,
    cp_rank: int = 0,
    *,
    rounding: str = "fp32",
) -> tuple[Tensor, Tensor, Tensor]:
    """TransformerEngine's: returns the rotated q and k, and v, each contiguous.

    qkv has a group for each key head, with its queries, key and value in the widths of qkv_split_arg_list.
    """
    if tensor_format not in ("sbhd", "bshd") or cu_seqlens is not None:
        raise ValueError(
            f"tensor_format must be 'sbhd' or 'bshd', with no cu_seqlens, and is {tensor_format!r}"
        )
    widths = [integer("qkv_split_arg_list's items", width) for width in qkv_split_arg_list]
    if len(widths) != 3 or min(widths) <= 0 or widths[0] % widths[1]:
        raise ValueError(
            f"qkv_split_arg_list must be the widths of whole query heads, a key and a value, not {widths}"
        )
    if given("qkv", qkv).ndim != 4 or qkv.shape[3] != sum(widths):
        raise ValueError(
            f"qkv must have four dimensions, the last of {sum(widths)}, but has shape {list(qkv.shape)}"
        )

    def rotated(t: Tensor, name: str, freqs: Tensor) -> Tensor:
        try:
            return apply_rotary_pos_emb(
                t,
                freqs,
                tensor_format,
                start_positions,
                interleaved,
                True,
                None,
                cp_size,
                cp_rank,
                rounding=rounding,
            )
        except (TypeError, ValueError) as error:
            raise respelled(error, input="qkv", freqs=name, table=name) from None

    q, k, v = qkv.split(widths, 3)
    q = q.unflatten(3, (-1, widths[1]))
    if tensor_format == "sbhd" and start_positions is None:
        # With the groups as more of the batch, the queries need no copy to be evenly spaced.
        q = rotated(q.flatten(1, 2), "q_freqs", q_freqs).view(q.shape).flatten(2, 3)
    else:
        q = rotated(q.flatten(2, 3), "q_freqs", q_freqs)
    return q, rotated(k, "k_freqs", k_freqs), v.contiguous()


def rope_fwd(
    input: Tensor,
    freqs: Tensor,
    rotate_style: int,
    reuse_freqs_front_part: bool,
    nope_first: bool,
    transpose_output: bool = False,
    *,
    rounding: str = "fp32",
) -> Tensor:
    """Rotates step i of [s, b, h, d] by the angles in row i of freqs."""
    flags = rotate_style, reuse_freqs_front_part, nope_first
    return _one(input, flags, transpose_output, rounding, freqs)


def rope_bwd(
    output_grads: Tensor,
    freqs: Tensor,
    rotate_style: int,
    reuse_freqs_front_part: bool,
    nope_first: bool,
    transpose_output: bool = False,
    *,
    rounding: str = "fp32",
) -> Tensor:
    """The gradient of rope_fwd's input."""
    flags = rotate_style, reuse_freqs_front_part, nope_first
    return _one(output_grads, flags, transpose_output, rounding, freqs, backward=True)


def rope_fwd_inplace(
    input: Tensor,
    freqs: Tensor,
    rotate_style: int,
    reuse_freqs_front_part: bool,
    nope_first: bool,
    *,
    rounding: str = "fp32",
) -> None:
    """rope_fwd, written over its input."""
    flags = rotate_style, reuse_freqs_front_part, nope_first
    _in_place(input, None, flags, rounding, freqs)


def rope_2c_fwd(
    input_x: Tensor,
    input_y: Tensor,
    freqs: Tensor,
    rotate_style: int,
    reuse_freqs_front_part: bool,
    nope_first: bool,
    transpose_output: bool = False,
    *,
    rounding: str = "fp32",
) -> tuple[Tensor, Tensor]:
    """rope_fwd of two tensors, whose head counts may differ."""
    flags = rotate_style, reuse_freqs_front_part, nope_first
    return _two(input_x, input_y, flags, transpose_output, rounding, freqs)


def rope_2c_bwd(
    output_grads_x: Tensor,
    output_grads_y: Tensor,
    freqs: Tensor,
    rotate_style: int,
    reuse_freqs_front_part: bool,
    nope_first: bool,
    transpose_output: bool = False,
    *,
    rounding: str = "fp32",
) -> tuple[Tensor, Tensor]:
    """The gradient of rope_2c_fwd's inputs."""
    flags = rotate_style, reuse_freqs_front_part, nope_first
    return _two(output_grads_x, output_grads_y, flags, transpose_output, rounding, freqs, backward=True)


def rope_2c_fwd_inplace(
    input_x: Tensor,
    input_y: Tensor,
    freqs: Tensor,
    rotate_style: int,
    reuse_freqs_front_part: bool,
    nope_first: bool,
    *,
    rounding: str = "fp32",
) -> None:
    """rope_2c_fwd, written over its inputs."""
    flags = rotate_style, reuse_freqs_front_part, nope_first
    _in_place(input_x, given("input_y", input_y), flags, rounding, freqs)


def rope_cached_fwd(
    input: Tensor,
    cos: Tensor,
    sin: Tensor,
    rotate_style: int,
    reuse_freqs_front_part: bool,
    nope_first: bool,
    transpose_output: bool = False,
    *,
    rounding: str = "fp32",
) -> Tensor:
    """Rotates step i of [s, b, h, d] by row i of cos and sin."""
    flags = rotate_style, reuse_freqs_front_part, nope_first
    return _one(input, flags, transpose_output, rounding, cos, given("sin", sin))


def rope_cached_bwd(
    output_grads: Tensor,
    cos: Tensor,
    sin: Tensor,
    rotate_style: int,
    reuse_freqs_front_part: bool,
    nope_first: bool,
    transpose_output: bool = False,
    *,
    rounding: str = "fp32",
) -> Tensor:
    """The gradient of rope_cached_fwd's input."""
    flags = rotate_style, reuse_freqs_front_part, nope_first
    return _one(output_grads, flags, transpose_output, rounding, cos, given("sin", sin), backward=True)


def rope_cached_fwd_inplace(
    input: Tensor,
    cos: Tensor,
    sin: Tensor,
    rotate_style: int,
    reuse_freqs_front_part: bool,
    nope_first: bool,
    *,
    rounding: str = "fp32",
) -> None:
    """rope_cached_fwd, written over its input."""
    flags = rotate_style, reuse_freqs_front_part, nope_first
    _in_place(input, None, flags, rounding, cos, given("sin", sin))


def rope_cached_2c_fwd(
    input_x: Tensor,
    input_y: Tensor,
    cos: Tensor,
    sin: Tensor,
    rotate_style: int,
    reuse_freqs_front_part: bool,
    nope_first: bool,
    transpose_output: bool = False,
    *,
    rounding: str = "fp32",
) -> tuple[Tensor, Tensor]:
    """rope_cached_fwd of two tensors, whose head counts may differ."""
    flags = rotate_style, reuse_freqs_front_part, nope_first
    return _two(input_x, input_y, flags, transpose_output, rounding, cos, given("sin", sin))


def rope_cached_2c_bwd(
    output_grads_x: Tensor,
    output_grads_y: Tensor,
    cos: Tensor,
    sin: Tensor,
    rotate_style: int,
    reuse_freqs_front_part: bool,
    nope_first: bool,
    transpose_output: bool = False,
    *,
    rounding: str = "fp32",
) -> tuple[Tensor, Tensor]:
    """The gradient of rope_cached_2c_fwd's inputs."""
    flags = rotate_style, reuse_freqs_front_part, nope_first
    return _two(
        output_grads_x,
        output_grads_y,
        flags,
        transpose_output,
        rounding,
        cos,
        given("sin", sin),
        backward=True,
    )


def rope_cached_2c_fwd_inplace(
    input_x: Tensor,
    input_y: Tensor,
    cos: Tensor,
    sin: Tensor,
    rotate_style: int,
    reuse_freqs_front_part: bool,
    nope_first: bool,
    *,
    rounding: str = "fp32",
) -> None:
    """rope_cached_2c_fwd, written over its inputs."""
    flags = rotate_style, reuse_freqs_front_part, nope_first
    _in_place(input_x, given("input_y", input_y), flags, rounding, cos, given("sin", sin))


def rope_cached_positions_fwd(
    input: Tensor,
    cos: Tensor,
    sin: Tensor,
    positions: Tensor,
    rotate_style: int,
    reuse_freqs_front_part: bool,
    nope_first: bool,
    transpose_output: bool = False,
    *,
    rounding: str = "fp32",
) -> Tensor:
    """Rotates each token by the row that positions, [s, b], names. One that is out of range is copied."""
    flags = rotate_style, reuse_freqs_front_part, nope_first
    return _one(
        input, flags, transpose_output, rounding, cos, given("sin", sin), given("positions", positions)
    )


def rope_cached_positions_fwd_inplace(
    input: Tensor,
    cos: Tensor,
    sin: Tensor,
    positions: Tensor,
    rotate_style: int,
    reuse_freqs_front_part: bool,
    nope_first: bool,
    *,
    rounding: str = "fp32",
) -> None:
    """rope_cached_positions_fwd, written over its input."""
    flags = rotate_style, reuse_freqs_front_part, nope_first
    _in_place(input, None, flags, rounding, cos, given("sin", sin), given("positions", positions))


def rope_cached_positions_2c_fwd(
    input_x: Tensor,
    input_y: Tensor,
    cos: Tensor,
    sin: Tensor,
    positions: Tensor,
    rotate_style: int,
    reuse_freqs_front_part: bool,
    nope_first: bool,
    transpose_output: bool = False,
    *,
    rounding: str = "fp32",
) -> tuple[Tensor, Tensor]:
    """rope_cached_positions_fwd of two tensors, whose head counts may differ."""
    flags = rotate_style, reuse_freqs_front_part, nope_first
    return _two(
        input_x,
        input_y,
        flags,
        transpose_output,
        rounding,
        cos,
        given("sin", sin),
        given("positions", positions),
    )


def rope_cached_positions_2c_fwd_inplace(
    input_x: Tensor,
    input_y: Tensor,
    cos: Tensor,
    sin: Tensor,
    positions: Tensor,
    rotate_style: int,
    reuse_freqs_front_part: bool,
    nope_first: bool,
    *,
    rounding: str = "fp32",
) -> None:
    """rope_cached_positions_2c_fwd, written over its inputs."""
    flags = rotate_style, reuse_freqs_front_part, nope_first
    _in_place(
        input_x,
        given("input_y", input_y),
        flags,
        rounding,
        cos,
        given("sin", sin),
        given("positions", positions),
    )


def rope_cached_positions_offsets_fwd(
    input: Tensor,
    cos: Tensor,
    sin: Tensor,
    positions: Tensor,
    offsets: Tensor,
    rotate_style: int,
    reuse_freqs_front_part: bool,
    nope_first: bool,
    transpose_output: bool = False,
    *,
    rounding: str = "fp32",
) -> Tensor:
    """rope_cached_positions_fwd at positions + offsets."""
    flags = rotate_style, reuse_freqs_front_part, nope_first
    return _one(
        input,
        flags,
        transpose_output,
        rounding,
        cos,
        given("sin", sin),
        given("positions", positions),
        given("offsets", offsets),
    )


def rope_cached_positions_offsets_fwd_inplace(
    input: Tensor,
    cos: Tensor,
    sin: Tensor,
    positions: Tensor,
    offsets: Tensor,
    rotate_style: int,
    reuse_freqs_front_part: bool,
    nope_first: bool,
    *,
    rounding: str = "fp32",
) -> None:
    """rope_cached_positions_offsets_fwd, written over its input."""
    flags = rotate_style, reuse_freqs_front_part, nope_first
    _in_place(
        input,
        None,
        flags,
        rounding,
        cos,
        given("sin", sin),
        given("positions", positions),
        given("offsets", offsets),
    )


def rope_cached_positions_offsets_2c_fwd(
    input_x: Tensor,
    input_y: Tensor,
    cos: Tensor,
    sin: Tensor,
    positions: Tensor,
    offsets: Tensor,
    rotate_style: int,
    reuse_freqs_front_part: bool,
    nope_first: bool,
    transpose_output: bool = False,
    *,
    rounding: str = "fp32",
) -> tuple[Tensor, Tensor]:
    """rope_cached_positions_2c_fwd at positions + offsets."""
    flags = rotate_style, reuse_freqs_front_part, nope_first
    return _two(
        input_x,
        input_y,
        flags,
        transpose_output,
        rounding,
        cos,
        given("sin", sin),
        given("positions", positions),
        given("offsets", offsets),
    )


def rope_cached_positions_offsets_2c_fwd_inplace(
    input_x: Tensor,
    input_y: Tensor,
    cos: Tensor,
    sin: Tensor,
    positions: Tensor,
    offsets: Tensor,
    rotate_style: int,
    reuse_freqs_front_part: bool,
    nope_first: bool,
    *,
    rounding: str = "fp32",
) -> None:
    """rope_cached_positions_offsets_2c_fwd, written over its inputs."""
    flags = rotate_style, reuse_freqs_front_part, nope_first
    _in_place(
        input_x,
        given("input_y", input_y),
        flags,
        rounding,
        cos,
        given("sin", sin),
        given("positions", positions),
        given("offsets", offsets),
    )


def rope_thd_fwd(
    input: Tensor,
    cu_seqlens: Tensor,
    freqs: Tensor,
    rotate_style: int,
    reuse_freqs_front_part: bool,
    nope_first: bool,
    *,
    rounding: str = "fp32",
) -> Tensor:
    """Rotates packed sequences, [t, h, d], each from row 0 of freqs."""
    flags = rotate_style, reuse_freqs_front_part, nope_first
    return _one(input, flags, False, rounding, freqs, cu_seqlens=given("cu_seqlens", cu_seqlens))


def rope_thd_bwd(
    output_grads: Tensor,
    cu_seqlens: Tensor,
    freqs: Tensor,
    rotate_style: int,
    reuse_freqs_front_part: bool,
    nope_first: bool,
    *,
    rounding: str = "fp32",
) -> Tensor:
    """The gradient of rope_thd_fwd's input."""
    flags = rotate_style, reuse_freqs_front_part, nope_first
    return _one(
        output_grads, flags, False, rounding, freqs, cu_seqlens=given("cu_seqlens", cu_seqlens), backward=True
    )


def rope_thd_fwd_inplace(
    input: Tensor,
    cu_seqlens: Tensor,
    freqs: Tensor,
    rotate_style: int,
    reuse_freqs_front_part: bool,
    nope_first: bool,
    *,
    rounding: str = "fp32",
) -> None:
    """rope_thd_fwd, written over its input."""
    flags = rotate_style, reuse_freqs_front_part, nope_first
    _in_place(input, None, flags, rounding, freqs, cu_seqlens=given("cu_seqlens", cu_seqlens))


def __getattr__(name: str) -> Any:
    # AITER keeps these here too. They register another op, which a plain rotation need not wait for.
    if name in PUBLIC["images"]:
        return getattr(import_module("jitops.families.rope.images"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
