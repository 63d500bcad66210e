"""RMSNorm in plain torch."""

import torch
from torch import Tensor


def _normalised(h: Tensor, weight: Tensor, epsilon: float, gemma_norm: bool, sensitive: int) -> Tensor:
    """The unrounded norm of fp32 values."""
    unit = h * torch.rsqrt(h.square().mean(-1, keepdim=True) + epsilon)
    if sensitive:
        unit = unit.to(weight.dtype).float()
    return unit * (weight.float().reshape(h.shape[-1]) + gemma_norm)


def rms_norm(input: Tensor, weight: Tensor, epsilon: float, use_model_sensitive_rmsnorm: int = 0) -> Tensor:
    return _normalised(input.float(), weight, epsilon, False, use_model_sensitive_rmsnorm).to(input.dtype)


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
    h = input.float() + residual_in.float()
    if use_model_sensitive_rmsnorm:
        h = h.to(input.dtype).float()
    out.copy_(_normalised(h, weight, epsilon, gemma_norm, use_model_sensitive_rmsnorm))
    residual_out.copy_(h)
