"""AITER's further call forms of the norm."""

import pytest
import torch
from jitops.ops.rmsnorm import (
    add_rmsnorm,
    add_rmsnorm_quant,
    fused_add_rms_norm_cu,
    rms_norm_cu,
    rmsnorm_quant,
)

import jitops
from jitops.families.rmsnorm import into, quantised_forms, reference
from jitops.ops.fused_qk_rmsnorm_group_quant import (
    fused_qk_rmsnorm,
    fused_qk_rmsnorm_group_quant,
    fused_qk_rmsnorm_per_token_quant,
)
from jitops.ops.triton.fused_add_rmsnorm_pad import fused_add_rmsnorm_pad
from jitops.ops.triton.fused_fp8_quant import fused_rms_fp8_per_tensor_static_quant

from support.numerics import assert_rounded, exact_norm, normal, poisoned, replay_in_graph
from support.quantised import assert_quantised

BF16, FP32, FP8 = torch.bfloat16, torch.float32, torch.float8_e4m3fn
every_width = pytest.mark.parametrize("width", [256, 2880, 250])
with_and_without_gemma = pytest.mark.parametrize("gemma", [False, True])


@pytest.fixture(autouse=True, params=["kernel", "fallback"])
def _ops(request, monkeypatch):
    if request.param == "fallback":
        monkeypatch.setattr(into, "rmsnorm", reference.rmsnorm)
        for name in ("rmsnorm", "gemma_norm_quant", "static_norm_quant"):
            monkeypatch.setattr(quantised_forms, name, getattr(reference, name))


def inputs(width, device):
    """Rows that are part of wider ones, a residual and a weight."""
    x, residual = normal(5, 2 * width, dtype=BF16, device=device).chunk(2, -1)
    return x, residual, normal(width, dtype=BF16, device=device)


def like(x, dtype=BF16):
    return poisoned(*x.shape, dtype=dtype, device=x.device)


@every_width
@with_and_without_gemma
def test_norms_into_given_tensors(device, width, gemma):
    x, residual, weight = inputs(width, device)
    total = x.double() + residual
    into.rmsnorm(out := like(x), x, weight, 1e-5, gemma)
    assert_rounded(out, exact_norm(x, weight.double() + gemma, 1e-5))
    rms_norm_cu(out := like(x), x, weight, 1e-5)
    assert_rounded(out, exact_norm(x, weight, 1e-5))
    add_rmsnorm(out := like(x), x, residual, summed := like(x), weight, 1e-5, gemma)
    assert_rounded(out, exact_norm(total, weight.double() + gemma, 1e-5))
    assert_rounded(summed, total)
    fused_add_rms_norm_cu(x, residual, weight, 1e-5)
    assert_rounded(x, exact_norm(total, weight, 1e-5))
    assert_rounded(residual, total)


@every_width
@pytest.mark.parametrize("multiple", [0, 256, 7])
def test_padding(device, width, multiple, monkeypatch):
    x, residual, weight = inputs(width, device)
    monkeypatch.setattr(torch.Tensor, "new_empty", lambda self, shape: self.new_full(shape, torch.nan))
    out, summed = fused_add_rmsnorm_pad(x, weight, 1e-5, residual, multiple)
    assert_rounded(summed, x.double() + residual)
    for padded, h in (
        (out, x.double() + residual),
        (fused_add_rmsnorm_pad(x, weight, 1e-5, None, multiple), x),
    ):
        assert padded.shape == (5, -(-width // multiple) * multiple if multiple else width)
        assert_rounded(padded[:, :width], exact_norm(h, weight, 1e-5))
        assert not padded[:, width:].any()


@every_width
@with_and_without_gemma
@pytest.mark.parametrize("group", [0, 64])
def test_quantising_norms(device, width, gemma, group):
    x, residual, weight = inputs(width, device)
    codes, scales = like(x, FP8), poisoned(5, -(-width // (group or width)), dtype=FP32, device=device)
    rmsnorm_quant(codes, x, scales, weight, 1e-5, group, False, gemma)
    assert_quantised(codes, scales, exact_norm(x, weight.double() + gemma, 1e-5), group)
    add_rmsnorm_quant(codes, x, residual, summed := like(x), scales, weight, 1e-5, group, True, gemma)
    exact = exact_norm(x.double() + residual, weight.double() + gemma, 1e-5)
    assert_quantised(codes, scales.view(-1, 5).T, exact, group)
    assert_rounded(summed, x.double() + residual)


@pytest.mark.parametrize("width", [256, 20000, 250])
@pytest.mark.parametrize("rounds_first", [False, True])
def test_a_given_scale(device, width, rounds_first):
    (x, residual, weight), (other, _, other_weight) = inputs(width, device), inputs(64, device)
    scale, exact = torch.tensor(0.005, device=device), exact_norm(x.double() + residual, weight, 1e-5)
    codes, norm, other_norm, summed = fused_rms_fp8_per_tensor_static_quant(
        x, weight, 1e-5, scale, other, other_weight, 0.5, FP8, residual, True, rounds_first
    )
    assert_rounded(norm, exact)
    assert_rounded(codes, ((norm.double() if rounds_first else exact) / scale).clamp(-448, 448))
    assert_rounded(other_norm, exact_norm(other, other_weight, 0.5))
    assert_rounded(summed, x.double() + residual)
    codes, *absent = fused_rms_fp8_per_tensor_static_quant(x, weight, 1e-5, scale, dtype_quant=FP8)
    assert_rounded(codes, (exact_norm(x, weight, 1e-5) / scale).clamp(-448, 448))
    assert absent == [None] * 3


@with_and_without_gemma
@pytest.mark.parametrize("form", ["groups", "transposed", "column-major", "tokens", "no scale", "no type"])
def test_a_query_and_a_key(device, gemma, form):
    (q, residual, weight), (k, _, k_weight) = inputs(512, device), inputs(64, device)
    codes, norm, summed, k_out = like(q, FP8), like(q), like(q), like(k)
    scales = given = poisoned(5, 1 if form == "tokens" else 4, dtype=FP32, device=device)
    if form in ("transposed", "column-major"):
        scales = given.view(4, 5).T
        given = scales if form == "column-major" else given
    rest = q, weight, 1e-5, norm, k_out, summed, k, k_weight, 0.5, residual
    if form == "tokens":
        fused_qk_rmsnorm_per_token_quant(codes, given, *rest, gemma)
    elif form == "no type":
        fused_qk_rmsnorm(norm, None, *rest[:3], None, *rest[4:], gemma)
    else:
        outputs = (None, None) if form == "no scale" else (codes, given)
        fused_qk_rmsnorm_group_quant(*outputs, *rest, 128, form != "groups", gemma)
    exact = exact_norm(q.double() + residual, weight.double() + gemma, 1e-5)
    assert_rounded(norm, exact)
    assert_rounded(summed, q.double() + residual)
    assert_rounded(k_out, exact_norm(k, k_weight.double() + gemma, 0.5))
    if not form.startswith("no"):
        assert_quantised(codes, scales, exact, 512 // scales.shape[1])


@pytest.mark.gpu
def test_a_graph_follows_the_given_scale():
    (x, _, weight), scale = inputs(256, "cuda"), torch.ones(1, device="cuda")
    results, graph = replay_in_graph(
        lambda: fused_rms_fp8_per_tensor_static_quant(x, weight, 1e-5, scale, dtype_quant=FP8)
    )
    scale.fill_(0.125)
    graph.replay()
    assert_rounded(results[0], exact_norm(x, weight, 1e-5) * 8)


X, W, ONE = torch.zeros(2, 128, dtype=BF16), torch.zeros(128, dtype=BF16), torch.ones(1)
CODES, SCALES = X.to(FP8), torch.ones(2, 1)


@pytest.mark.parametrize("_ops", ["kernel"], indirect=True)
@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("res", lambda: fused_add_rmsnorm_pad(X, W, 0.1, X[:1])),
        ("x_pad_to_multiple", lambda: fused_add_rmsnorm_pad(X, W, 0.1, None, 2.5)),
        ("residual_in", lambda: fused_add_rms_norm_cu(X, X, W, 0.1)),
        ("scale", lambda: rmsnorm_quant(CODES, X, ONE, W, 0.1)),
        ("inp1_scale", lambda: fused_rms_fp8_per_tensor_static_quant(X, W, 0.1, SCALES)),
        ("inp1_weight", lambda: fused_rms_fp8_per_tensor_static_quant(X, W[:5], 0.1, ONE)),
        ("dtype_quant", lambda: fused_rms_fp8_per_tensor_static_quant(X, W, 0.1, ONE, dtype_quant=BF16)),
        ("q", lambda: fused_qk_rmsnorm_group_quant(CODES, SCALES)),
        ("q_out_unquantized", lambda: fused_qk_rmsnorm_group_quant(CODES, None, X, W)),
        ("q_out_scale", lambda: fused_qk_rmsnorm_group_quant(CODES, ONE, X, W)),
        ("q_res_out", lambda: fused_qk_rmsnorm_group_quant(CODES, SCALES, X, W, q_residual=X)),
        ("group_size", lambda: fused_qk_rmsnorm_group_quant(CODES, SCALES, X, W, group_size=0)),
        ("k_out", lambda: fused_qk_rmsnorm_group_quant(CODES, SCALES, X, W, k=X, k_weight=W)),
        (
            "k_weight",
            lambda: fused_qk_rmsnorm_group_quant(CODES, SCALES, X, W, k=X, k_weight=W[:5], k_out=X.clone()),
        ),
    ],
)
def test_a_bad_argument_is_named(name, call):
    with pytest.raises((ValueError, TypeError), match=rf"\b{name}\b"):
        call()


@pytest.mark.parametrize("_ops", ["kernel"], indirect=True)
def test_power_of_two_scales(device):
    x, _, weight = inputs(256, device)
    codes, scales = like(x, FP8), torch.zeros(5, 8, dtype=torch.uint8, device=device)
    rmsnorm_quant(codes, x, scales.view(jitops.dtypes.fp8_e8m0), weight, 1e-5, 32)
    exact = exact_norm(x, weight, 1e-5).view(5, 8, 32)
    exponents = (exact.abs().amax(-1) / 448).log2().ceil()
    assert torch.equal(scales.double() - 127, exponents)
    assert_rounded(codes.view(5, 8, 32), exact / exponents.exp2()[..., None])
