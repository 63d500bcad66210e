"""The Q up-projection with RoPE and MXFP8, in plain torch."""

import torch
from torch import Tensor

from jitops.families.proj_rope.reference_mxfp8 import dequantize_mxfp8 as dequantize_mxfp8
from jitops.families.proj_rope.reference_mxfp8 import quantize_mxfp8 as quantize_mxfp8
from jitops.families.rope import reference as rope

HEAD_DIM = 192
ROTATED = 64


def rope_mxfp8(
    post_gemm: Tensor, cos: Tensor, sin: Tensor, *, rounding: str = "fp32", return_intermediates: bool = False
) -> tuple[Tensor, ...]:
    rows = torch.arange(len(post_gemm), device=post_gemm.device)
    values = post_gemm.float() if rounding == "fp32" else post_gemm
    post_rope = rope.rotate(values, cos, sin, rows, 2, False, True, rounding=rounding).float()
    outputs = *quantize_mxfp8(post_rope, -1), *quantize_mxfp8(post_rope, 0)
    return (*outputs, post_gemm, post_rope) if return_intermediates else outputs


def gemm_proj_rope_mxfp8(
    x: Tensor,
    w: Tensor,
    cos: Tensor,
    sin: Tensor,
    x_scale: Tensor | None = None,
    w_scale: Tensor | None = None,
    w_out_in: bool = True,
    *,
    rounding: str = "fp32",
    return_intermediates: bool = False,
) -> tuple[Tensor, ...]:
    if x_scale is not None and w_scale is not None:
        x, w = dequantize_mxfp8(x, x_scale), dequantize_mxfp8(w, w_scale, int(w_out_in))
    with torch.autocast(x.device.type, enabled=False):
        product = x.float() @ (w.T if w_out_in else w).float()
    post_gemm = product.bfloat16().unflatten(1, (-1, HEAD_DIM))
    return rope_mxfp8(post_gemm, cos, sin, rounding=rounding, return_intermediates=return_intermediates)
