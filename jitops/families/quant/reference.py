"""Quantisation in plain torch."""

import torch
import torch.nn.functional as F
from torch import Tensor

from jitops.families.activation.kinds import FUNCTIONS

_SMALLEST_AMAX = 1e-10


def _scale_for(amax: Tensor, dtype: torch.dtype) -> Tensor:
    largest = 127 if dtype == torch.int8 else torch.finfo(dtype).max
    # By a tensor, since on a GPU torch divides by a number through its reciprocal.
    return amax.clamp(min=_SMALLEST_AMAX) / amax.new_full((), largest)


def _codes(values: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    scaled = values * (1 / scale)
    if dtype == torch.int8:
        return scaled.round().clamp(-128, 127).nan_to_num().to(dtype)
    return scaled.clamp(torch.finfo(dtype).min, torch.finfo(dtype).max).to(dtype)


def _magnitudes(values: Tensor) -> Tensor:
    return values.abs().nan_to_num(0, float("inf"))


def _limited(old: Tensor, new: Tensor, row_limit: Tensor, shuffled: bool) -> Tensor:
    """`old`, flattened, with the scales of new's first rows packed at its start."""
    row_count, groups = new.shape
    written = row_limit.clamp(0, row_count)
    places, packed = torch.arange(new.numel(), device=new.device), new.flatten()
    if shuffled:
        # By index, since a slice by the limit would wait for the device.
        column_size = written.clamp(min=1)
        packed = new[places % column_size, places // column_size % groups]
    return packed.where(places < written * groups, old.flatten())


def write_dynamic(
    out: Tensor,
    scales: Tensor,
    values: Tensor,
    group_size: int,
    shuffled: bool,
    scale_ub: Tensor | None = None,
    row_limit: Tensor | None = None,
) -> None:
    """Quantises fp32 values, with a scale for each row, or for each `group_size` elements if not 0."""
    width = values.shape[-1]
    group = min(int(group_size) or width, width)
    rows = values.reshape(-1, width)
    amax = F.pad(_magnitudes(rows), (0, -width % group)).unflatten(1, (-1, group)).amax(-1)
    new_scales = _scale_for(amax if scale_ub is None else amax.minimum(scale_ub.view(())), out.dtype)
    if is_e8m0 := scales.itemsize == 1:
        new_scales = ((new_scales.view(torch.int32) + 0x7FFFFF) & ~0x7FFFFF).view(torch.float32)
    codes = _codes(rows, new_scales.repeat_interleave(group, 1)[:, :width], out.dtype)
    if is_e8m0:
        scales, new_scales = scales.view(torch.uint8), (new_scales.view(torch.int32) >> 23).byte()
    if row_limit is None:
        new_scales = new_scales.T if shuffled else new_scales
    else:
        kept = torch.arange(len(rows), device=out.device)[:, None] >= row_limit.view(())
        codes = out.reshape(rows.shape).view(torch.int8).where(kept, codes.view(torch.int8)).view(out.dtype)
        new_scales = _limited(scales, new_scales, row_limit.view(()), shuffled)
    out.copy_(codes.reshape(out.shape))
    scales.copy_(new_scales.reshape(scales.shape))


def dynamic_quant(
    out: Tensor,
    input: Tensor,
    scales: Tensor,
    group_size: int,
    shuffled: bool,
    activation: int,
    scale_ub: Tensor | None,
    num_rows: Tensor | None,
    num_rows_factor: int,
) -> None:
    values = input.float()
    if activation:
        gate, up = values.chunk(2, -1)
        values = FUNCTIONS[activation](gate) * up
    row_limit = None if num_rows is None else num_rows.long() * num_rows_factor
    write_dynamic(out, scales, values, group_size, shuffled, scale_ub, row_limit)


def static_per_tensor_quant(out: Tensor, input: Tensor, scale: Tensor) -> None:
    out.copy_(_codes(input.float(), scale.view(()), out.dtype))


def dynamic_per_tensor_quant(out: Tensor, input: Tensor, scale: Tensor) -> None:
    amax = _magnitudes(input.float()).amax() if input.numel() else scale.new_zeros(())
    scale.copy_(_scale_for(amax, out.dtype))
    static_per_tensor_quant(out, input, scale)
