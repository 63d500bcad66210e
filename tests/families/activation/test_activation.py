import math
from random import Random

import pytest
import torch

import jitops
from jitops.families.activation import api, reference
from jitops.families.activation.kinds import ACTIVATIONS

from support.numerics import assert_rounded, normal, poisoned, random_view, replay_in_graph

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
every_dtype = pytest.mark.parametrize(
    "dtype", [BF16, FP32, pytest.param(FP16, marks=pytest.mark.slow)], ids=["bf16", "fp32", "fp16"]
)
every_activation = pytest.mark.parametrize("name", ACTIVATIONS)

WEIGHTS = {
    "silu": torch.sigmoid,
    "gelu": torch.special.ndtr,
    "gelu_tanh": lambda x: (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2,
}


def exact(name, gate, up, limit=0.0):
    gate, up = (
        gate.double().clamp(max=limit or math.inf),
        up.double().clamp(-(limit or math.inf), limit or math.inf),
    )
    return gate * WEIGHTS[name](gate) * up


def random_shape(random):
    return *random.choice([(), (0,), (1,), (9,), (2, 3), (2, 1, 3, 2)]), random.choice(
        [0, 1, 7, 8, 40, 512, 1536, 2056]
    )


@every_dtype
@every_activation
def test_random_calls_into_out(device, dtype, name):
    random = Random(name)
    for _ in range(25):
        *leading, width = shape = random_shape(random)
        input = random_view(random, (*leading, 2 * width), dtype, device).mul_(3)
        gate, up = input.tensor_split(2, -1)
        limit = random.choice([[], [2.5]]) if name == "silu" else []
        expected, magnitude = exact(name, gate, up, *limit), (gate.double() * up).abs()
        outs = [
            poisoned(*shape, dtype=dtype, device=device),
            random_view(random, shape, dtype, device).fill_(math.nan),
            gate,
            up,
        ]
        getattr(reference, f"{name}_and_mul")(in_torch := outs[0].clone(), input, *limit)
        getattr(jitops, f"{name}_and_mul")(out := random.choice(outs), input, *limit)
        assert_rounded(out, expected, magnitude)
        assert_rounded(in_torch, expected, magnitude, fp32_ulps=32)


@every_dtype
@every_activation
def test_random_gradients(device, dtype, name):
    random = Random(name)
    for _ in range(25):
        *leading, width = shape = random_shape(random)
        limit, is_packed = random.choice([0.0, 2.5]), random.random() < 0.5
        shapes = [(*leading, 2 * width)] if is_packed else [shape, shape]
        leaves = [random_view(random, each, dtype, device).mul_(3).requires_grad_() for each in shapes]
        grad = random.choice(
            [
                random_view(random, shape, dtype, device),
                torch.ones((), dtype=dtype, device=device).expand(shape),
            ]
        )
        wide = [leaf.detach().double().requires_grad_() for leaf in leaves]
        gate, up = wide[0].tensor_split(2, -1) if is_packed else wide
        expected, actual = (
            exact(name, gate, up, limit),
            jitops.gated_activation(*leaves, activation=name, limit=limit),
        )
        assert_rounded(actual, expected, (gate * up).abs())

        magnitudes = [(grad * up).abs() * (1 + gate.abs()), (grad * gate).abs()]
        magnitudes = [torch.cat(magnitudes, -1)] if is_packed else magnitudes
        wanted = torch.autograd.grad(expected, wide, grad.double())
        in_torch = reference.gated_backward(
            grad, leaves[0], None if is_packed else leaves[1], ACTIVATIONS[name], limit
        )
        for gradients in (torch.autograd.grad(actual, leaves, grad), in_torch[: len(leaves)]):
            for got, want, magnitude in zip(gradients, wanted, magnitudes, strict=True):
                assert_rounded(got, want, magnitude, fp32_ulps=32)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
@pytest.mark.parametrize("width", [64, 65])
def test_an_fp32_input_with_a_narrow_result(device, dtype, width):
    input, out = (
        normal(5, 2 * width, dtype=FP32, device=device),
        poisoned(5, width, dtype=dtype, device=device),
    )
    jitops.silu_and_mul(out, input)
    assert_rounded(out, exact("silu", *input.chunk(2, -1)))


@every_activation
def test_extreme_gates(device, name):
    gate = torch.tensor([-3e38, -1e20, -200, 0, 200, 1e20, 3e38, math.nan], device=device, requires_grad=True)
    result = jitops.gated_activation(gate, torch.ones_like(gate), name)
    torch.testing.assert_close(result, gate.clamp(min=0), equal_nan=True)
    slopes = torch.tensor([0, 0, 0, 0.5, 1, 1, 1, math.nan], device=device)
    torch.testing.assert_close(torch.autograd.grad(result.sum(), gate)[0], slopes, equal_nan=True)
    assert jitops.gated_activation(gate, gate.flip(0), name, 7.0)[[0, -1]].isnan().all()


def block(x, up):
    out = x.new_empty(x.shape[0], x.shape[1] // 2)
    jitops.gelu_and_mul(out, x.detach())
    return jitops.gated_activation(jitops.gated_activation(x), up, "gelu_tanh") * out


def test_one_compiled_graph_takes_any_batch(device):
    torch.compiler.reset()
    compiled = torch.compile(block, fullgraph=True, dynamic=True, backend="aot_eager")
    for rows in (3, 7):
        leaves = [normal(rows, width, dtype=BF16, device=device).requires_grad_() for width in (64, 32)]
        with torch._dynamo.config.patch(error_on_recompile=True):
            results = [function(*leaves) for function in (compiled, block)]
        torch.testing.assert_close(
            *([y, *torch.autograd.grad(y.sum(), leaves)] for y in results), atol=0, rtol=0
        )


def test_torchs_own_checks_of_an_op():
    gate, up = (normal(3, 16, dtype=BF16, device="cpu").requires_grad_() for _ in range(2))
    for second in (None, up):
        torch.library.opcheck(api.gated.overload, (gate, second, 1, 0.0))


@pytest.mark.gpu
def test_in_a_graph():
    x, up = normal(300, 8192, dtype=BF16, device="cuda"), normal(300, 4096, dtype=BF16, device="cuda")
    result, graph = replay_in_graph(lambda: block(x, up))
    x.normal_()
    graph.replay()
    assert torch.equal(result, block(x, up))


@pytest.mark.gpu
def test_a_huge_input():
    input = torch.zeros(2**19 + 1, 8192, dtype=BF16, device="cuda")
    input[-1].normal_()
    result = jitops.gated_activation(input)
    gate, up = input[-1].chunk(2)
    assert_rounded(result[-1], exact("silu", gate, up))
    assert not result[:-1].any()


X = torch.zeros(4, 16, dtype=BF16)


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("input", lambda: jitops.silu_and_mul(X[:, :7].clone(), X[:, :15])),
        ("input", lambda: jitops.silu_and_mul(X[:, :8].clone(), X.double())),
        ("out", lambda: jitops.silu_and_mul(X.clone(), X)),
        ("out", lambda: jitops.gelu_and_mul(X[:, :8].float(), X)),
        ("out", lambda: jitops.gelu_and_mul(X[:, 4:12], X)),
        ("out", lambda: jitops.gelu_and_mul(X.view(8, 8)[:4], X)),
        ("out", lambda: jitops.gelu_tanh_and_mul(X[0, :8].clone().expand(4, 8), X)),
        ("limit", lambda: jitops.silu_and_mul(X[:, :8].clone(), X, -1.0)),
        ("gate", lambda: jitops.gated_activation(X[0, 0])),
        ("up", lambda: jitops.gated_activation(X, X[:2])),
        ("up", lambda: jitops.gated_activation(X, X.float())),
        ("activation", lambda: jitops.gated_activation(X, X, "relu")),
    ],
)
def test_a_bad_argument_is_named(name, call):
    with pytest.raises((ValueError, TypeError), match=rf"\b{name}\b"):
        call()
