"""Judging quantised results against float64 values."""

import torch

from support.numerics import poisoned, ulp

CODE_DTYPES = [torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.int8]
LARGEST = {torch.float8_e4m3fn: 448, torch.float8_e4m3fnuz: 240, torch.int8: 127}
# Of the fp32 arithmetic before the rounding, relative to a group's largest value.
FP32_ERROR = 32 * 2.0**-24


def poisoned_outputs(shape, group, dtype, device):
    groups = -(-shape[-1] // (group or shape[-1]))
    return poisoned(*shape, dtype=dtype, device=device), poisoned(
        *shape[:-1], groups, dtype=torch.float32, device=device
    )


def assert_nearest_codes(codes, scaled):
    limit = LARGEST[codes.dtype]
    wanted = scaled.clamp(-limit - (codes.dtype == torch.int8), limit)
    spacing = 1 if codes.dtype == torch.int8 else ulp(wanted, codes.dtype)
    excess = (codes.double() - wanted).abs() - spacing / 2
    assert bool((excess <= FP32_ERROR * limit).all()), (
        f"a code is {excess.max():.2g} further than the nearest"
    )


def assert_quantised(codes, scales, exact, group=0, amax_ceiling=float("inf")):
    group = group or exact.shape[-1]
    amax = torch.stack([piece.abs().amax(-1) for piece in exact.split(group, -1)], -1).clamp(max=amax_ceiling)
    assert scales.dtype == torch.float32 and codes.shape == exact.shape
    torch.testing.assert_close(
        scales.double(), amax.clamp(min=1e-10) / LARGEST[codes.dtype], rtol=FP32_ERROR, atol=0
    )
    assert_nearest_codes(codes, exact / per_element(scales, group, exact.shape[-1]))


def per_element(scales, group, width):
    return scales.double().repeat_interleave(group, -1)[..., :width]


def assert_within_vllms_bound(ours, sequential, group, mean, tail):
    actual, expected = (
        codes.double() * per_element(scales, group, codes.shape[-1]) for codes, scales in (ours, sequential)
    )
    relative = (actual - expected).abs() / expected.abs().clamp(min=1e-5)
    assert relative.mean() < mean and (relative > tail).double().mean() <= 0.01


def unshuffled(scales):
    """The scales that were written column-major into this row-major tensor."""
    return scales.view(scales.shape[-1], *scales.shape[:-1]).movedim(0, -1)


def same_bits(a, b):
    return a.shape == b.shape and torch.equal(
        a.contiguous().view(torch.uint8), b.contiguous().view(torch.uint8)
    )
