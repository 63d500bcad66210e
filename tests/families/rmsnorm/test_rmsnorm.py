import contextlib
import itertools
import random
from functools import partial

import pytest
import torch

import jitops
from jitops.families.rmsnorm import reference

from support import numerics
from support.numerics import (
    FLOAT_DTYPES,
    assert_rounded,
    dtype_id,
    normal,
    poisoned,
    random_view,
    replay_in_graph,
    ulp,
)

EPSILON = 1e-5
# Each kernel's edges: sub-wave rows, one to four vectors a thread, streamed rows and odd widths.
WIDTHS = [1, 8, 24, 111, 128, 264, 1024, 3584, 8192, 8200, 16392, 32768, 32776, 65536]
every_dtype = pytest.mark.parametrize("dtype", FLOAT_DTYPES, ids=dtype_id)


exact_norm = partial(numerics.exact_norm, epsilon=EPSILON)


def add_norm(input, residual, weight, **options):
    out, total = (poisoned(*input.shape, dtype=input.dtype, device=input.device) for _ in range(2))
    jitops.rmsnorm2d_fwd_with_add(out, input, residual, total, weight, EPSILON, **options)
    return out, total


@every_dtype
@pytest.mark.parametrize("width", WIDTHS)
def test_widths(device, dtype, width):
    rows = 19 if width < 1024 else 3
    input, residual = (normal(rows, width, dtype=dtype, device=device) for _ in range(2))
    weight = normal(width, dtype=dtype, device=device)
    assert_rounded(jitops.rms_norm(input, weight, EPSILON), exact_norm(input, weight))
    out, total = add_norm(input, residual, weight)
    assert torch.equal(total, (input.float() + residual.float()).to(dtype))
    assert_rounded(out, exact_norm(input.double() + residual.double(), weight))


@pytest.mark.parametrize("width", [1024, 2048, 8192, 12288])
@pytest.mark.parametrize("rows", [150, 700, 3000])
@pytest.mark.gpu
def test_row_counts_that_choose_other_kernels(rows, width):
    input, residual = (normal(rows, width, dtype=torch.bfloat16, device="cuda") for _ in range(2))
    assert_rounded(jitops.rms_norm(input, input[0], EPSILON), exact_norm(input, input[0]))
    assert_rounded(
        add_norm(input, residual, input[0])[0], exact_norm(input.double() + residual.double(), input[0])
    )


@pytest.mark.parametrize("seed", range(40))
def test_any_strides_touch_only_their_own_elements(device, seed):
    rng = random.Random(seed)
    dtype = rng.choice(FLOAT_DTYPES)
    shape = [*(rng.randint(1, 3) for _ in range(rng.randint(0, 5))), rng.choice([1, 7, 16, 64, 272])]
    input, residual, out, total = (random_view(rng, shape, dtype, device) for _ in range(4))
    weight = random_view(rng, shape[-1:], dtype, device)
    out.fill_(float("nan"))
    surroundings = out._base.clone()
    jitops.rmsnorm2d_fwd_with_add(out, input, residual, total, weight, EPSILON)
    assert_rounded(out, exact_norm(input.double() + residual.double(), weight))
    assert torch.equal(total, (input.float() + residual.float()).to(dtype))
    assert torch.equal(out._base[~surroundings.isnan()], surroundings[~surroundings.isnan()])
    plain = jitops.rms_norm(input, weight, EPSILON)
    assert plain.is_contiguous()
    assert_rounded(plain, exact_norm(input, weight))


@pytest.mark.parametrize("width", [256, 111, 40000])
def test_outputs_may_be_the_inputs(device, width):
    input, residual = (normal(5, width, dtype=torch.bfloat16, device=device) for _ in range(2))
    weight = normal(width, dtype=torch.bfloat16, device=device)
    expected = add_norm(input, residual, weight)
    jitops.rmsnorm2d_fwd_with_add(input, input, residual, residual, weight, EPSILON)
    assert torch.equal(input, expected[0]) and torch.equal(residual, expected[1])


@every_dtype
@pytest.mark.parametrize("width", [512, 77])
def test_gemma_and_model_sensitive_rounding(device, dtype, width):
    input, residual = (normal(16, width, dtype=dtype, device=device) for _ in range(2))
    weight = normal(width, dtype=dtype, device=device)
    out, _ = add_norm(input, residual, weight, gemma_norm=True)
    assert_rounded(out, exact_norm(input.double() + residual.double(), 1 + weight.double()))

    out, total = add_norm(input, residual, weight, use_model_sensitive_rmsnorm=1)
    assert torch.equal(out, jitops.rms_norm(total, weight, EPSILON, use_model_sensitive_rmsnorm=1))
    # An eager model's two steps: the norm in its dtype, then the product.
    assert torch.equal(out, jitops.rms_norm(total, torch.ones_like(weight), EPSILON) * weight)


@pytest.mark.parametrize("dtype", FLOAT_DTYPES[:2], ids=dtype_id)
def test_within_one_ulp_of_fp32_torch(device, dtype):
    input, weight = normal(8, 128, dtype=dtype, device=device), normal(128, dtype=dtype, device=device)
    expected = torch.nn.functional.rms_norm(input.float(), (128,), weight.float(), EPSILON)
    assert ((jitops.rmsnorm2d_fwd(input, weight, EPSILON) - expected).abs() <= ulp(expected, dtype)).all()


def test_empty_zero_expanded_and_extreme_rows(device):
    weight = normal(64, dtype=torch.float16, device=device)
    assert jitops.rms_norm(weight.new_empty(0, 64), weight, EPSILON).shape == (0, 64)
    assert jitops.rms_norm(weight.new_empty(3, 0), weight[:0], EPSILON).shape == (3, 0)
    expanded = weight.expand(5, 64)
    assert_rounded(jitops.rms_norm(expanded, weight[:1].expand(64), EPSILON), exact_norm(expanded, weight[0]))
    rows = torch.stack([weight * 0, weight.sign() * 60000, weight * float("nan"), weight])
    out = jitops.rms_norm(rows, weight, EPSILON)
    assert out[2].isnan().all()
    assert_rounded(out[[0, 1, 3]], exact_norm(rows[[0, 1, 3]], weight))


@pytest.mark.gpu
def test_two_long_leading_dimensions_that_do_not_merge():
    input = normal(66000, 2, dtype=torch.bfloat16, device="cuda")[:, None, :1].expand(66000, 66000, 1)
    out = jitops.rms_norm(input, torch.ones_like(input[0, 0]), EPSILON)
    for index in (0, 65535, 65999):
        assert_rounded(out[index], exact_norm(input[index], torch.ones_like(input[0, 0])))
        assert_rounded(out[:, index], exact_norm(input[:, index], torch.ones_like(input[0, 0])))


@pytest.mark.gpu
def test_more_than_2_to_the_31_elements():
    input = torch.randn(2**18 + 8, 8192, dtype=torch.bfloat16, device="cuda")
    out = jitops.rms_norm(input, input[0], EPSILON)
    assert_rounded(out[-16:], exact_norm(input[-16:], input[0]))


def bad_calls(x, w):
    out, other = torch.empty_like(x), torch.empty_like(x)
    flat = x.new_zeros(x.numel() + 8)
    add = jitops.rmsnorm2d_fwd_with_add
    return {
        "weight has shape": (ValueError, lambda: jitops.rms_norm(x, w[:-1], EPSILON)),
        "weight must be bfloat16, float16 or float32, not float64": (
            TypeError,
            lambda: jitops.rms_norm(x, w.double(), EPSILON),
        ),
        "input must be bfloat16, float16 or float32": (
            TypeError,
            lambda: jitops.rms_norm(x.double(), w, EPSILON),
        ),
        "does not support DTYPE=float64": (
            TypeError,
            lambda: jitops.rms_norm(x.double(), w.double(), EPSILON),
        ),
        "weight must be a torch.Tensor": (TypeError, lambda: jitops.rms_norm(x, [1.0], EPSILON)),
        "input must be a torch.Tensor": (TypeError, lambda: jitops.rms_norm(None, w, EPSILON)),
        "epsilon must be a float": (TypeError, lambda: jitops.rms_norm(x, w, "small")),
        "epsilon must not be negative": (ValueError, lambda: jitops.rms_norm(x, w, -1.0)),
        "at least one dimension": (ValueError, lambda: jitops.rms_norm(x[0, 0], w, EPSILON)),
        "must be 0 or 1": (ValueError, lambda: jitops.rms_norm(x, w, EPSILON, 2)),
        "residual_in has shape": (ValueError, lambda: add(out, x, x[:2], other, w, EPSILON)),
        "out is an expanded view": (ValueError, lambda: add(out[0].expand(4, 64), x, x, other, w, EPSILON)),
        "residual_out overlaps out": (ValueError, lambda: add(out, x, x, out, w, EPSILON)),
        "out overlaps part of input": (
            ValueError,
            lambda: add(flat[8:].view(4, 64), flat[:-8].view(4, 64), x, other, w, EPSILON),
        ),
    }


def test_bad_arguments_name_their_cause(device):
    x, w = normal(4, 64, dtype=torch.bfloat16, device=device), normal(64, dtype=torch.bfloat16, device=device)
    for message, (exception, call) in bad_calls(x, w).items():
        with pytest.raises(exception, match=message):
            call()


def test_opcheck_and_compile(device):
    input, residual = (normal(6, 256, dtype=torch.bfloat16, device=device) for _ in range(2))
    weight = normal(256, dtype=torch.bfloat16, device=device)
    torch.library.opcheck(jitops.rms_norm.overload, (input, weight, EPSILON, 0))
    outputs = torch.empty_like(input), torch.empty_like(input)
    torch.library.opcheck(
        jitops.rmsnorm2d_fwd_with_add.overload,
        (outputs[0], input, residual, outputs[1], weight, EPSILON, False, 0),
    )

    def layer(x, residual):
        jitops.rmsnorm2d_fwd_with_add(x, x, residual, residual, weight, EPSILON)
        return jitops.rms_norm(x, weight, epsilon=EPSILON)

    compiled = torch.compile(layer, fullgraph=True, dynamic=True)
    for rows in (6, 3):
        eager, traced = ([input[:rows].clone(), residual[:rows].clone()] for _ in range(2))
        assert torch.equal(compiled(*traced), layer(*eager))
        assert all(map(torch.equal, traced, eager))


@pytest.mark.gpu
def test_a_chain_of_overlapped_launches_in_a_graph():
    input = normal(64, 4096, dtype=torch.bfloat16, device="cuda")
    weight = 1 + normal(4096, dtype=torch.bfloat16, device="cuda") / 8

    def chain(pause=lambda: None):
        x = input + 1
        for _ in range(50):
            pause()
            x = jitops.rms_norm(x.flip(0) if _ % 5 == 0 else x, weight, EPSILON)
        return x

    result, graph = replay_in_graph(chain)
    input.normal_()
    graph.replay()
    assert torch.equal(result, chain(torch.cuda.synchronize))
    assert torch.equal(result, chain())


def assert_gradients(input, weight, grad, **options):
    leaves = input.detach().requires_grad_(), weight.detach().requires_grad_()
    actual = torch.autograd.grad(jitops.rms_norm(*leaves, EPSILON, **options), leaves, grad)
    x, w = (leaf.detach().double().requires_grad_() for leaf in leaves)
    exact = torch.autograd.grad(exact_norm(x, w), (x, w), grad.double())
    # Both are sums of terms that may cancel, so fp32's error goes with the terms' size.
    r = (x.square().mean(-1, keepdim=True) + EPSILON).rsqrt()
    weighted, unit = (grad * w).abs(), (x * r).abs()
    assert_rounded(actual[0], exact[0], r * (weighted + unit * (weighted * unit).mean(-1, keepdim=True)))
    assert_rounded(actual[1], exact[1], (grad.abs() * unit).reshape(-1, x.shape[-1]).sum(0))
    return actual


@every_dtype
@pytest.mark.parametrize(
    "shape", [(70, 1), (300, 8), (45, 111), (45, 128), (9, 3584), (3, 8192), (3, 8200), (2, 65536)], ids=str
)
def test_backward(device, dtype, shape):
    input, grad = (normal(*shape, dtype=dtype, device=device) for _ in range(2))
    assert_gradients(input, normal(shape[1], dtype=dtype, device=device), grad)


@pytest.mark.parametrize("seed", range(15))
def test_backward_of_any_strides(device, seed):
    rng = random.Random(seed)
    dtype = rng.choice(FLOAT_DTYPES)
    shape = [*(rng.randint(1, 5) for _ in range(rng.randint(0, 3))), rng.choice([7, 16, 272])]
    input, grad, weight = (random_view(rng, sizes, dtype, device) for sizes in (shape, shape, shape[-1:]))
    assert_gradients(input, weight, grad if seed % 3 else grad.flatten()[0].expand(shape))


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(5000, 4096), (200000, 128), (2000, 12288), (3000, 1001)], ids=str)
def test_backward_of_many_rows_is_right_and_repeatable(shape):
    assert_backward_is_right_and_repeatable(shape)


@pytest.mark.gpu
def test_backward_of_a_huge_input():
    assert_backward_is_right_and_repeatable((2**18 + 8, 8192))


def assert_backward_is_right_and_repeatable(shape):
    input, grad = (torch.randn(shape, dtype=torch.bfloat16, device="cuda") for _ in range(2))
    weight = input[0].clone()
    grad[: -min(shape[0], 2**27 // shape[1])] = 0  # past 2^31 elements, only the last rows fit in float64
    leaves = input.requires_grad_(), weight.requires_grad_()
    first, second = (torch.autograd.grad(jitops.rms_norm(*leaves, EPSILON), leaves, grad) for _ in range(2))
    assert all(map(torch.equal, first, second))
    tail = slice(-min(shape[0], 2**27 // shape[1]), None)
    checked = assert_gradients(input[tail], weight, grad[tail])
    assert torch.equal(first[0][tail], checked[0])
    torch.testing.assert_close(first[1], checked[1], rtol=2**-7, atol=1e-2)


def test_backward_of_no_rows_and_with_model_sensitive_rounding(device):
    weight = normal(64, dtype=torch.bfloat16, device=device).requires_grad_()
    jitops.rms_norm(weight.new_empty(0, 64), weight, EPSILON).sum().backward()
    assert not weight.grad.any()
    input, grad = (normal(500, 64, dtype=torch.bfloat16, device=device) for _ in range(2))
    terms = grad.double() * jitops.rms_norm(input, torch.ones_like(weight), EPSILON)
    [actual] = torch.autograd.grad(jitops.rms_norm(input, weight, EPSILON, 1), weight, grad)
    # A few elements of the norm lie so near a tie that the two kernels round them apart.
    assert (
        (actual - terms.sum(0)).abs() <= ulp(terms.sum(0), torch.bfloat16) / 2 + 1e-3
    ).double().mean() > 0.9


def test_backward_is_traceable(device):
    input = normal(2, 5, 256, dtype=torch.bfloat16, device=device).requires_grad_()
    weight = normal(256, dtype=torch.bfloat16, device=device).requires_grad_()
    torch.library.opcheck(jitops.rms_norm.overload, (input, weight, EPSILON, 0))

    def loss(x, w):
        return jitops.rms_norm(x, w, EPSILON).float().square().sum()

    eager, traced = (
        torch.autograd.grad(f(input, weight), (input, weight))
        for f in (loss, torch.compile(loss, fullgraph=True, dynamic=True))
    )
    assert all(map(torch.equal, eager, traced))


def check_forward_and_backward(rows, width, dtype, weight_dtype, device):
    input, residual = (normal(rows, width, dtype=dtype, device=device) for _ in range(2))
    # 16 bytes in, as in a flat buffer of parameters.
    weight = normal(width + 8, dtype=weight_dtype, device=device)[16 // weight_dtype.itemsize :][:width]
    plain, (added, _) = (
        jitops.rms_norm(input, weight, EPSILON),
        add_norm(input, residual, weight, gemma_norm=True),
    )
    assert plain.dtype == dtype
    assert_rounded(plain, exact_norm(input, weight))
    assert_rounded(added, exact_norm(input.double() + residual.double(), 1 + weight.double()))
    assert_gradients(input, weight, residual)


@pytest.mark.parametrize("width", [111, 264, 8200, 16392, 32776])
def test_an_fp32_weight_keeps_its_precision_in_every_kernel(device, width):
    check_forward_and_backward(3, width, torch.bfloat16, torch.float32, device)


@pytest.mark.parametrize("width", [77, 1024, 8200])
def test_fp32_rows_with_a_bf16_weight(device, width):
    check_forward_and_backward(3, width, torch.float32, torch.bfloat16, device)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("dtype", "weight_dtype"), list(itertools.permutations(FLOAT_DTYPES, 2)), ids=dtype_id
)
def test_every_mix_of_dtypes(dtype, weight_dtype):
    for shape in ((3, 77), (3, 1024), (700, 4096), (3, 8200)):
        check_forward_and_backward(*shape, dtype, weight_dtype, "cuda")


@pytest.mark.parametrize("implementation", [jitops, reference], ids=["kernel", "reference"])
def test_model_sensitive_rounding_is_to_the_rows_dtype(device, implementation):
    input, weight = normal(16, 512, dtype=torch.bfloat16, device=device), torch.randn(512, device=device)
    unit = implementation.rms_norm(input, torch.ones_like(weight), EPSILON)
    assert torch.equal(implementation.rms_norm(input, weight, EPSILON, 1), (weight * unit).bfloat16())


@pytest.mark.parametrize("compiled", [False, True])
def test_fp32_parameters_under_autocast(device, compiled):
    x, matrix = torch.randn(5, 64, device=device), torch.randn(64, 256, device=device)
    weight = torch.randn(256, device=device, requires_grad=True)

    def layer(x, weight):
        with torch.autocast(device, torch.bfloat16):
            return (rows := x @ matrix), jitops.rms_norm(rows, weight, EPSILON)

    rows, out = (torch.compile(layer, fullgraph=True, backend="aot_eager") if compiled else layer)(x, weight)
    assert out.dtype == torch.bfloat16
    assert_rounded(out, exact_norm(rows, weight))
    assert torch.equal(*torch.autograd.grad(out, weight, rows), assert_gradients(rows, weight, rows)[1])


def test_the_reference_gives_an_fp32_weight_an_fp32_gradient():
    input, grad = (normal(9, 64, dtype=torch.bfloat16, device="cpu") for _ in range(2))
    terms = grad * exact_norm(input, torch.ones(64))
    _, actual = reference.rms_norm_backward(grad, input, torch.randn(64), EPSILON, 0)
    assert_rounded(actual.float(), terms.sum(0), terms.abs().sum(0))


def test_views_of_one_buffer_are_refused_exactly_when_they_partly_overlap():
    buffer, weight = torch.zeros(7, 3, 12), torch.ones(4)
    numbers = torch.arange(buffer.numel()).view_as(buffer)

    def window(tensor, row, middle, column):
        return tensor[row : row + 3, middle : middle + 2, column : column + 4]

    for corner in itertools.product(range(5), range(2), range(9)):
        shared = torch.isin(window(numbers, 1, 1, 4), window(numbers, *corner))
        input, out = window(buffer, 1, 1, 4), window(buffer, *corner)
        partly = shared.any() and not shared.all()
        with (
            pytest.raises(ValueError, match="out overlaps part of input")
            if partly
            else contextlib.nullcontext()
        ):
            jitops.rmsnorm2d_fwd_with_add(out, input, input.clone(), input.clone(), weight, EPSILON)
