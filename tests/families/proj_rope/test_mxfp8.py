import math
import random

import pytest
import torch

import jitops
from jitops.families.proj_rope import reference_mxfp8 as reference

from support.mxfp8 import assert_quantized, assert_same_values, awkward, exact_dequantize, power_of_two
from support.numerics import FLOAT_DTYPES, dtype_id, normal, random_view

float_dtypes = pytest.mark.parametrize("dtype", FLOAT_DTYPES, ids=dtype_id)
implementations = pytest.mark.parametrize("ops", [jitops, reference], ids=["kernel", "reference"])


def shifted(tensor):
    """A contiguous copy at an address that is not aligned."""
    return tensor.new_empty(tensor.numel() + 1)[1:].view(tensor.shape).copy_(tensor)


def test_known_blocks(device):
    firsts = [[448, 1, -17], [450, 1, 2**-9], [0, -0.0, 0], [math.inf, 2.0**127, 1], [math.nan, 7, 0]]
    input = torch.nn.functional.pad(torch.tensor(firsts, device=device), (0, 29))
    codes, scales = jitops.quantize_mxfp8(input)
    assert scales.flatten().tolist() == [127, 128, 0, 254, 121]
    expected = [[0x7E, 0x38, 0xD8], [0x76, 0x30, 0], [0, 0x80, 0], [0x7E, 0x38, 0], [0x7F, 0x7E, 0]]
    assert codes.view(torch.uint8)[:, :3].tolist() == expected


@implementations
@float_dtypes
@pytest.mark.parametrize("dim", [0, 1])
def test_awkward_values(ops, dtype, dim, device):
    input = awkward(192, 288, device=device).to(dtype)
    for tensor in (input, shifted(input)):
        assert_quantized(*ops.quantize_mxfp8(tensor, dim), input, dim)


@implementations
@pytest.mark.parametrize("dim", [0, 1])
def test_fp32_maxima_around_every_boundary(ops, dim, device):
    boundaries = (448 * power_of_two(torch.arange(-136, 120, device=device))).float()
    maxima = (boundaries.view(torch.int32)[:, None] + torch.arange(-3, 5, device=device)).int()
    maxima = maxima.view(torch.float32).flatten()
    input = maxima[:, None] * (2 * torch.rand(len(maxima), 32, device=device) - 1)
    input[range(len(maxima)), torch.randint(32, maxima.shape)] = -maxima
    input = input.movedim(1, dim)
    assert_quantized(*ops.quantize_mxfp8(input, dim), input, dim)


@pytest.mark.parametrize("dtype", FLOAT_DTYPES[:2], ids=dtype_id)
def test_every_bit_pattern(dtype, device):
    patterns = torch.arange(-(2**15), 2**15, device=device).short()
    for input in (patterns, patterns[torch.randperm(len(patterns))]):
        assert_quantized(*jitops.quantize_mxfp8(input.view(dtype)), input.view(dtype), 0)


@implementations
@float_dtypes
@pytest.mark.parametrize("dim", [0, 1])
def test_every_code_under_every_scale(ops, dtype, dim, device):
    every = torch.arange(256, device=device).byte()
    codes = every.repeat(256, 1).movedim(1, dim).contiguous().view(torch.float8_e4m3fn)
    scales = every[:, None].repeat(1, 8).movedim(1, dim)
    expected = exact_dequantize(codes, scales, dim).to(dtype)
    for tensor in (codes, shifted(codes)):
        assert_same_values(ops.dequantize_mxfp8(tensor, scales, dim, dtype), expected)


@pytest.mark.parametrize("seed", range(25))
def test_any_shape_and_layout(seed, device):
    choose = random.Random(seed)
    shape = [choose.choice([0, 1, 1, 2, 3, 5, 8, 8, 24, 72]) for _ in range(choose.randint(1, 3))]
    dim, dtype = choose.randrange(-len(shape), len(shape)), choose.choice(FLOAT_DTYPES)
    shape[dim] = choose.choice([32, 96])
    input = random_view(choose, shape, dtype, device)
    codes, scales = jitops.quantize_mxfp8(input, dim)
    assert_quantized(codes, scales, input, dim)
    values = jitops.dequantize_mxfp8(codes, scales, dim, dtype)
    assert_same_values(values, exact_dequantize(codes, scales, dim).to(dtype))


@pytest.mark.gpu
@pytest.mark.parametrize("dim", [0, 1])
def test_huge_offsets(dim):
    input = torch.zeros(2**16 + 32, 2**16, dtype=torch.bfloat16, device="cuda")
    input[-32:] = normal(32, 2**16, dtype=input.dtype, device="cuda")
    codes, scales = jitops.quantize_mxfp8(input, dim)
    last = codes[-32:], scales[-32 if dim else -1 :]
    assert_quantized(*last, input[-32:], dim)
    del input
    values = jitops.dequantize_mxfp8(codes, scales, dim)
    assert_same_values(values[-32:], exact_dequantize(*last, dim).bfloat16())


def test_compiles_whole(device):
    def there_and_back(input):
        return jitops.dequantize_mxfp8(*jitops.quantize_mxfp8(input, 0), 0, torch.float32)

    compiled = torch.compile(there_and_back, fullgraph=True, backend="aot_eager", dynamic=True)
    for rows in (64, 96):
        input = normal(rows, 40, dtype=torch.bfloat16, device=device)
        assert torch.equal(compiled(input), there_and_back(input))


CODES, SCALES = torch.zeros(2, 64).to(torch.float8_e4m3fn), torch.zeros(2, 2).byte()


@pytest.mark.parametrize(
    ("op", "arguments", "error", "message"),
    [
        ("quantize", [torch.zeros(2, 48)], ValueError, "dimension -1 must be a multiple of 32"),
        ("quantize", [torch.zeros(2, 32), 2], ValueError, "no dimension 2"),
        ("quantize", [torch.zeros(())], ValueError, "no dimension -1"),
        ("quantize", [torch.zeros(32).double()], TypeError, "input must be bfloat16, float16 or float32"),
        ("quantize", [None], TypeError, "input must be a torch.Tensor"),
        ("quantize", [torch.zeros(32), 0.0], TypeError, "dim must be an integer"),
        ("dequantize", [CODES.view(torch.float8_e4m3fnuz), SCALES], TypeError, "codes must be float8_e4m3fn"),
        ("dequantize", [CODES, SCALES.float()], TypeError, "scales must be uint8"),
        ("dequantize", [CODES, SCALES[:1]], ValueError, r"scales has shape \[1, 2\], but must have \[2, 2\]"),
        ("dequantize", [CODES, SCALES, -1, torch.int8], TypeError, "dtype must be bfloat16"),
    ],
)
def test_refusals(op, arguments, error, message):
    with pytest.raises(error, match=message):
        getattr(jitops, f"{op}_mxfp8")(*arguments)
