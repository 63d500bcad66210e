from functools import partial

import torch
import torch.nn.functional as F
from kernel_timing import Case
from torch import Tensor

import jitops
from cases import (
    DENSE,
    ODD_SHAPES,
    ODD_STRIDE,
    OFF_BY_ONE,
    Placement,
    compiled,
    from_flashinfer,
    normal,
    over,
)
from cases.quant import quantised
from jitops.families.rmsnorm.api import rms_norm_backward

EPSILON = 1e-6
NORM_SHAPES = [(1, 8192), (128, 8192), (4096, 4096), (32768, 8192)]


def norm_in_fp32(h: Tensor, weight: Tensor) -> Tensor:
    return h * torch.rsqrt(h.square().mean(-1, keepdim=True) + EPSILON) * weight.float()


def norm(rows: int, width: int, placement: Placement = DENSE) -> Case:
    weight = normal(width)
    wide_weight = weight.float()
    contenders = {
        "jitops": lambda x: jitops.rms_norm(x, weight, EPSILON),
        "jitops, fp32 weight": lambda x: jitops.rms_norm(x, wide_weight, EPSILON),
        **from_flashinfer("rmsnorm", lambda f, x: f(x, weight, EPSILON), width, *placement),
        "torch.compile": compiled(lambda x: norm_in_fp32(x.float(), weight).to(x.dtype)),
        "torch": lambda x: F.rms_norm(x, (width,), weight, EPSILON),
    }
    return Case(
        f"rms_norm {rows}x{width}{placement}",
        rows * width * 4,
        partial(placement.activations, 1, rows, width),
        contenders,
    )


def add_norm(rows: int, width: int, placement: Placement = DENSE) -> Case:
    weight = normal(width)

    def traced(x: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
        h = x.float() + residual.float()
        return norm_in_fp32(h, weight).to(x.dtype), h.to(x.dtype)

    def ours(x: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
        out, total = torch.empty_like(x), torch.empty_like(x)
        jitops.rmsnorm2d_fwd_with_add(out, x, residual, total, weight, EPSILON)
        return out, total

    contenders = {
        "jitops": ours,
        **from_flashinfer(
            "fused_add_rmsnorm", lambda f, x, residual: f(x, residual, weight, EPSILON), width, *placement
        ),
        "torch.compile": compiled(traced),
        "torch": lambda x, residual: (h := x + residual, F.rms_norm(h, (width,), weight, EPSILON)),
    }
    return Case(
        f"add + norm {rows}x{width}{placement}",
        rows * width * 8,
        partial(placement.activations, 2, rows, width),
        contenders,
    )


def add_norm_quant(rows: int, width: int, group: int, placement: Placement = DENSE) -> Case:
    weight = normal(width)

    def traced(x: Tensor, residual: Tensor) -> tuple[Tensor, ...]:
        h = x.float() + residual.float()
        return *quantised(norm_in_fp32(h, weight), group), h.to(x.dtype)

    def ours(x: Tensor, residual: Tensor) -> tuple[Tensor, ...]:
        out, total = torch.empty_like(x, dtype=jitops.fp8_dtype()), torch.empty_like(x)
        scales = x.new_empty(rows, width // group, dtype=torch.float32)
        jitops.rmsnorm2d_fwd_with_add_dynamicquant(
            out, x, residual, total, scales, weight, EPSILON, group_size=group
        )
        return out, scales, total

    name = f"add + norm + {'per-token' if group == width else 'group'} fp8 {rows}x{width}{placement}"
    moved = rows * (width * 7 + width // group * 4)
    return Case(
        name,
        moved,
        partial(placement.activations, 2, rows, width),
        {"jitops": ours, "torch.compile": compiled(traced)},
    )


def backward(rows: int, width: int, placement: Placement = DENSE) -> Case:
    weight = normal(width)

    def make_inputs() -> tuple[Tensor, ...]:
        grad, x = placement.activations(2, rows, width)
        return grad, x, torch.rsqrt(x.float().square().mean(-1, keepdim=True) + EPSILON)

    # The peers get the forward's rsqrt, which their autograd saves.
    def traced(grad: Tensor, x: Tensor, r: Tensor) -> tuple[Tensor, Tensor]:
        unit, weighted = x.float() * r, grad.float() * weight.float()
        grad_x = r * (weighted - unit * (weighted * unit).mean(-1, keepdim=True))
        return grad_x.to(x.dtype), (grad.float() * unit).sum(0).to(x.dtype)

    contenders = {
        "jitops": lambda grad, x, r: rms_norm_backward(grad, x, weight, EPSILON, 0)[:2],
        "torch.compile": compiled(traced),
        "torch": lambda grad, x, r: torch.ops.aten._fused_rms_norm_backward(
            grad, x, [width], r, weight, [True, True]
        ),
    }
    return Case(f"norm backward {rows}x{width}{placement}", rows * width * 6, make_inputs, contenders)


GROUPS = {
    "norm": over(NORM_SHAPES, norm),
    "add_norm": over(NORM_SHAPES, add_norm),
    "add_norm_quant": over(
        [(*shape, shape[1]) for shape in NORM_SHAPES] + [(4096, 4096, 128)], add_norm_quant
    ),
    "norm_backward": over([*NORM_SHAPES[1:], (8192, 16384)], backward),
    "odd_norm": over(
        [(4096, width) for width in (4100, 4099, 4097, 5122)]
        + [(16384, 1001), (131072, 130), (163840, 100), (163840, 99), (1024, 20001), (128, 4097)]
        + [(4096, 4096, OFF_BY_ONE), (4096, 4096, ODD_STRIDE)],
        norm,
    ),
    "odd_add_norm": over(ODD_SHAPES, add_norm),
    "odd_add_norm_quant": over(
        [(4096, 4100, 4100), (4096, 4097, 4097), (4096, 4096, 128, OFF_BY_ONE)], add_norm_quant
    ),
    "odd_norm_backward": over([*ODD_SHAPES, (2048, 12289)], backward),
}
