"""RMSNorm, alone or after a residual add."""

import math
from importlib import import_module
from typing import Any

import torch
from torch import Tensor, empty_like

from jitops.families.rmsnorm import PUBLIC
from jitops.families.rmsnorm.modules import backward_kernels, kernels, mixed_backward_kernels, mixed_kernels
from jitops.loader.table import Dtype, Row, Table
from jitops.pytorch.op import op

__all__ = ["rms_norm", "rmsnorm2d_fwd", "rmsnorm2d_fwd_with_add"]


TABLE = Table(
    {"DTYPE": Dtype("input"), "WEIGHT": Dtype("weight")},
    [Row(kernels, same=("DTYPE", "WEIGHT")), mixed_kernels],
)
_BACKWARD = Table(
    TABLE.facts, [Row(backward_kernels, same=("DTYPE", "WEIGHT")), mixed_backward_kernels], follows=TABLE
)


def _reference() -> Any:
    return import_module("jitops.families.rmsnorm.reference")  # not above, where it would slow a first call


def _rms_norm_in_torch(out: Tensor, input: Tensor, weight: Tensor, epsilon: float, sensitive: int) -> None:
    out.copy_(_reference().rms_norm(input, weight, epsilon, sensitive))


@op(TABLE, fallback=_rms_norm_in_torch)
def rms_norm(input: Tensor, weight: Tensor, epsilon: float, use_model_sensitive_rmsnorm: int = 0) -> Tensor:
    """input * rsqrt(mean(input², last dimension) + epsilon) * weight, computed in fp32 and rounded once.

    The result has input's dtype, and the weight may have another.
    With use_model_sensitive_rmsnorm=1 it also rounds before it multiplies by the weight, as eager models do.
    """
    # memory_format= would cost more than the test.
    return empty_like(input) if input.is_contiguous() else input.new_empty(input.shape)


def _backward_in_torch(grad_input: Tensor, grad_weight: Tensor, _: Tensor, *arguments: Any) -> None:
    for tensor, values in zip(
        (grad_input, grad_weight), _reference().rms_norm_backward(*arguments), strict=True
    ):
        tensor.copy_(values)


@op(_BACKWARD, fallback=_backward_in_torch)
def rms_norm_backward(
    grad_out: Tensor, input: Tensor, weight: Tensor, epsilon: float, use_model_sensitive_rmsnorm: int
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of a matrix and of its weight, and an empty tensor, which saved graphs expect."""
    return (
        input.new_empty(input.shape),
        weight.new_empty(weight.shape),
        input.new_empty(0, dtype=torch.float32),
    )


def _save_for_backward(context: Any, inputs: tuple[Tensor, Tensor, float, int], output: Tensor) -> None:
    input, weight, epsilon, sensitive = inputs
    context.save_for_backward(input, weight)
    context.options = epsilon, sensitive


def _backward(context: Any, grad_out: Tensor) -> tuple[Tensor, Tensor, None, None]:
    input, weight = context.saved_tensors
    matrix = (math.prod(input.shape[:-1]), input.shape[-1])
    grad_input, grad_weight, _ = rms_norm_backward(
        grad_out.reshape(matrix), input.reshape(matrix), weight, *context.options
    )
    return grad_input.view(input.shape), grad_weight, None, None


rms_norm.register_autograd(_backward, setup_context=_save_for_backward)
rmsnorm2d_fwd = rms_norm


@op(
    TABLE,
    mutates=("out", "residual_out"),
    fallback=lambda *arguments: _reference().rmsnorm2d_fwd_with_add(*arguments),
)
def rmsnorm2d_fwd_with_add(
    out: Tensor,
    input: Tensor,
    residual_in: Tensor,
    residual_out: Tensor,
    weight: Tensor,
    epsilon: float,
    gemma_norm: bool = False,
    use_model_sensitive_rmsnorm: int = 0,
) -> None:
    """Writes input + residual_in to residual_out, and the norm of the unrounded sum to out.

    Either output may be one of the inputs. gemma_norm multiplies by 1 + weight.
    use_model_sensitive_rmsnorm=1 rounds the sum first, and again before it multiplies by the weight.
    """


def __getattr__(name: str) -> Any:
    # AITER keeps its other norms here too. They register more ops, which a plain norm need not wait for.
    for file, names in PUBLIC.items():
        if name in names or (file, name) == ("quantised", "norm_quant"):
            return getattr(import_module(f"jitops.families.rmsnorm.{file}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
