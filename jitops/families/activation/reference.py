"""Gated activations in plain torch."""

import math

import torch
from torch import Tensor

from jitops.families.activation.kinds import ACTIVATIONS, FUNCTIONS


def _operands(gate: Tensor, up: Tensor | None) -> tuple[Tensor, Tensor]:
    if up is None:
        gate, up = gate.tensor_split(2, -1)
    return gate.float(), up.float()


def _limited(gate: Tensor, up: Tensor, limit: float) -> tuple[Tensor, Tensor]:
    return (gate.clamp(max=limit), up.clamp(-limit, limit)) if limit else (gate, up)


def _unrounded(gate: Tensor, up: Tensor | None, activation: int, limit: float) -> Tensor:
    gate, up = _limited(*_operands(gate, up), limit)
    return FUNCTIONS[activation](gate) * up


def gated(gate: Tensor, up: Tensor | None, activation: int, limit: float) -> Tensor:
    return _unrounded(gate, up, activation, limit).to(gate.dtype)


def gated_backward(
    grad_out: Tensor, gate: Tensor, up: Tensor | None, activation: int, limit: float
) -> tuple[Tensor, Tensor]:
    wide_gate, wide_up = _operands(gate, up)
    x, factor = _limited(wide_gate, wide_up, limit)
    if activation == ACTIVATIONS["silu"]:
        grad_gate = torch.ops.aten.silu_backward(grad_out * factor, x)
    else:
        approximate = "none" if activation == ACTIVATIONS["gelu"] else "tanh"
        grad_gate = torch.ops.aten.gelu_backward(grad_out * factor, x, approximate=approximate)
    grad_gate = grad_gate.masked_fill(wide_gate > (limit or math.inf), 0).to(gate.dtype)
    grad_up = (
        (grad_out * FUNCTIONS[activation](x))
        .masked_fill(wide_up.abs() > (limit or math.inf), 0)
        .to(gate.dtype)
    )
    return (torch.cat([grad_gate, grad_up], -1), gate.new_empty(0)) if up is None else (grad_gate, grad_up)


def silu_and_mul(out: Tensor, input: Tensor, limit: float = 0.0) -> None:
    out.copy_(_unrounded(input, None, ACTIVATIONS["silu"], limit))


def gelu_and_mul(out: Tensor, input: Tensor) -> None:
    out.copy_(_unrounded(input, None, ACTIVATIONS["gelu"], 0))


def gelu_tanh_and_mul(out: Tensor, input: Tensor) -> None:
    out.copy_(_unrounded(input, None, ACTIVATIONS["gelu_tanh"], 0))
