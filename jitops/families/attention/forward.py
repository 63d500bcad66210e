"""The torch ops of attention's forward, and their autograd."""

from typing import Any

import torch
from torch import Tensor

from jitops.base import torch_private
from jitops.families.attention.backward import gradients
from jitops.families.attention.call import BIAS, SINKS, SLOPES, from_ops, new_lse, new_rows
from jitops.families.attention.table import FORWARD
from jitops.pytorch.op import Op, op

_TENSOR_COUNT = SINKS + 1


def _reference(*arguments: Any) -> tuple[Tensor, Tensor]:
    from jitops.families.attention import reference  # not above, where it would slow every first call

    return reference.attention_forward(*from_ops(*arguments), sinks=arguments[SINKS])


def in_torch(out: Tensor, lse: Tensor, *arguments: Any) -> None:
    for tensor, values in zip((out, lse), _reference(*arguments), strict=True):
        tensor.copy_(values)


def _in_torch_without_lse(out: Tensor, *arguments: Any) -> None:
    out.copy_(_reference(*arguments)[0])


@op(FORWARD, export="forward_without_lse", fallback=_in_torch_without_lse)
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor | None,
    cu_seqlens_k: Tensor | None,
    cu_seqlens_kv: Tensor | None,
    cu_seqlens_q_padded: Tensor | None,
    cu_seqlens_k_padded: Tensor | None,
    bias: Tensor | None,
    alibi_slopes: Tensor | None,
    dropout_seed: Tensor | None,
    sink_ptr: Tensor | None,
    softmax_scale: float,
    window_size_left: int,
    window_size_right: int,
    top_left: bool,
    logits_soft_cap: float,
    dropout_p: float,
    deterministic: bool,
    num_splits: int,
) -> Tensor:
    """The output alone. Its backward must run the forward again, for the LSE."""
    return new_rows(q, v.shape[-1])


@op(FORWARD, export="forward", fallback=in_torch)
def attention_with_lse(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor | None,
    cu_seqlens_k: Tensor | None,
    cu_seqlens_kv: Tensor | None,
    cu_seqlens_q_padded: Tensor | None,
    cu_seqlens_k_padded: Tensor | None,
    bias: Tensor | None,
    alibi_slopes: Tensor | None,
    dropout_seed: Tensor | None,
    sink_ptr: Tensor | None,
    softmax_scale: float,
    window_size_left: int,
    window_size_right: int,
    top_left: bool,
    logits_soft_cap: float,
    dropout_p: float,
    deterministic: bool,
    num_splits: int,
) -> tuple[Tensor, Tensor]:
    return new_rows(q, v.shape[-1]), new_lse(q)


@op(FORWARD, export="forward", mutates=("out", "softmax_lse"), fallback=in_torch)
def attention_into(
    out: Tensor,
    softmax_lse: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor | None,
    cu_seqlens_k: Tensor | None,
    cu_seqlens_kv: Tensor | None,
    cu_seqlens_q_padded: Tensor | None,
    cu_seqlens_k_padded: Tensor | None,
    bias: Tensor | None,
    alibi_slopes: Tensor | None,
    dropout_seed: Tensor | None,
    sink_ptr: Tensor | None,
    softmax_scale: float,
    window_size_left: int,
    window_size_right: int,
    top_left: bool,
    logits_soft_cap: float,
    dropout_p: float,
    deterministic: bool,
    num_splits: int,
) -> None:
    """The same into given tensors, which autograd cannot follow."""


def _save_for_backward(context: Any, inputs: tuple[Any, ...], output: Tensor | tuple[Tensor, Tensor]) -> None:
    context.save_for_backward(
        *(output if isinstance(output, tuple) else (None, None)), *inputs[:_TENSOR_COUNT]
    )
    context.options = inputs[_TENSOR_COUNT:]
    context.set_materialize_grads(False)


def _backward(
    context: Any, grad_out: Tensor | None, grad_lse: Tensor | None = None
) -> tuple[Tensor | None, ...]:
    needs_grad = context.needs_input_grad
    if needs_grad[SLOPES]:
        raise NotImplementedError("attention has no gradient for alibi_slopes: detach them")
    if torch.is_grad_enabled():
        raise NotImplementedError("attention has no second derivative: create_graph must be False")
    out, lse, *tensors = context.saved_tensors
    arguments = (*tensors, *context.options)
    if lse is None:
        out, lse = attention_with_lse(*arguments)
    # The dispatcher would turn the latter, which sgn's backward gives, into zeros with a last stride of 0.
    if grad_out is None or (not torch.compiler.is_compiling() and torch_private.is_zero_tensor(grad_out)):
        grad_out = torch.zeros_like(out)
    found: list[Tensor | None] = [None] * len(needs_grad)
    found[0], found[1], found[2], found[BIAS], found[SINKS] = gradients(
        arguments, out, lse, grad_out, grad_lse, needs_grad[BIAS], needs_grad[SINKS]
    )
    return tuple(found)


def make_differentiable(forward: Op[..., Any]) -> None:
    forward.register_autograd(_backward, setup_context=_save_for_backward)


make_differentiable(attention)
make_differentiable(attention_with_lse)
