"""activation(gate) * up, computed in fp32 and rounded once."""

from typing import Any

from torch import Tensor

from jitops.families.activation import reference
from jitops.families.activation.kinds import kind_of
from jitops.families.activation.modules import kernels
from jitops.families.arguments import width_of
from jitops.loader.table import Dtype, Table
from jitops.pytorch.op import op

__all__ = ["gated_activation", "gelu_and_mul", "gelu_tanh_and_mul", "silu_and_mul"]

_INTO_OUT = Table({"DTYPE": Dtype("input"), "RESULT": Dtype("out")}, [kernels])
_FUNCTIONAL = Table({"DTYPE": Dtype("gate"), "RESULT": Dtype("gate")}, [kernels])


@op(_INTO_OUT, mutates=["out"], fallback=reference.silu_and_mul)
def silu_and_mul(out: Tensor, input: Tensor, limit: float = 0.0) -> None:
    """Writes silu(input's first half) * its second half to out, which may be either half.

    A positive limit first caps the first half, and the second half's magnitude.
    """


@op(_INTO_OUT, mutates=["out"], fallback=reference.gelu_and_mul)
def gelu_and_mul(out: Tensor, input: Tensor) -> None:
    """As silu_and_mul, with the exact GELU."""


@op(_INTO_OUT, mutates=["out"], fallback=reference.gelu_tanh_and_mul)
def gelu_tanh_and_mul(out: Tensor, input: Tensor) -> None:
    """As silu_and_mul, with GELU's tanh approximation."""


@op(_FUNCTIONAL, fallback=lambda out, *arguments: out.copy_(reference.gated(*arguments)))
def gated(gate: Tensor, up: Tensor | None, activation: int, limit: float) -> Tensor:
    """The op behind gated_activation."""
    if up is None:
        return gate.new_empty((*gate.shape[:-1], width_of("gate", gate) // 2))
    return gate.new_empty(gate.shape)


def _backward_in_torch(grad_gate: Tensor, grad_up: Tensor, *arguments: Any) -> None:
    for tensor, values in zip((grad_gate, grad_up), reference.gated_backward(*arguments), strict=True):
        tensor.copy_(values)


@op(_FUNCTIONAL, fallback=_backward_in_torch)
def gated_backward(
    grad_out: Tensor, gate: Tensor, up: Tensor | None, activation: int, limit: float
) -> tuple[Tensor, Tensor]:
    """The gradients of gate and up. Without up, the second is empty."""
    return gate.new_empty(gate.shape), gate.new_empty((0,) if up is None else gate.shape)


def _save_for_backward(
    context: Any, inputs: tuple[Tensor, Tensor | None, int, float], output: Tensor
) -> None:
    context.save_for_backward(*inputs[:2])
    context.options = inputs[2:]


def _backward(context: Any, grad_out: Tensor) -> tuple[Tensor, Tensor | None, None, None]:
    gate, up = context.saved_tensors
    grad_gate, grad_up = gated_backward(grad_out, gate, up, *context.options)
    return grad_gate, None if up is None else grad_up, None, None


gated.register_autograd(_backward, setup_context=_save_for_backward)


def gated_activation(
    gate: Tensor, up: Tensor | None = None, activation: str = "silu", limit: float = 0.0
) -> Tensor:
    """activation(gate) * up as a new tensor, with a fused backward that saves only gate and up.

    Without up, gate's last dimension holds both, the gate first. activation is "silu", "gelu" or "gelu_tanh".
    A positive limit first caps the gate, and up's magnitude.
    """
    return gated(gate, up, kind_of(activation), limit)
