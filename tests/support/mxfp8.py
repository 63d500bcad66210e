"""MXFP8 from its definition, in float64 and without torch's fp8 conversions."""

import math

import torch

# The values of the codes 0 to 126.
MAGNITUDES = [(code % 8 + 8 * (code > 7)) * 2.0 ** (max(code // 8, 1) - 10) for code in range(127)]
NAN_CODE = 0x7F


def power_of_two(exponents):
    return ((exponents.long() + 1023) << 52).view(torch.float64)


def exact_quantize(values, dim):
    """The codes' bytes and the scales."""
    blocks = values.double().movedim(dim, -1)
    blocks = blocks.reshape(*blocks.shape[:-1], blocks.shape[-1] // 32, 32)
    amax = blocks.nan_to_num(0, math.inf, -math.inf).abs().amax(-1, keepdim=True)
    ratio = (amax * torch.tensor(1 / 448, dtype=torch.float32).item()).float().double()
    # The exponent is the number of powers of two below the ratio.
    powers = power_of_two(torch.arange(-127, 127, device=values.device))
    scales = torch.searchsorted(powers, ratio.contiguous())
    scaled = (blocks.abs() * power_of_two(127 - scales)).contiguous()
    magnitudes = torch.tensor(MAGNITUDES, dtype=torch.float64, device=values.device)
    midpoints = (magnitudes[1:] + magnitudes[:-1]) / 2
    down, up = (torch.searchsorted(midpoints, scaled, right=right, out_int32=True) for right in (False, True))
    codes = (down.where(down % 2 == 0, up) + 128 * blocks.signbit()).where(~blocks.isnan(), NAN_CODE)
    return codes.flatten(-2).movedim(-1, dim).byte(), scales.squeeze(-1).movedim(-1, dim).byte()


def exact_dequantize(codes, scales, dim):
    table = [sign * magnitude for sign in (1, -1) for magnitude in [*MAGNITUDES, math.nan]]
    values = torch.tensor(table, dtype=torch.float64, device=codes.device)[codes.view(torch.uint8).long()]
    powers = power_of_two(scales.long() - 127).where(scales != 255, math.nan)
    return values * powers.repeat_interleave(32, dim)


def assert_quantized(codes, scales, values, dim):
    expected_codes, expected_scales = exact_quantize(values, dim)
    assert (codes.dtype, scales.dtype) == (torch.float8_e4m3fn, torch.uint8)
    assert torch.equal(scales, expected_scales)
    codes = codes.view(torch.uint8)
    assert torch.equal(codes.where(codes != 0xFF, NAN_CODE), expected_codes)  # a NaN has either sign


def assert_same_values(actual, expected):
    """Down to the sign of a zero."""
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
    assert torch.equal(actual.signbit() & (actual == 0), expected.signbit() & (expected == 0))


def awkward(*shape, device):
    """bfloat16, in squares of 32 along the first and last dimensions, each with its own kind of trouble."""

    def per_square(make):
        squares = make((shape[0] // 32, *shape[1:-1], shape[-1] // 32))
        return squares.repeat_interleave(32, 0).repeat_interleave(32, -1)

    kind = per_square(lambda size: torch.randint(8, size, device=device))
    exponent = per_square(lambda size: torch.randint(-140, 119, size, device=device))
    chance = torch.rand(shape, device=device)
    values = torch.randn(shape, device=device).double()
    # Maxima of 448 times a power of two, and of its neighbours.
    peak = per_square(lambda size: 448 + 2 * torch.randint(-1, 2, size, device=device))
    peaked = (values * 300).clamp(-peak, peak) * power_of_two(exponent)
    values = peaked.where(kind < 3, values * power_of_two(exponent * (kind == 3)))
    values = values.where((kind != 4) | (chance < 0.01), 0 * values)
    bits = torch.randint(-(2**15), 2**15, shape, dtype=torch.int16, device=device)
    values = bits.view(torch.bfloat16).where(kind == 5, values.bfloat16())
    for start, special in enumerate([math.inf, -math.inf, math.nan]):
        values[(kind == 6) & ((chance * 200).long() == start)] = special
    return values
