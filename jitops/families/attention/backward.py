"""The torch op of attention's backward, and the tensors that it writes."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, are_deterministic_algorithms_enabled

from jitops.families.attention import reference_backward as reference
from jitops.families.attention.call import Call, batch_of, shortened_offset_words, with_adjacent_features
from jitops.families.attention.modules import portable_backward
from jitops.families.attention.table import choose, padded_sizes
from jitops.pytorch.op import op

_TILE_ROWS = 128
_BLOCKS_TO_FILL_A_GPU = 256

_forwards_in_torch: set[tuple[Any, ...]] = set()


def _variant_on_device(call: Call) -> tuple[Any, ...]:
    return call.q.device, call.q.dtype, padded_sizes(call.q.shape[-1], call.v.shape[-1])


def follow_into_torch(call: Call) -> None:
    """Notes that JITOPS_FALLBACK took this forward, so that its backward takes the same path."""
    _forwards_in_torch.add(_variant_on_device(call))


def _in_torch(scratch: Tensor, *arguments: Any) -> None:
    reference.attention_backward(*arguments)


def _library(*arguments: Any) -> Any:
    grad_q, grad_k, grad_v, _, grad_out, _, out, _ = arguments[:8]
    call = Call(*arguments[8:])
    if _forwards_in_torch and _variant_on_device(call) in _forwards_in_torch:
        return _in_torch
    return choose("backward", call, (grad_q, grad_k, grad_v, grad_out, out))


@op(
    portable_backward,
    export="backward",
    mutates=("grad_q", "grad_k", "grad_v", "grad_bias"),
    variant=_library,
    fallback=_in_torch,
)
def attention_backward(
    grad_q: Tensor,
    grad_k: Tensor,
    grad_v: Tensor,
    grad_bias: Tensor | None,
    grad_out: Tensor,
    grad_lse: Tensor | None,
    out: Tensor,
    lse: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    query_offsets: Tensor | None,
    key_offsets: Tensor | None,
    query_starts: Tensor | None,
    key_starts: Tensor | None,
    bias: Tensor | None,
    slopes: Tensor | None,
    seed: Tensor | None,
    scale: float,
    left: int,
    right: int,
    top_left: bool,
    soft_cap: float,
    dropout: float,
    deterministic: bool,
) -> Tensor:
    """Writes the gradients, as BackwardParams describes them. Returns scratch memory."""
    batch, rows = batch_of(q, query_offsets), q.shape[-3]
    tiles = rows // _TILE_ROWS + batch if q.ndim == 3 else (rows + _TILE_ROWS - 1) // _TILE_ROWS * batch
    floats = (padded_sizes(q.shape[-1], v.shape[-1])[0] + 3) * _TILE_ROWS * tiles * q.shape[-2]
    return q.new_empty(4 + floats + shortened_offset_words(q, query_offsets, bias), dtype=torch.float32)


def _parts_per_key_head(q: Tensor, k: Tensor) -> int:
    """How many blocks share the query heads of one key head."""
    key_heads = k.shape[-2]
    blocks = (k.shape[0] if k.ndim == 4 else 1) * key_heads * ((k.shape[-3] + _TILE_ROWS - 1) // _TILE_ROWS)
    if q.shape[-2] <= key_heads or blocks == 0:
        return 1
    group = q.shape[-2] // key_heads
    for parts in range(1, group):
        if group % parts == 0 and blocks * parts >= _BLOCKS_TO_FILL_A_GPU:
            return parts
    return group


def _destination(like: Tensor, parts: int, into: Tensor | None) -> Tensor:
    """What the kernels write: the caller's own tensor if they can."""
    if into is not None and parts == 1 and into.stride(-1) == 1:
        return into
    return like.new_empty((*like.shape[:-2], like.shape[-2] * parts, like.shape[-1]))


def _result(written: Tensor, parts: int, into: Tensor | None) -> Tensor:
    if parts > 1:
        terms = written.unflatten(-2, (written.shape[-2] // parts, parts))
        if into is not None and into.is_contiguous():
            return torch.sum(terms, -2, out=into)
        # Unless it is told the dtype, a GPU's autocast makes a sum float32.
        written = terms.sum(-2, dtype=written.dtype)
    return written if into is None or into is written else into.copy_(written)


def _write(into: Sequence[Tensor | None], split: bool, arguments: Sequence[Any]) -> list[Tensor]:
    """The gradients of q, k and v. `arguments` are attention_backward's, from grad_bias on."""
    q, k, v = arguments[5:8]
    parts = (1, *[_parts_per_key_head(q, k) if split else 1] * 2)
    written = [_destination(*each) for each in zip((q, k, v), parts, into, strict=True)]
    grad_q, grad_k, grad_v = written
    (attention_backward if split else attention_backward_in_parts)(grad_q, grad_k, grad_v, *arguments)
    return [_result(*each) for each in zip(written, parts, into, strict=True)]


def _write_in_parts(*arguments: Any) -> None:
    with torch.no_grad():
        _write(arguments[:3], True, arguments[3:])


@op(
    portable_backward, mutates=("grad_q", "grad_k", "grad_v", "grad_bias"), variant=lambda *_: _write_in_parts
)
def attention_backward_in_parts(
    grad_q: Tensor,
    grad_k: Tensor,
    grad_v: Tensor,
    grad_bias: Tensor | None,
    grad_out: Tensor,
    grad_lse: Tensor | None,
    out: Tensor,
    lse: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    query_offsets: Tensor | None,
    key_offsets: Tensor | None,
    query_starts: Tensor | None,
    key_starts: Tensor | None,
    bias: Tensor | None,
    slopes: Tensor | None,
    seed: Tensor | None,
    scale: float,
    left: int,
    right: int,
    top_left: bool,
    soft_cap: float,
    dropout: float,
    deterministic: bool,
) -> None:
    """For graphs of any length: chooses the parts when it runs, and sums them into grad_k and grad_v."""


def _is_too_soon_to_split(q: Tensor, k: Tensor) -> bool:
    """Whether choosing the parts now could tie a graph to its lengths. Dynamo passes symbols off as ints."""
    is_traced = torch.compiler.is_dynamo_compiling() or isinstance(k.numel(), torch.SymInt)
    return is_traced and q.shape[-2] > k.shape[-2]


def gradients(
    call: Call,
    out: Tensor,
    lse: Tensor,
    grad_out: Tensor,
    grad_lse: Tensor | None,
    *,
    with_bias: bool,
    into: Sequence[Tensor | None] = (None, None, None),
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    """The gradients of q, k, v and, in float32, of the bias."""
    q, k, bias = call.q, call.k, call.bias
    grad_bias = None
    if with_bias and bias is not None:
        extent = bias.shape[-2:] if q.ndim == 3 else (q.shape[1], k.shape[1])
        grad_bias = q.new_zeros((batch_of(q, call.query_offsets), q.shape[-2], *extent), dtype=torch.float32)
    # The torch.compile of torch 2.6 can neither slice a NamedTuple nor call its _replace.
    *others, deterministic = call
    deterministic = deterministic or are_deterministic_algorithms_enabled()
    arguments = (grad_bias, with_adjacent_features(grad_out), grad_lse, out, lse, *others, deterministic)
    grad_q, grad_k, grad_v = _write(into, not _is_too_soon_to_split(q, k), arguments)
    if grad_bias is not None and bias is not None:
        grad_bias = grad_bias.sum_to_size(bias.shape)
    return grad_q, grad_k, grad_v, grad_bias
