import random

import pytest
import torch

import jitops
from jitops.families.rmsnorm.api import rmsnorm2d_fwd_with_add_dynamicquant, rmsnorm2d_fwd_with_dynamicquant
from jitops.families.rmsnorm.quantised import norm_quant
from jitops.ops.triton.fused_fp8_quant import fused_rms_fp8_group_quant

from support.numerics import (
    FLOAT_DTYPES,
    assert_rounded,
    dtype_id,
    exact_norm,
    normal,
    random_view,
    replay_in_graph,
)
from support.quantised import (
    CODE_DTYPES,
    assert_quantised,
    assert_within_vllms_bound,
    poisoned_outputs,
    same_bits,
    unshuffled,
)

EPSILON = 1e-5
FP8 = torch.float8_e4m3fn


def inputs(rows, width, device, dtype=torch.bfloat16):
    return [normal(*shape, dtype=dtype, device=device) for shape in ((rows, width), (rows, width), (width,))]


def check_both(input, residual, weight, code, group, shuffled=False):
    def check(exact):
        assert_quantised(
            out, unshuffled(scales) if shuffled else scales, exact_norm(exact, weight, EPSILON), group
        )

    out, scales = poisoned_outputs(input.shape, group, code, input.device)
    rmsnorm2d_fwd_with_dynamicquant(out, input, scales, weight, EPSILON, 0, group, shuffled)
    check(input)
    out, scales = poisoned_outputs(input.shape, group, code, input.device)
    exact, rounded = input.double() + residual.double(), (input.float() + residual.float()).to(input.dtype)
    rmsnorm2d_fwd_with_add_dynamicquant(
        out, input, residual, residual, scales, weight, EPSILON, 0, group, shuffled
    )
    check(exact)
    assert torch.equal(residual, rounded)


@pytest.mark.parametrize("code", CODE_DTYPES, ids=dtype_id)
@pytest.mark.parametrize("dtype", FLOAT_DTYPES, ids=dtype_id)
def test_every_pair_of_types(device, dtype, code):
    for group in (0, 128):
        input, residual, weight = inputs(9, 1024, device, dtype)
        input[2] = residual[2] = 0
        check_both(input, residual, weight, code, group)


@pytest.mark.parametrize("group", [0, 128])
@pytest.mark.parametrize("width", [1, 8, 111, 136, 3584, 16392, 65536])
def test_widths(device, width, group):
    check_both(*inputs(19 if width < 1024 else 2, width, device), FP8, group)


@pytest.mark.parametrize(
    ("dtype", "weight_dtype"),
    [(torch.bfloat16, torch.float32), (torch.float32, torch.bfloat16), (torch.bfloat16, torch.float16)],
    ids=dtype_id,
)
@pytest.mark.parametrize("width", [111, 1024, 16392])
def test_a_weight_of_another_dtype(device, dtype, weight_dtype, width):
    input, residual, _ = inputs(2, width, device, dtype)
    weight = normal(width, dtype=weight_dtype, device=device)
    for group in (0, 128):
        check_both(input, residual, weight, FP8, group)
    quantised, *norms, _ = fused_rms_fp8_group_quant(
        input, weight, EPSILON, residual, weight, EPSILON, 128, FP8, None, True
    )
    assert_quantised(*quantised, exact_norm(input, weight, EPSILON), 128)
    for norm, rows in zip(norms, (input, residual), strict=True):
        assert_rounded(norm, exact_norm(rows, weight, EPSILON))


@pytest.mark.gpu
@pytest.mark.parametrize("code", CODE_DTYPES, ids=dtype_id)
@pytest.mark.parametrize("dtype", FLOAT_DTYPES[:2], ids=dtype_id)
def test_an_fp32_weight_with_every_pair_of_types(dtype, code):
    check_both(*inputs(700, 7168, "cuda", dtype)[:2], torch.randn(7168, device="cuda"), code, 128)


@pytest.mark.parametrize("weight_dtype", [torch.float32, torch.float16], ids=dtype_id)
def test_a_weight_of_another_dtype_compiles(device, weight_dtype):
    x, residual, _ = inputs(6, 256, device)
    weight = normal(256, dtype=weight_dtype, device=device)
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    assert all(map(same_bits, compiled(x, residual.clone(), weight), layer(x, residual, weight)))


@pytest.mark.gpu
@pytest.mark.parametrize("group", [0, 128])
def test_many_rows(group):
    check_both(*inputs(700, 7168, "cuda"), FP8, group)


@pytest.mark.gpu
def test_more_than_2_to_the_31_elements():
    input = torch.randn(2**18 + 8, 8192, dtype=torch.bfloat16, device="cuda")
    (codes, scales), *_ = fused_rms_fp8_group_quant(input, input[0], EPSILON)
    assert_quantised(codes[-9:], scales[-9:], exact_norm(input[-9:], input[0], EPSILON), 128)


@pytest.mark.parametrize("seed", range(25))
def test_any_strides_and_groups(device, seed):
    rng = random.Random(seed)
    shape = [*(rng.randint(1, 3) for _ in range(rng.randint(0, 4))), rng.choice([7, 64, 272, 1040])]
    views = [random_view(rng, sizes, torch.bfloat16, device) for sizes in (shape, shape, shape[-1:])]
    check_both(*views, FP8, rng.choice([0, 8, 32, 48, 128, 512]), rng.random() < 0.5)


def test_model_sensitive_rounding_and_no_rows(device):
    input, residual, weight = inputs(8, 512, device)
    out, scales = poisoned_outputs(input.shape, 0, FP8, device)
    rmsnorm2d_fwd_with_add_dynamicquant(out, input, residual, residual, scales, weight, EPSILON, 1)
    assert_quantised(
        out, scales, jitops.rms_norm(residual, torch.ones_like(weight), EPSILON).double() * weight
    )
    assert fused_rms_fp8_group_quant(input[:0], weight, EPSILON)[0][1].shape == (0, 4)


@pytest.mark.parametrize("width", [512, 200, 77])
def test_every_output_of_the_group_entry_point(device, width):
    input, residual, weight = inputs(5, width, device)
    other, _, other_weight = inputs(5, 64, device)
    exact = exact_norm(input.double() + residual.double(), weight, EPSILON)
    for transposed, strided in [(False, False), (False, True), (True, False), (True, True)]:
        (codes, scales), norm1, norm2, total = fused_rms_fp8_group_quant(
            input, weight, EPSILON, other, other_weight, 0.5, 64, FP8, residual, True, transposed, strided
        )
        assert scales.stride() == ((1, 5) if transposed and strided else (scales.shape[1], 1))
        assert_quantised(codes, unshuffled(scales) if transposed and not strided else scales, exact, 64)
        assert_rounded(norm1, exact)
        assert_rounded(norm2, exact_norm(other, other_weight, 0.5))
        assert torch.equal(total, input + residual)
    assert fused_rms_fp8_group_quant(input, weight, EPSILON)[1:] == (None, None, None)


@pytest.mark.parametrize(
    ("shape", "dtype", "group", "add", "bound"),
    [
        *(((32, 512), torch.bfloat16, group, False, (0.05, 0.5)) for group in (512, 128)),
        *(((16, 256), torch.bfloat16, group, True, (0.05, 0.5)) for group in (256, 128)),
        ((32, 4096), torch.bfloat16, 4096, False, (0.05, 0.5)),
        *(((16, 512), dtype, 128, False, (0.1, 1.0)) for dtype in FLOAT_DTYPES[:2]),
    ],
)
def test_vllms_bounds_against_sequential_ops(device, shape, dtype, group, add, bound):
    input, residual, weight = inputs(*shape, device, dtype)
    options = {"group_size": group, "res1": residual if add else None}
    fused, _, _, total = fused_rms_fp8_group_quant(input, weight, EPSILON, **options)
    norm = jitops.rms_norm(input + residual if add else input, weight, EPSILON)
    assert_within_vllms_bound(
        fused, jitops.per_group_quant_hip(norm, None, fused[0].dtype, group), group, *bound
    )
    assert not add or torch.equal(total, input + residual)


def test_bad_arguments_name_their_cause(device):
    x, _, w = inputs(4, 256, device)
    out, scales = poisoned_outputs(x.shape, 0, FP8, device)
    norm = rmsnorm2d_fwd_with_dynamicquant
    for exception, message, call in [
        (ValueError, r"yscale must have shape \[4, 2\]", lambda: norm(out, x, scales, w, EPSILON, 0, 128)),
        (ValueError, "group_size must not be negative", lambda: norm(out, x, scales, w, EPSILON, 0, -1)),
        (ValueError, "out has shape", lambda: norm(out[:2], x, scales, w, EPSILON)),
        (TypeError, "CODE=float8_e5m2", lambda: norm(out.to(torch.float8_e5m2), x, scales, w, EPSILON)),
        (ValueError, "inp2 needs inp2_weight", lambda: fused_rms_fp8_group_quant(x, w, EPSILON, x)),
    ]:
        with pytest.raises(exception, match=message):
            call()


def layer(x, residual, weight):
    out, scales = torch.empty_like(x, dtype=FP8), x.new_empty(len(x), 1, dtype=torch.float32)
    rmsnorm2d_fwd_with_add_dynamicquant(out, x, residual, residual, scales, weight, EPSILON)
    grouped, *rest = fused_rms_fp8_group_quant(
        x, weight, EPSILON, x, weight, EPSILON, 128, None, residual, True, True, True
    )
    return [out, scales, *grouped, *rest]


def test_opcheck_and_compile(device):
    x, residual, weight = inputs(6, 256, device)
    out, scales = torch.zeros_like(x, dtype=torch.int8), torch.ones(6, 2, device=device)
    for optional in ((None, x, None, None), (x.clone(), x, residual, x.clone())):
        torch.library.opcheck(norm_quant.overload, (out, scales, *optional, weight, EPSILON, 0, 128, False))
    compiled = torch.compile(layer, fullgraph=True)
    for rows in (6, 3):
        eager, traced = ([x[:rows], residual[:rows].clone(), weight] for _ in range(2))
        assert all(map(same_bits, [*compiled(*traced), *traced], [*layer(*eager), *eager]))


@pytest.mark.gpu
def test_cuda_graph():
    x, residual, weight = inputs(300, 256, "cuda")
    results, graph = replay_in_graph(lambda: layer(x, residual.clone(), weight))
    x.normal_()
    graph.replay()
    assert all(map(same_bits, results, layer(x, residual.clone(), weight)))
