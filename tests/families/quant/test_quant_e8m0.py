import itertools

import pytest
import torch
from jitops.ops.quant import QuantType, get_triton_quant, per_group_quant_hip

import jitops
from jitops.families.quant import api, reference

from support.numerics import assert_rounded, normal

BF16, FP8, E8M0 = torch.bfloat16, torch.float8_e4m3fn, jitops.dtypes.fp8_e8m0


@pytest.fixture(params=["kernel", "fallback"])
def _either(request, monkeypatch):
    if request.param == "fallback":
        monkeypatch.setattr(api, "dynamic_quant", reference.dynamic_quant)


def exponents_of(x, group):
    fraction, exponent = torch.frexp(
        x.double().unflatten(-1, (-1, group)).abs().amax(-1).clamp(min=1e-10) / 448
    )
    return exponent - (fraction == 0.5).int()


@pytest.mark.usefixtures("_either")
@pytest.mark.parametrize(
    ("group", "transposed"), [(32, False), (64, True), (128, False), (128, True), (48, True), (768, False)]
)
def test_scales_round_up_to_a_power_of_two(device, group, transposed):
    x = normal(7, 768, dtype=BF16, device=device) * torch.logspace(-4, 4, 7, device=device).to(BF16)[:, None]
    x[0], x[3, 0], x[3, -1] = 0, 448, 450
    codes, scales = per_group_quant_hip(x, None, FP8, group, transposed, scale_type=E8M0)
    assert scales.dtype == E8M0 and scales.shape == (7, 768 // group)
    stored, exponents = scales.view(torch.uint8).int() - 127, exponents_of(x, group)
    assert torch.equal(stored.view(-1, 7).T if transposed else stored, exponents)
    assert_rounded(codes, x.double() / exponents.double().exp2().repeat_interleave(group, 1))


@pytest.mark.usefixtures("_either")
def test_transposed_scales_of_the_first_rows_are_packed(device):
    x, num_rows = normal(7, 512, dtype=BF16, device=device) ** 3, torch.tensor([3], device=device).int()
    _, scales = per_group_quant_hip(x, None, FP8, 128, True, num_rows, scale_type=E8M0)
    assert torch.equal(
        scales.view(torch.uint8).flatten()[:12].int() - 127, exponents_of(x[:3], 128).T.flatten()
    )


def test_transposed_scales_of_groups_of_32_are_swizzled(device):
    x = normal(64, 512, dtype=BF16, device=device) ** 7
    scales = (
        per_group_quant_hip(x, None, FP8, 32, True, scale_type=E8M0)[1].view(torch.uint8).flatten().tolist()
    )
    expected = (exponents_of(x, 32) + 127).tolist()
    for row, group in itertools.product(range(64), range(16)):
        tile, r, g = row // 32 * 2 + group // 8, row % 32, group % 8
        assert (
            scales[256 * tile + 64 * (g % 4) + 4 * (r % 16) + 2 * (g // 4) + r // 16] == expected[row][group]
        )
    with pytest.raises(ValueError, match="transpose_scale"):
        per_group_quant_hip(x[:5], None, FP8, 32, True, scale_type=E8M0)


def test_another_scale_type_is_refused():
    with pytest.raises(TypeError, match="scale_type"):
        per_group_quant_hip(torch.ones(1, 128), scale_type=torch.float16)


@pytest.mark.parametrize(
    ("kind", "shape"),
    [(QuantType.per_Tensor, (1,)), (QuantType.per_Token, (3, 1)), (QuantType.per_1x128, (3, 2))],
)
def test_get_triton_quant(device, kind, shape):
    x = normal(3, 256, dtype=BF16, device=device)
    codes, scales = get_triton_quant(kind)(x, quant_dtype=FP8)
    assert scales.shape == shape
    assert_rounded(codes, x.double() / scales.repeat_interleave(256 // shape[-1], -1))
