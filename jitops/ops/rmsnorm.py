"""RMSNorm, alone or after a residual add."""

import torch
from torch import Tensor

from jitops.ops.declarations.rmsnorm import kernels
from jitops.reference import rmsnorm as reference
from jitops.torch_op import op

__all__ = ["rms_norm", "rmsnorm2d_fwd", "rmsnorm2d_fwd_with_add"]


def _rms_norm_in_torch(out: Tensor, input: Tensor, weight: Tensor, epsilon: float, sensitive: int) -> None:
    out.copy_(reference.rms_norm(input, weight, epsilon, sensitive))


@op(kernels, name="rms_norm", variant=lambda input, *_: input.dtype, fallback=_rms_norm_in_torch)
def rms_norm(input: Tensor, weight: Tensor, epsilon: float, use_model_sensitive_rmsnorm: int = 0) -> Tensor:
    """input * rsqrt(mean(input², last dimension) + epsilon) * weight, computed in fp32 and rounded once.

    With use_model_sensitive_rmsnorm=1 it also rounds before it multiplies by the weight, as eager models do.
    """
    # memory_format= would cost more than the test.
    return torch.empty_like(input) if input.is_contiguous() else input.new_empty(input.shape)


rmsnorm2d_fwd = rms_norm


@op(
    kernels,
    name="rmsnorm2d_fwd_with_add",
    mutates=("out", "residual_out"),
    variant=lambda out, input, *_: input.dtype,
    fallback=reference.rmsnorm2d_fwd_with_add,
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
