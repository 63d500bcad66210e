"""The three torch ops under RoPE's entry points: one tensor, two tensors, and in place.

Without `sin`, `table` holds angles; with it, cosines. `tensor_format` and `rounding` are indices into FORMATS
and ROUNDINGS, since an op takes no strings.
"""

from typing import Any

import torch
from torch import Tensor

from jitops.families.arguments import given
from jitops.families.rope import reference
from jitops.families.rope.modules import ROUNDINGS, kernels
from jitops.families.rope.reference import FORMATS
from jitops.loader.table import Dtype, Table, Value
from jitops.pytorch.op import Op, op

SBHD, BSHD, THD = range(len(FORMATS))
# rotate_style 2 moves features, so in place it needs each head in one block of the kernel.
_WIDEST_HEAD_IN_ONE_BLOCK = 512


def rounding_index(rounding: str) -> int:
    if rounding not in ROUNDINGS:
        raise ValueError(f"rounding must be 'fp32', 'native' or 'fma', not {rounding!r}")
    return ROUNDINGS.index(rounding)


def table_for(input: str) -> Table:
    return Table({"DTYPE": Dtype(input), "ROUNDING": Value("rounding", ROUNDINGS)}, [kernels])


def _output_for(input: Tensor, transpose_output: bool) -> Tensor:
    if transpose_output and input.ndim == 4:
        return torch.empty_permuted(input.shape, (1, 0, 2, 3), dtype=input.dtype, device=input.device)
    return torch.empty_like(input, memory_format=torch.contiguous_format)


def _1c_in_torch(out: Tensor, input: Tensor, table: Tensor, sin: Tensor | None, *arguments: Any) -> None:
    *indices, tensor_format, cp_size, cp_rank, style, reuse, nope_first, backward, _, rounding = arguments
    positions, offsets, cu_seqlens, start_positions = indices
    rows = reference.table_rows(
        input, FORMATS[tensor_format], positions, offsets, cu_seqlens, start_positions, cp_size, cp_rank
    )
    out.copy_(
        reference.rotate(input, table, sin, rows, style, reuse, nope_first, backward, ROUNDINGS[rounding])
    )


@op(table_for("input"), fallback=_1c_in_torch)
def rope_1c(
    input: Tensor,
    table: Tensor,
    sin: Tensor | None,
    positions: Tensor | None,
    offsets: Tensor | None,
    cu_seqlens: Tensor | None,
    start_positions: Tensor | None,
    tensor_format: int,
    cp_size: int,
    cp_rank: int,
    rotate_style: int,
    reuse_freqs_front_part: bool,
    nope_first: bool,
    backward: bool,
    transpose_output: bool,
    rounding: int,
) -> Tensor:
    return _output_for(input, transpose_output)


def _2c_in_torch(out_x: Tensor, out_y: Tensor, input_x: Tensor, input_y: Tensor, *arguments: Any) -> None:
    table, sin, positions, offsets, *flags = arguments
    for out, input in ((out_x, input_x), (out_y, input_y)):
        _1c_in_torch(out, input, table, sin, positions, offsets, None, None, SBHD, 1, 0, *flags)


@op(table_for("input_x"), fallback=_2c_in_torch)
def rope_2c(
    input_x: Tensor,
    input_y: Tensor,
    table: Tensor,
    sin: Tensor | None,
    positions: Tensor | None,
    offsets: Tensor | None,
    rotate_style: int,
    reuse_freqs_front_part: bool,
    nope_first: bool,
    backward: bool,
    transpose_output: bool,
    rounding: int,
) -> tuple[Tensor, Tensor]:
    return _output_for(input_x, transpose_output), _output_for(input_y, transpose_output)


def _as_1c_arguments(*arguments: Any) -> tuple[Any, ...]:
    """From those of rope_inplace that follow its inputs."""
    *lookup, tensor_format, style, reuse, nope_first, rounding = arguments
    return *lookup, None, tensor_format, 1, 0, style, reuse, nope_first, False, False, rounding


def _inplace_in_torch(input_x: Tensor, input_y: Tensor | None, *arguments: Any) -> None:
    for input in (input_x, input_y):
        if input is not None:
            _1c_in_torch(input, input, *_as_1c_arguments(*arguments))


@op(table_for("input_x"), mutates=("input_x", "input_y"), fallback=_inplace_in_torch)
def rope_inplace(
    input_x: Tensor,
    input_y: Tensor | None,
    table: Tensor,
    sin: Tensor | None,
    positions: Tensor | None,
    offsets: Tensor | None,
    cu_seqlens: Tensor | None,
    tensor_format: int,
    rotate_style: int,
    reuse_freqs_front_part: bool,
    nope_first: bool,
    rounding: int,
) -> None:
    pass


def rotate_in_place(input_x: Tensor, input_y: Tensor | None, *arguments: Any) -> None:
    """rope_inplace, for heads of any size."""
    rotate_style = arguments[-4]
    if rotate_style == 2 and given("input", input_x).ndim and input_x.shape[-1] > _WIDEST_HEAD_IN_ONE_BLOCK:
        inputs = [input_x] if input_y is None else [input_x, input_y]
        results = [rope_1c(input, *_as_1c_arguments(*arguments)) for input in inputs]
        for input, result in zip(inputs, results, strict=True):
            input.copy_(result)
    else:
        rope_inplace(input_x, input_y, *arguments)


def refuse_table_gradients(are_needed: tuple[bool, ...]) -> None:
    if any(are_needed):
        raise NotImplementedError("RoPE has no gradient for freqs, cos or sin: detach them")


def _register_transpose_as_backward(rotation: Op[..., Any], channels: int, lookup_tensors: int) -> None:
    """The op is linear in its first arguments, and its `backward` flag, third from the end, transposes it."""
    first_scalar = channels + lookup_tensors

    def save(context: Any, arguments: tuple[Any, ...], _: Any) -> None:
        context.save_for_backward(*arguments[channels:first_scalar])
        context.scalars = arguments[first_scalar:]

    def differentiate(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        refuse_table_gradients(context.needs_input_grad[channels:])
        *scalars, backward, _, rounding = context.scalars
        results = rotation(*gradients, *context.saved_tensors, *scalars, not backward, False, rounding)
        return *([results] if channels == 1 else results), *[None] * (lookup_tensors + len(context.scalars))

    rotation.register_autograd(differentiate, setup_context=save)


_register_transpose_as_backward(rope_1c, channels=1, lookup_tensors=6)
_register_transpose_as_backward(rope_2c, channels=2, lookup_tensors=4)
