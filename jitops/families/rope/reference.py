"""RoPE in plain torch."""

import torch
from torch import Tensor

from jitops.families.rope.modules import ROUNDINGS

# Numbered as in csrc/ops/rope/arguments.h.
FORMATS = ("sbhd", "bshd", "thd")


def table_rows(
    input: Tensor,
    tensor_format: str,
    positions: Tensor | None = None,
    offsets: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    start_positions: Tensor | None = None,
    cp_size: int = 1,
    cp_rank: int = 0,
) -> Tensor:
    """Each token's row of the tables, or -1. It broadcasts against the input's leading dimensions."""
    if positions is not None:
        return positions.long() if offsets is None else positions.long() + offsets
    steps = input.shape[tensor_format == "bshd"]
    local = torch.arange(steps, device=input.device)
    if cu_seqlens is None:
        local, length = local[:, None], torch.full_like(local[:1], steps)
        start = 0 if start_positions is None else start_positions
    else:
        bounds = cu_seqlens.long() // cp_size
        sequence = torch.searchsorted(bounds[1:-1], local, right=True)
        local, length = local - bounds[sequence], bounds.diff()[sequence]
        start = 0 if start_positions is None else start_positions[sequence]
    chunk = length // 2
    rows = start + local + chunk * torch.where(local < chunk, cp_rank, 2 * cp_size - cp_rank - 2)
    rows = rows.where((local >= 0) & (local < length) & ((length % 2 == 0) | bool(cp_size == 1)), -1)
    return rows.T if tensor_format == "bshd" else rows


def _fused_multiply_add(a: Tensor, b: Tensor, c: Tensor) -> Tensor:
    """Rounds to odd in a wider type, after which narrowing gives what one rounding would."""
    product, addend = a.double() * b.double(), c.double()
    total = product + addend
    added = total - product
    lost = (product - (total - added)) + (addend - added)
    wide, bits = (total, torch.int64) if a.dtype == torch.float32 else (total.float(), torch.int32)
    lost = (total - wide) + lost
    odd = (wide.view(bits) - (lost.signbit() != wide.signbit()).to(bits)) | 1
    return torch.where(lost.abs() > 0, odd.view(wide.dtype), wide).to(a.dtype)


def _members(features: Tensor, interleaved: bool) -> tuple[Tensor, Tensor]:
    half = features.shape[-1] // 2
    if interleaved:
        return features[..., 0::2], features[..., 1::2]
    return features[..., :half], features[..., half:]


def rotate(
    input: Tensor,
    cos: Tensor,
    sin: Tensor | None,
    rows: Tensor,
    rotate_style: int,
    reuse_freqs_front_part: bool,
    nope_first: bool,
    backward: bool = False,
    rounding: str = "fp32",
) -> Tensor:
    """Without `sin`, `cos` holds angles. A token whose row is out of range is left as it is."""
    if not cos.numel():
        return input.clone()
    has_row = (rows >= 0) & (rows < cos.shape[0])

    def per_token(table: Tensor) -> Tensor:
        return table.flatten(1)[rows * has_row].unsqueeze(-2).float()

    cos, sin = (per_token(cos).cos(), per_token(cos).sin()) if sin is None else map(per_token, (cos, sin))
    dtype = torch.float32 if rounding == "fp32" else input.dtype
    (cos0, cos1), (sin0, sin1) = (
        (table, table) if reuse_freqs_front_part else _members(table, rotate_style == 1)
        for table in (cos.to(dtype), sin.to(dtype))
    )
    from_interleaved, to_interleaved = rotate_style != 0, rotate_style == 1
    if backward:
        sin0, sin1, from_interleaved, to_interleaved = -sin1, -sin0, to_interleaved, from_interleaved
    width = 2 * cos0.shape[-1]
    rotated = slice(-width, None) if nope_first else slice(width)
    a, b = _members(input[..., rotated].to(dtype), from_interleaved)
    if rounding == "fma":
        pair = _fused_multiply_add(a, cos0, -b * sin0), _fused_multiply_add(a, sin1, b * cos1)
    else:
        pair = a * cos0 - b * sin0, b * cos1 + a * sin1
    result = input.clone(memory_format=torch.contiguous_format)
    result[..., rotated] = torch.stack(pair, -1 if to_interleaved else -2).flatten(-2)
    return result.where(has_row[..., None, None], input)


def rope_bwd(
    output_grads: Tensor, freqs: Tensor, rotate_style: int, reuse_freqs_front_part: bool, nope_first: bool
) -> Tensor:
    rows = table_rows(output_grads, "sbhd")
    return rotate(output_grads, freqs, None, rows, rotate_style, reuse_freqs_front_part, nope_first, True)


def rope_cached_positions_2c_fwd_inplace(
    input_x: Tensor,
    input_y: Tensor,
    cos: Tensor,
    sin: Tensor,
    positions: Tensor,
    rotate_style: int,
    reuse_freqs_front_part: bool,
    nope_first: bool,
    *,
    rounding: str = "fp32",
) -> None:
    flags = rotate_style, reuse_freqs_front_part, nope_first
    for input in (input_x, input_y):
        input.copy_(rotate(input, cos, sin, positions, *flags, rounding=rounding))


def rope_2d(
    input: Tensor,
    cos_h: Tensor,
    sin_h: Tensor,
    cos_w: Tensor,
    sin_w: Tensor,
    img_height: int,
    img_width: int,
    rotate_style: int,
    reuse_freqs_front_part: bool,
    nope_first: bool,
    backward: bool,
    rounding: int,
) -> Tensor:
    pixels = torch.arange(input.shape[1], device=input.device)
    lookups = (cos_h, sin_h, pixels // max(img_width, 1)), (cos_w, sin_w, pixels % max(img_width, 1))
    options = rotate_style, reuse_freqs_front_part, nope_first, backward, ROUNDINGS[rounding]
    halves = zip(input.tensor_split(2, -1), lookups, strict=True)
    return torch.cat([rotate(half, cos, sin, rows, *options) for half, (cos, sin, rows) in halves], -1)


def apply_rotary_pos_emb(
    t: Tensor,
    freqs: Tensor,
    tensor_format: str = "sbhd",
    start_positions: Tensor | None = None,
    interleaved: bool = False,
    fused: bool = False,
    cu_seqlens: Tensor | None = None,
    cp_size: int = 1,
    cp_rank: int = 0,
    *,
    rounding: str = "fp32",
) -> Tensor:
    rows = table_rows(t, tensor_format, None, None, cu_seqlens, start_positions, cp_size, cp_rank)
    return rotate(t, freqs, None, rows, int(interleaved), False, False, rounding=rounding)
