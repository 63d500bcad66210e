from functools import partial

import torch
import torch.nn.functional as F
from kernel_timing import Case
from torch import Tensor

import jitops
from cases import activations, compiled, from_flashinfer, normal, over

EPSILON = 1e-6
NORM_SHAPES = [(1, 8192), (128, 8192), (4096, 4096), (32768, 8192)]


def norm_in_fp32(h: Tensor, weight: Tensor) -> Tensor:
    return h * torch.rsqrt(h.square().mean(-1, keepdim=True) + EPSILON) * weight.float()


def norm(rows: int, width: int) -> Case:
    weight = normal(width)
    contenders = {
        "jitops": lambda x: jitops.rms_norm(x, weight, EPSILON),
        **from_flashinfer("rmsnorm", lambda f, x: f(x, weight, EPSILON)),
        "torch.compile": compiled(lambda x: norm_in_fp32(x.float(), weight).to(x.dtype)),
        "torch": lambda x: F.rms_norm(x, (width,), weight, EPSILON),
    }
    return Case(
        f"rms_norm {rows}x{width}", rows * width * 4, partial(activations, 1, rows, width), contenders
    )


def add_norm(rows: int, width: int) -> Case:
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
        **from_flashinfer("fused_add_rmsnorm", lambda f, x, residual: f(x, residual, weight, EPSILON)),
        "torch.compile": compiled(traced),
        "torch": lambda x, residual: (h := x + residual, F.rms_norm(h, (width,), weight, EPSILON)),
    }
    return Case(
        f"add + norm {rows}x{width}", rows * width * 8, partial(activations, 2, rows, width), contenders
    )


GROUPS = {
    "norm": over(NORM_SHAPES, norm),
    "add_norm": over(NORM_SHAPES, add_norm),
}
