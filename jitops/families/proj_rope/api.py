"""The Q up-projection of DeepSeek-style attention: a product, RoPE, and MXFP8 along rows and columns."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from jitops.base import torch_private
from jitops.families.arguments import given
from jitops.families.proj_rope import reference
from jitops.families.proj_rope.modules import ROUNDINGS, epilogue_kernels, hopper_kernels
from jitops.families.proj_rope.mxfp8 import CODE_DTYPE, check_scales
from jitops.families.proj_rope.mxfp8 import dequantize_mxfp8 as dequantize_mxfp8
from jitops.families.proj_rope.mxfp8 import quantize_mxfp8 as quantize_mxfp8
from jitops.families.proj_rope.reference import HEAD_DIM, ROTATED
from jitops.families.proj_rope.reference_mxfp8 import BLOCK
from jitops.loader.table import Table, Value
from jitops.pytorch.op import op

__all__ = ["gemm_proj_rope_mxfp8", "rope_mxfp8"]

_TOKEN_MULTIPLE = 128
_BF16_DEPTH_MULTIPLE = 8  # rows of 16 bytes
_FACTS = {"ROUNDING": Value("rounding", ROUNDINGS)}
_FUSED = Table(_FACTS, [hopper_kernels])


def _by_position_or_name(result: Any, key: Any) -> Any:
    if isinstance(key, str):
        if key not in result._fields:
            raise KeyError(key)
        return getattr(result, key)
    # Not tuple.__getitem__, which torch.compile cannot trace in torch 2.11.
    return tuple([getattr(result, field) for field in result._fields])[key]


class Projection(NamedTuple):
    out_fp8_row: Tensor
    out_scales_row: Tensor
    out_fp8_col: Tensor
    out_scales_col: Tensor

    def __getitem__(self, key: Any) -> Any:
        return _by_position_or_name(self, key)


class ProjectionWithIntermediates(NamedTuple):
    out_fp8_row: Tensor
    out_scales_row: Tensor
    out_fp8_col: Tensor
    out_scales_col: Tensor
    post_gemm: Tensor
    post_rope: Tensor

    def __getitem__(self, key: Any) -> Any:
        return _by_position_or_name(self, key)


def _new_intermediate(like: Tensor, heads: int, dtype: torch.dtype, wanted: bool) -> Tensor:
    return like.new_empty((like.shape[0] if wanted else 0, heads, HEAD_DIM), dtype=dtype)


def _new_outputs(like: Tensor, heads: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    tokens = like.shape[0]
    return (
        like.new_empty((tokens, heads, HEAD_DIM), dtype=CODE_DTYPE),
        like.new_empty((tokens, heads, HEAD_DIM // BLOCK), dtype=torch.uint8),
        like.new_empty((tokens, heads, HEAD_DIM), dtype=CODE_DTYPE),
        like.new_empty((tokens // BLOCK, heads, HEAD_DIM), dtype=torch.uint8),
    )


def _fill(outputs: list[Tensor], results: list[Tensor]) -> None:
    for output, result in zip(outputs, results, strict=True):
        if output.numel():
            output.copy_(result)


def _epilogue_in_torch(*arguments: Any) -> None:
    *outputs, post_gemm, cos, sin, _, rounding = arguments
    *results, _, post_rope = reference.rope_mxfp8(
        post_gemm, cos, sin, rounding=ROUNDINGS[rounding], return_intermediates=True
    )
    _fill(outputs, [*results, post_rope])


@op(Table(_FACTS, [epilogue_kernels]), name="rope_mxfp8", fallback=_epilogue_in_torch)
def epilogue(
    post_gemm: Tensor, cos: Tensor, sin: Tensor, intermediates: bool, rounding: int
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Returns the four outputs and post_rope, which is empty unless it is wanted."""
    heads = post_gemm.shape[1]
    return *_new_outputs(post_gemm, heads), _new_intermediate(post_gemm, heads, torch.float32, intermediates)


def _project_in_torch(*arguments: Any) -> None:
    *outputs, x, w, cos, sin, w_out_in, _, rounding = arguments
    results = reference.gemm_proj_rope_mxfp8(
        x, w, cos, sin, w_out_in=w_out_in, rounding=ROUNDINGS[rounding], return_intermediates=True
    )
    _fill(outputs, list(results))


@op(_FUSED, name="gemm_proj_rope_mxfp8", fallback=_project_in_torch)
def project(
    x: Tensor, w: Tensor, cos: Tensor, sin: Tensor, w_out_in: bool, intermediates: bool, rounding: int
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Hopper's kernel. Returns the four outputs, then the two intermediates, empty unless they are wanted."""
    heads = w.shape[0 if w_out_in else 1] // HEAD_DIM
    return (
        *_new_outputs(x, heads),
        _new_intermediate(x, heads, torch.bfloat16, intermediates),
        _new_intermediate(x, heads, torch.float32, intermediates),
    )


def _check_tensor(name: str, tensor: Tensor, dtype: torch.dtype, shape: str, device: torch.device) -> None:
    if given(name, tensor).dtype != dtype:
        raise TypeError(f"{name} must be {dtype}, not {tensor.dtype}")
    if tensor.ndim != shape.count(",") + 1:
        raise ValueError(f"{name} must be {shape}, but has shape {list(tensor.shape)}")
    if tensor.device != device:
        raise ValueError(f"all tensors must be on one device, but {name} is on {tensor.device}, not {device}")
    if not tensor.is_contiguous():
        raise ValueError(f"{name} must be contiguous")


def _check_rotation(input: Tensor, cos: Tensor, sin: Tensor, rounding: str) -> None:
    if rounding not in ROUNDINGS:
        raise ValueError(f"rounding must be 'fp32' or 'fma', not {rounding!r}")
    tokens = input.shape[0]
    if tokens % _TOKEN_MULTIPLE:
        raise ValueError(f"T must be a multiple of {_TOKEN_MULTIPLE}, and is {tokens}")
    for name, table in (("cos", cos), ("sin", sin)):
        _check_tensor(name, table, torch.bfloat16, "[T, 64]", input.device)
        if table.shape != (tokens, ROTATED):
            raise ValueError(f"{name} must be [T, 64] = [{tokens}, 64], but has shape {list(table.shape)}")


def _check_product(
    x: Tensor, w: Tensor, x_scale: Tensor | None, w_scale: Tensor | None, w_out_in: bool
) -> None:
    if given("x", x).dtype != given("w", w).dtype or x.dtype not in (torch.bfloat16, CODE_DTYPE):
        raise TypeError(
            f"x and w must both be bfloat16 or both float8_e4m3fn, and are {x.dtype} and {w.dtype}"
        )
    layout = "[H * 192, K]" if w_out_in else "[K, H * 192]"
    _check_tensor("x", x, x.dtype, "[T, K]", x.device)
    _check_tensor("w", w, x.dtype, layout, x.device)
    depth, depth_dim = x.shape[1], 1 if w_out_in else 0
    if w.shape[depth_dim] != depth or w.shape[1 - depth_dim] % HEAD_DIM:
        raise ValueError(
            f"with w_out_in={w_out_in}, w must be {layout} for x's K = {depth}, but has shape {list(w.shape)}"
        )
    multiple = BLOCK if x.dtype == CODE_DTYPE else _BF16_DEPTH_MULTIPLE
    if depth == 0 or depth % multiple:
        raise ValueError(f"K must be a positive multiple of {multiple} for {x.dtype} inputs, and is {depth}")
    if x.dtype != CODE_DTYPE:
        if x_scale is not None or w_scale is not None:
            raise ValueError("bfloat16 inputs take no x_scale or w_scale")
    elif x_scale is None or w_scale is None:
        raise ValueError("float8_e4m3fn inputs need both x_scale and w_scale")
    else:
        check_scales("x_scale", x_scale, "x", x, 1)
        check_scales("w_scale", w_scale, "w", w, depth_dim)
        _check_tensor("x_scale", x_scale, torch.uint8, "[T, K / 32]", x.device)
        _check_tensor("w_scale", w_scale, torch.uint8, layout.replace("K", "K / 32"), x.device)


@torch_private.constant_when_compiled
def _is_hopper(device: torch.device) -> bool:
    return device.type == "cuda" and bool(_FUSED.rows_on(device))


def _after_product(
    post_gemm: Tensor, cos: Tensor, sin: Tensor, rounding: str, intermediates: bool
) -> Projection | ProjectionWithIntermediates:
    results = epilogue(post_gemm, cos, sin, intermediates, ROUNDINGS.index(rounding))
    if intermediates:
        return ProjectionWithIntermediates(*results[:4], post_gemm, results[4])
    return Projection(*results[:4])


def rope_mxfp8(
    post_gemm: Tensor, cos: Tensor, sin: Tensor, *, rounding: str = "fp32", return_intermediates: bool = False
) -> Projection | ProjectionWithIntermediates:
    """What gemm_proj_rope_mxfp8 does after its product, to a bfloat16 [T, H, 192] tensor."""
    _check_tensor("post_gemm", post_gemm, torch.bfloat16, "[T, H, 192]", given("post_gemm", post_gemm).device)
    if post_gemm.shape[2] != HEAD_DIM:
        raise ValueError(f"post_gemm must be [T, H, 192], but has shape {list(post_gemm.shape)}")
    _check_rotation(post_gemm, cos, sin, rounding)
    return _after_product(post_gemm, cos, sin, rounding, return_intermediates)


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
) -> Projection | ProjectionWithIntermediates:
    """Projects x to heads of 192 features, rotates the last 64 of each, and quantises them to MXFP8 twice.

    x is [T, K], w is [H * 192, K] or without w_out_in its transpose, and cos and sin are [T, 64]. x and w are
    both bfloat16, or both float8_e4m3fn with a uint8 scale for every 32 elements along K.
    """
    _check_product(x, w, x_scale, w_scale, w_out_in)
    _check_rotation(x, cos, sin, rounding)
    if x_scale is not None and w_scale is not None:
        x, w = dequantize_mxfp8(x, x_scale), dequantize_mxfp8(w, w_scale, 1 if w_out_in else 0)
    if _is_hopper(x.device):
        results = project(x, w, cos, sin, w_out_in, return_intermediates, ROUNDINGS.index(rounding))
        return ProjectionWithIntermediates(*results) if return_intermediates else Projection(*results[:4])
    with torch.autocast("cpu" if x.is_meta else x.device.type, enabled=False):
        product = x @ (w.T if w_out_in else w)
    post_gemm = product.view(x.shape[0], product.shape[1] // HEAD_DIM, HEAD_DIM)
    return _after_product(post_gemm, cos, sin, rounding, return_intermediates)
