"""The torch ops of attention's forward, and their autograd."""

from typing import Any

import torch
from torch import Tensor

from jitops.base import torch_private
from jitops.families.attention import backward as attention_bwd
from jitops.families.attention import reference
from jitops.families.attention.call import Call, shortened_offset_words
from jitops.families.attention.modules import portable_forward
from jitops.families.attention.table import choose
from jitops.pytorch.op import op

_TENSOR_COUNT = Call._fields.index("scale")
_BIAS, _SLOPES = Call._fields.index("bias"), Call._fields.index("slopes")


def _in_torch(out: Tensor, lse: Tensor, scratch: Tensor, *call: Any) -> None:
    attention_bwd.follow_into_torch(Call(*call))
    for tensor, values in zip((out, lse), reference.attention_forward(*call), strict=True):
        tensor.copy_(values)


def new_lse_and_scratch(
    q: Tensor, query_offsets: Tensor | None, bias: Tensor | None
) -> tuple[Tensor, Tensor]:
    *batch, rows, heads, _ = q.shape
    return (
        q.new_empty((*batch, heads, rows), dtype=torch.float32),
        q.new_empty(1 + shortened_offset_words(q, query_offsets, bias), dtype=torch.int32),
    )


@op(
    portable_forward,
    export="forward",
    variant=lambda *call: choose("forward", Call(*call)),
    fallback=_in_torch,
)
def attention_forward(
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
) -> tuple[Tensor, Tensor, Tensor]:
    """The output, its LSE, and scratch memory whose contents mean nothing."""
    return q.new_empty((*q.shape[:-1], v.shape[-1])), *new_lse_and_scratch(q, query_offsets, bias)


def _library_for_out(out: Tensor, lse: Tensor, scratch: Tensor, *call: Any) -> Any:
    return choose("forward", Call(*call), (out,))


@op(
    portable_forward,
    export="forward",
    mutates=("out", "lse", "scratch"),
    variant=_library_for_out,
    fallback=_in_torch,
)
def attention_forward_out(
    out: Tensor,
    lse: Tensor,
    scratch: Tensor,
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
    """The same into given tensors, which autograd cannot follow."""


def _save_for_backward(context: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    context.save_for_backward(*output[:2], *inputs[:_TENSOR_COUNT])
    context.options = inputs[_TENSOR_COUNT:]
    context.set_materialize_grads(False)


def _backward(
    context: Any, grad_out: Tensor | None, grad_lse: Tensor | None, _: None
) -> tuple[Tensor | None, ...]:
    if context.needs_input_grad[_SLOPES]:
        raise NotImplementedError("attention has no gradient for alibi_slopes: detach them")
    if torch.is_grad_enabled():
        raise NotImplementedError("attention has no second derivative: create_graph must be False")
    out, lse, *tensors = context.saved_tensors
    # The dispatcher would turn the latter, which sgn's backward gives, into zeros with a last stride of 0.
    if grad_out is None or (not torch.compiler.is_compiling() and torch_private.is_zero_tensor(grad_out)):
        grad_out = torch.zeros_like(out)
    *grad_qkv, grad_bias = attention_bwd.gradients(
        Call(*tensors, *context.options),
        out,
        lse,
        grad_out,
        grad_lse,
        with_bias=context.needs_input_grad[_BIAS],
    )
    return *grad_qkv, *(grad_bias if i == _BIAS else None for i in range(3, len(context.needs_input_grad)))


attention_forward.register_autograd(_backward, setup_context=_save_for_backward)
