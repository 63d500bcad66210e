"""RMSNorm in plain torch."""

from functools import partial

import torch
from torch import Tensor

from jitops.families.quant.reference import static_per_tensor_quant, write_dynamic


def _sum(input: Tensor, residual: Tensor | None, sensitive: int) -> Tensor:
    h = input.float() if residual is None else input.float() + residual.float()
    return h.to(input.dtype).float() if sensitive else h


def _inverse_rms(h: Tensor, epsilon: float) -> Tensor:
    return torch.rsqrt(h.square().mean(-1, keepdim=True) + epsilon)


def _normalised(
    h: Tensor, dtype: torch.dtype, weight: Tensor, epsilon: float, gemma_norm: bool, sensitive: int
) -> Tensor:
    """The unrounded norm of rows of that dtype, given in fp32."""
    unit = h * _inverse_rms(h, epsilon)
    if sensitive:
        unit = unit.to(dtype).float()
    return unit * (weight.float().reshape(h.shape[-1]) + bool(gemma_norm))


def rms_norm(input: Tensor, weight: Tensor, epsilon: float, use_model_sensitive_rmsnorm: int = 0) -> Tensor:
    y = _normalised(input.float(), input.dtype, weight, epsilon, False, use_model_sensitive_rmsnorm)
    return y.to(input.dtype)


def rms_norm_backward(
    grad_out: Tensor, input: Tensor, weight: Tensor, epsilon: float, sensitive: int
) -> tuple[Tensor, Tensor]:
    """The gradients of a matrix and of its weight."""
    g, r = grad_out.float(), _inverse_rms(input.float(), epsilon)
    unit, weighted = input.float() * r, g * weight.float().flatten()
    grad_input = r * (weighted - unit * (weighted * unit).mean(-1, keepdim=True))
    grad_weight = (g * (unit.to(input.dtype) if sensitive else unit)).sum(0)
    return grad_input.to(input.dtype), grad_weight.to(weight.dtype).view(weight.shape)


def _writing(
    out: Tensor | None,
    input: Tensor,
    residual_in: Tensor | None,
    residual_out: Tensor | None,
    weight: Tensor,
    epsilon: float,
    gemma_norm: bool,
    sensitive: int,
) -> Tensor:
    """The unrounded norm. Writes whichever outputs there are."""
    h = _sum(input, residual_in, sensitive)
    y = _normalised(h, input.dtype, weight, epsilon, gemma_norm, sensitive)
    for tensor, values in ((out, y), (residual_out, h)):
        if tensor is not None:
            tensor.copy_(values)
    return y


def rmsnorm(out: Tensor, input: Tensor, weight: Tensor, epsilon: float, gemma_norm: bool = False) -> None:
    _writing(out, input, None, None, weight, epsilon, gemma_norm, 0)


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
    _writing(out, input, residual_in, residual_out, weight, epsilon, gemma_norm, use_model_sensitive_rmsnorm)


def norm_quant(
    out: Tensor,
    yscale: Tensor,
    unquantised: Tensor | None,
    input: Tensor,
    residual_in: Tensor | None,
    residual_out: Tensor | None,
    weight: Tensor,
    epsilon: float,
    sensitive: int,
    group_size: int,
    shuffle_scale: bool,
    gemma_norm: bool = False,
) -> None:
    y = _writing(unquantised, input, residual_in, residual_out, weight, epsilon, gemma_norm, sensitive)
    write_dynamic(out, yscale, y, group_size, shuffle_scale)


gemma_norm_quant = partial(norm_quant, gemma_norm=True)


def static_norm_quant(
    out: Tensor,
    scale: Tensor,
    unquantised: Tensor | None,
    input: Tensor,
    residual_in: Tensor | None,
    residual_out: Tensor | None,
    weight: Tensor,
    epsilon: float,
    rounds_first: bool,
) -> None:
    y = _writing(unquantised, input, residual_in, residual_out, weight, epsilon, False, 0)
    static_per_tensor_quant(out, y.to(input.dtype) if rounds_first else y, scale)
