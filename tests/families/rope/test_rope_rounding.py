"""The rounding modes, bit for bit against exact arithmetic."""

import math
from fractions import Fraction

import pytest
import torch

from jitops.families.rope import api as rope
from jitops.families.rope import reference

from support.numerics import FLOAT_DTYPES, dtype_id, nearest_float64, normal

NARROW_DTYPES = FLOAT_DTYPES[:2]
exact_modes = pytest.mark.parametrize("rounding", ["native", "fma"])


def formula(a, b, c0, s0, c1, s1, rounding, nearest):
    """Every operation here is exact but `nearest`."""
    first = nearest if rounding == "native" else lambda product: product
    return nearest(first(a * c0) - nearest(b * s0)), nearest(first(a * s1) + nearest(b * c1))


def nearest_fraction(value, dtype):
    """Has no largest value."""
    info = torch.finfo(dtype)
    exponent = value.numerator.bit_length() - value.denominator.bit_length()
    binade = Fraction(2) ** (exponent - (abs(value) < Fraction(2) ** exponent))
    spacing = max(binade, Fraction(info.tiny)) * Fraction(info.eps)
    return round(value / spacing) * spacing


def tie_prone(shape, exponents, dtype, device):
    """Half of the significands are short, so that products often lie midway between two values."""
    digits = round(-math.log2(torch.finfo(dtype).eps))
    steps = torch.where(torch.rand(shape, device=device) < 0.5, 2.0**digits, 2.0 ** (digits // 2 + 1))
    significand = 1 + (torch.rand(shape, device=device) * steps).floor() / steps
    scales = [sign * 2.0**exponent for exponent in exponents for sign in (1, -1)]
    choice = torch.randint(len(scales), shape, device=device)
    return (significand * torch.tensor(scales, device=device)[choice]).to(dtype)


def operands(input, cos, sin):
    (a, b), (c0, c1), (s0, s1) = (t.double().chunk(2, -1) for t in (input, cos, sin))
    return torch.broadcast_tensors(a, b, c0, s0, c1, s1)


def in_torch(input, cos, sin, rounding):
    rows = reference.table_rows(input, "sbhd")
    return reference.rotate(input, cos, sin, rows, 0, False, False, rounding=rounding)


@exact_modes
@pytest.mark.parametrize("dtype", FLOAT_DTYPES, ids=dtype_id)
def test_against_fractions_from_subnormals_to_overflow(device, dtype, rounding):
    info = torch.finfo(dtype)
    low, high = round(math.log2(info.tiny)), math.floor(math.log2(info.max))
    input = tie_prone((40, 1, 2, 64), [low - 3, low, low // 2, 0, 1, high - 1], dtype, device)
    cos, sin = (tie_prone((40, 1, 1, 64), [low, low // 2, -9, -1, 0, 1], dtype, device) for _ in range(2))

    def nearest(value):
        rounded = nearest_fraction(value, dtype)
        return rounded if abs(rounded) <= info.max else math.inf if rounded > 0 else -math.inf

    def checked(value):
        return value if isinstance(value, float) else nearest(value)  # only infinities and NaN are floats

    flat = torch.stack(operands(input, cos, sin), -1).view(-1, 6).tolist()
    pairs = [[float(x) for x in formula(*map(Fraction, row), rounding, checked)] for row in flat]
    expected = torch.tensor(pairs, dtype=torch.float64).view(40, 1, 2, 32, 2).transpose(-1, -2).flatten(-2)
    for actual in (
        rope.rope_cached_fwd(input, cos, sin, 0, False, False, rounding=rounding),
        in_torch(input, cos, sin, rounding),
    ):
        torch.testing.assert_close(actual.cpu().double(), expected, rtol=0, atol=0, equal_nan=True)


def check_many(steps, dtype, rounding, device):
    # Over these ranges float64 holds every product and sum exactly.
    data_exponents, table_exponents = (
        ([-9, -1, 0, 9], [-8, 0, 8]) if dtype == torch.bfloat16 else ([-7, 0, 6],) * 2
    )
    input = tie_prone((steps, 1, 8, 128), data_exponents, dtype, device)
    cos, sin = (tie_prone((steps, 1, 1, 128), table_exponents, dtype, device) for _ in range(2))

    def expected(nearest):
        return (
            torch.cat(formula(*operands(input, cos, sin), rounding, nearest), -1).to(dtype).view(torch.int16)
        )

    once = expected(lambda values: nearest_float64(values, dtype))
    actual = rope.rope_cached_fwd(input, cos, sin, 0, False, False, rounding=rounding)
    assert torch.equal(actual.view(torch.int16), once)
    assert torch.equal(in_torch(input, cos, sin, rounding).view(torch.int16), once)
    # The data would expose a wrong rule for ties, and an FMA done in fp32.
    assert not torch.equal(once, expected(lambda values: nearest_float64(values * (1 + 2**-52), dtype)))
    assert rounding == "native" or not torch.equal(once, expected(lambda x: x.float().to(dtype).double()))


@exact_modes
@pytest.mark.parametrize("dtype", NARROW_DTYPES, ids=dtype_id)
def test_against_float64(device, dtype, rounding):
    check_many(200, dtype, rounding, device)


@exact_modes
@pytest.mark.parametrize("dtype", NARROW_DTYPES, ids=dtype_id)
@pytest.mark.gpu
def test_against_float64_over_5e7_elements(dtype, rounding):
    check_many(50_000, dtype, rounding, "cuda")


@pytest.mark.parametrize("dtype", NARROW_DTYPES, ids=dtype_id)
@pytest.mark.parametrize("size", [64, 22])
def test_native_is_eager_torch_forward_and_backward(device, dtype, size):
    input, gradient = (normal(16, 2, 3, size, dtype=dtype, device=device) for _ in range(2))
    cos, sin = normal(2, 16, 1, 1, size, dtype=torch.float32, device=device)
    a, b = input.requires_grad_().chunk(2, -1)
    eager = input * cos.to(dtype) + torch.cat([-b, a], -1) * sin.to(dtype)
    ours = rope.rope_cached_fwd(input, cos, sin, 0, False, False, rounding="native")
    assert torch.equal(ours, eager)
    assert torch.equal(*(torch.autograd.grad(result, input, gradient)[0] for result in (ours, eager)))


@pytest.mark.parametrize("size", [192, 65])
def test_megatron_layout_with_fma(device, size):
    input = tie_prone((16, 1, 4, size), [-9, 0, 9], torch.bfloat16, device)
    cos, sin = (tie_prone((16, 1, 1, 64), [-8, 0], torch.bfloat16, device) for _ in range(2))
    halves = torch.cat([input[..., -64::2], input[..., -63::2]], -1)
    rotated = formula(*operands(halves, cos, sin), "fma", lambda x: nearest_float64(x, torch.bfloat16))
    expected = torch.cat([input[..., :-64].double(), *rotated], -1)
    rope.rope_cached_fwd_inplace(input, cos, sin, 2, False, True, rounding="fma")
    assert torch.equal(input.double(), expected)


@exact_modes
def test_zeros_infinities_and_nan(device, rounding):
    values = torch.tensor([0.0, -0.0, 1.5, -3.0, math.inf, -math.inf, math.nan], dtype=torch.bfloat16)
    a, b, cos, sin = torch.cartesian_prod(*[values] * 4).T.reshape(4, -1, 1, 1, 1).to(device)
    actual = rope.rope_cached_fwd(torch.cat([a, b], -1), cos, sin, 0, True, False, rounding=rounding)
    expected = torch.cat([a * cos - b * sin, a * sin + b * cos], -1)  # nothing here is inexact
    assert torch.equal(actual.isnan(), expected.isnan())
    assert torch.equal(actual.view(torch.int16)[~actual.isnan()], expected.view(torch.int16)[~actual.isnan()])
