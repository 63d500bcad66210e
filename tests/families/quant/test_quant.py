import random

import pytest
import torch
import torch.nn.functional as F

import jitops
from jitops.families.quant import reference
from jitops.families.quant.api import dynamic_quant
from jitops.ops.triton.activation import act_mul_and_fp8_group_quant

from support.numerics import FLOAT_DTYPES, dtype_id, normal, poisoned, random_view, replay_in_graph
from support.quantised import (
    CODE_DTYPES,
    LARGEST,
    assert_nearest_codes,
    assert_quantised,
    assert_within_vllms_bound,
    poisoned_outputs,
    same_bits,
    unshuffled,
)

FP8 = torch.float8_e4m3fn
every_code = pytest.mark.parametrize("code", CODE_DTYPES, ids=dtype_id)
ACTIVATIONS = {"silu": F.silu, "gelu": F.gelu, "gelu_tanh": lambda x: F.gelu(x, approximate="tanh")}


def varied(*shape, device, dtype=torch.bfloat16):
    """Rows of very different sizes, so that a scale in the wrong place shows."""
    return (torch.randn(shape, device=device) * 4 ** torch.randn(*shape[:-1], 1, device=device)).to(dtype)


@every_code
@pytest.mark.parametrize("dtype", FLOAT_DTYPES, ids=dtype_id)
def test_every_pair_of_types_agrees_bit_for_bit_with_the_formula(device, dtype, code):
    input = varied(9, 1024, dtype=dtype, device=device)
    input[3] = 0
    for group in (0, 128):
        outputs, expected = (poisoned_outputs(input.shape, group, code, device) for _ in range(2))
        dynamic_quant(outputs[0], input, outputs[1], group, False, 0, None, None, 1)
        assert_quantised(*outputs, input.double(), group)
        reference.dynamic_quant(expected[0], input, expected[1], group, False, 0, None, None, 1)
        assert all(map(same_bits, outputs, expected))


@pytest.mark.parametrize("width", [1, 8, 24, 111, 128, 3584, 16392, 32776, 65536])
def test_per_token_and_group_widths(device, width):
    input = varied(19 if width < 1024 else 3, width, device=device)
    out, scales = poisoned_outputs(input.shape, 0, FP8, device)
    jitops.dynamic_per_token_scaled_quant(out, input, scales)
    assert_quantised(out, scales, input.double())
    assert_quantised(
        *jitops.get_hip_quant(jitops.QuantType.per_1x128)(input, quant_dtype=FP8), input.double(), 128
    )


@pytest.mark.parametrize("seed", range(30))
def test_any_strides_and_groups(device, seed):
    rng = random.Random(seed)
    shape = [*(rng.randint(1, 3) for _ in range(rng.randint(0, 4))), rng.choice([7, 64, 272, 1040])]
    input = random_view(rng, shape, torch.bfloat16, device)
    group, shuffled = rng.choice([1, 8, 32, 48, 128, 256, 512]), rng.random() < 0.5
    codes, scales = jitops.per_group_quant_hip(input, None, rng.choice([FP8, torch.int8]), group, shuffled)
    assert scales.is_contiguous()
    assert_quantised(codes, unshuffled(scales) if shuffled else scales, input.double(), group)

    out = random_view(rng, shape, torch.int8, device)
    scales = random_view(rng, [*shape[:-1], 1], torch.float32, device)
    jitops.dynamic_per_token_scaled_quant(out, input, scales)
    assert_quantised(out, scales, input.double())
    jitops.dynamic_per_tensor_quant(out, input, scale := poisoned(1, dtype=torch.float32, device=device))
    assert_quantised(out.flatten(), scale, input.double().flatten())


@every_code
@pytest.mark.parametrize("shape", [(70, 4104), (5, 111)], ids=str)
def test_per_tensor(device, code, shape):
    input = varied(*shape, device=device)
    quantise = jitops.get_hip_quant(jitops.QuantType.per_Tensor)
    codes, scale = quantise(input, quant_dtype=code)
    assert_quantised(codes.flatten(), scale, input.double().flatten())
    given = scale / 7  # so that some values saturate
    codes, returned = quantise(input, given, code)
    assert_nearest_codes(codes, input.double() / given.double())
    assert codes.double().abs().max() >= LARGEST[code] and torch.equal(returned, scale / 7)


def test_int8_rounds_ties_to_even(device):
    input = torch.tensor([0.5, 1.5, 2.5, -0.5, -1.5, 126.5, 200, -200], device=device)
    jitops.static_per_tensor_quant(
        out := torch.empty_like(input, dtype=torch.int8), input, torch.ones(1, device=device)
    )
    assert out.tolist() == [0, 2, 2, 0, -2, 126, 127, -128]


def test_zero_empty_and_nan_inputs(device):
    zeros = torch.zeros(3, 256, dtype=torch.bfloat16, device=device)
    for kind in (jitops.QuantType.per_Tensor, jitops.QuantType.per_Token, jitops.QuantType.per_1x128):
        quantise = jitops.get_hip_quant(kind)
        codes, scales = quantise(zeros, quant_dtype=FP8)
        assert not codes.float().any() and (scales > 0).all() and (1 / scales).isfinite().all()
        assert quantise(zeros[:0], quant_dtype=FP8)[0].shape == (0, 256)
        tainted = zeros + 1
        tainted[1, 5] = float("nan")
        assert torch.equal(quantise(tainted, quant_dtype=FP8)[0].float().isnan(), tainted.isnan())
    assert jitops.get_hip_quant(jitops.QuantType.No)(zeros) == (zeros, None)


@pytest.mark.parametrize(
    "implementation", [dynamic_quant, reference.dynamic_quant], ids=["kernel", "reference"]
)
@pytest.mark.parametrize(
    ("width", "group", "shuffled"), [(512, 0, False), (512, 128, False), (512, 128, True), (111, 50, True)]
)
@pytest.mark.parametrize("limit", [-1, 0, 2, 2**30])
def test_a_row_limit_and_an_amax_ceiling_on_the_device(device, implementation, width, group, shuffled, limit):
    input = varied(3, 4, width, device=device).transpose(0, 1)
    out, scales = poisoned_outputs(input.shape, group, FP8, device)
    ceiling, num_rows = (
        torch.tensor([2.0], device=device),
        torch.tensor([limit], dtype=torch.int32, device=device),
    )
    implementation(out, input, scales, group, shuffled, 0, ceiling, num_rows, 4)
    out, scales, exact = (t.flatten(0, 1) for t in (out, scales, input.double()))
    written = min(max(limit * 4, 0), len(out))
    # As in AITER, the scales lie as they would if the input had no other rows.
    used = unshuffled(scales[:written]) if shuffled else scales[:written]
    assert_quantised(out[:written], used, exact[:written], group, amax_ceiling=2)
    assert out[written:].float().isnan().all() and scales[written:].isnan().all()


def test_a_row_limit_is_the_column_stride_of_transposed_scales(device):
    x, num_rows = varied(40, 1024, device=device), torch.tensor([7], dtype=torch.int32, device=device)
    codes, scales = jitops.per_group_quant_hip(x, None, FP8, 128, True, num_rows, 3)
    assert_quantised(codes[:21], scales.as_strided((21, 8), (1, 21)), x[:21].double(), 128)
    codes, scales = poisoned_outputs((40, 512), 128, FP8, device)
    dynamic_quant(codes, x, scales, 128, True, 1, None, num_rows, 3)
    exact = F.silu(x[:21, :512].double()) * x[:21, 512:]
    assert_quantised(codes[:21], scales.as_strided((21, 4), (1, 21)), exact, 128)


def test_an_input_viewed_as_groups(device):
    input = varied(6, 512, device=device)
    out, scales = poisoned_outputs(input.shape, 128, FP8, device)
    jitops.dynamic_per_token_scaled_quant(out, input.view(-1, 128), scales, shuffle_scale=True)
    assert_quantised(out, unshuffled(scales), input.double(), 128)


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize(("width", "group"), [(256, 128), (2952, 128), (111, 32), (512, 512)])
def test_activation_and_multiply(device, activation, width, group):
    x = normal(7, 2 * width, dtype=torch.bfloat16, device=device) * 2
    x[0, :2] = torch.tensor([-3e4, 3e4])
    codes, scales = act_mul_and_fp8_group_quant(x, activation, group, FP8)
    assert_quantised(
        codes, scales, ACTIVATIONS[activation](x[:, :width].double()) * x[:, width:].double(), group
    )


def test_vllms_bound_for_silu(device):
    x = normal(32, 512, dtype=torch.bfloat16, device=device)
    sequential = jitops.per_group_quant_hip(F.silu(x[:, :256]) * x[:, 256:], quant_dtype=jitops.dtypes.fp8)
    assert_within_vllms_bound(act_mul_and_fp8_group_quant(x, "silu", 128), sequential, 128, 0.1, 1.0)


def test_the_fp8_type_of_gfx942(monkeypatch):
    assert jitops.fp8_dtype("cpu") == FP8
    monkeypatch.setattr(torch.version, "hip", "7.0")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    for arch, dtype in [("gfx942:sramecc+:xnack-", torch.float8_e4m3fnuz), ("gfx950:sramecc+:xnack-", FP8)]:
        monkeypatch.setattr(
            torch.cuda,
            "get_device_properties",
            lambda _, arch=arch: type("Properties", (), {"gcnArchName": arch}),
        )
        assert jitops.fp8_dtype("cuda:1") == jitops.dtypes.fp8 == dtype


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [300, 2**18 + 8])
def test_many_rows_up_to_more_than_2_to_the_31_elements(rows):
    input = torch.randn(rows, 8192, dtype=torch.bfloat16, device="cuda")
    input[-1, -1] = 50
    for group in (128, 8192):
        codes, scales = jitops.per_group_quant_hip(input, None, FP8, group)
        assert_quantised(codes[-9:], scales[-9:], input[-9:].double(), group)
    codes, scale = jitops.per_tensor_quant_hip(input, None, FP8)
    assert_quantised(codes[-9:].flatten(), scale, input[-9:].double().flatten())


def test_bad_arguments_name_their_cause(device):
    x = varied(4, 256, device=device)
    out, scales = poisoned_outputs(x.shape, 0, FP8, device)
    per_token = jitops.dynamic_per_token_scaled_quant
    for exception, message, call in [
        (ValueError, r"scales must have shape \[4, 1\]", lambda: per_token(out, x, scales[:3])),
        (TypeError, "scales must be float32", lambda: per_token(out, x, scales.half())),
        (TypeError, "does not support DTYPE=bfloat16,CODE=bfloat16", lambda: per_token(x.clone(), x, scales)),
        (ValueError, "out has shape", lambda: per_token(out[:, :100], x, scales)),
        (ValueError, "scales is an expanded view", lambda: per_token(out, x, scales[:1].expand(4, 1))),
        (TypeError, "num_rows must be int32", lambda: per_token(out, x, scales, num_rows=scales[0])),
        (
            ValueError,
            "scale_ub must hold one value",
            lambda: per_token(out, x, scales, scale_ub=scales.clone()),
        ),
        (ValueError, "scale must hold one value", lambda: jitops.static_per_tensor_quant(out, x, scales)),
        (ValueError, "group_size must be positive", lambda: jitops.per_group_quant_hip(x, group_size=0)),
        (TypeError, "x must be a torch.Tensor", lambda: jitops.per_token_quant_hip([1.0])),
        (ValueError, "must be even", lambda: act_mul_and_fp8_group_quant(x[:, :255], "silu", 128)),
        (ValueError, "must be one of silu", lambda: act_mul_and_fp8_group_quant(x, "relu", 128)),
        (NotImplementedError, "per tensor only", lambda: jitops.per_token_quant_hip(x, scales)),
        (NotImplementedError, "per_1x32", lambda: jitops.get_hip_quant(jitops.QuantType.per_1x32)),
    ]:
        with pytest.raises(exception, match=message):
            call()


def everything(x):
    kinds = (jitops.QuantType.per_Tensor, jitops.QuantType.per_Token, jitops.QuantType.per_1x128)
    results = [jitops.get_hip_quant(kind)(x, quant_dtype=FP8) for kind in kinds]
    results += [
        jitops.per_tensor_quant_hip(x, results[0][1] * 2, FP8),
        act_mul_and_fp8_group_quant(x, "gelu", 64),
    ]
    out, scales = torch.empty_like(x, dtype=FP8), x.new_empty(len(x), 2, dtype=torch.float32)
    jitops.dynamic_per_token_scaled_quant(out, x.view(-1, 128), scales, shuffle_scale=True)
    return [out, scales, *(tensor for pair in results for tensor in pair)]


def test_opcheck_and_compile(device):
    x = varied(6, 256, device=device)
    # opcheck's schema test cannot compare fp8 tensors; the tests above show what is written to those.
    out, scales = torch.zeros_like(x, dtype=torch.int8), torch.ones(6, 2, device=device)
    torch.library.opcheck(dynamic_quant.overload, (out, x, scales, 128, True, 0, None, None, 1))
    for per_tensor in (jitops.static_per_tensor_quant, jitops.dynamic_per_tensor_quant):
        torch.library.opcheck(per_tensor.overload, (out, x, torch.ones(1, device=device)))
    compiled = torch.compile(everything, fullgraph=True)
    for rows in (6, 3):
        assert all(map(same_bits, compiled(x[:rows]), everything(x[:rows])))


@pytest.mark.gpu
def test_cuda_graph():
    x = varied(300, 256, device="cuda")
    results, graph = replay_in_graph(lambda: everything(x))
    x.normal_(std=0.01)
    graph.replay()
    assert all(map(same_bits, results, everything(x)))
