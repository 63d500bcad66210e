"""Inputs that attention converts for its kernels: odd head sizes, autocast, and windows in arrays."""

import pytest
import torch

import jitops

from support.attention import NAN, Case, Problem, check, each_kind, each_kind_and_the_fallback

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
GRADIENTS = ("dq", "dk", "dv")


@each_kind
@pytest.mark.parametrize(
    ("mode", "sizes"), [("batch", (100, 100)), ("padded", (1, 64)), ("lengths", (64, 3))], ids=str
)
def test_head_sizes_that_are_no_multiple_of_8(device, kind, mode, sizes):
    _, actual = check(Case([(40, 70)] * 2, mode, sizes=sizes, options={"causal": True}), device, kind)
    assert actual["out"].is_contiguous()


@pytest.mark.parametrize("sizes", [(20, 12), (20, 16), (16, 12)], ids=str)
def test_odd_head_sizes_in_the_callers_tensors(device, sizes):
    problem = Problem(Case([(20, 30)] * 2, "packed", sizes=sizes), device)
    likes = {"out": problem.grad_out, "dq": problem.q, "dk": problem.k, "dv": problem.v}
    outputs = {name: torch.full_like(like, NAN) for name, like in likes.items()}
    out, lse = problem.forward(out=outputs["out"])
    returned = problem.backward(out, lse, **{name: outputs[name] for name in GRADIENTS})
    assert all(result is given for result, given in zip((out, *returned), outputs.values(), strict=True))
    problem.verify(outputs)
    assert all(map(torch.equal, problem.backward(out, lse), returned))
    with pytest.raises(ValueError, match=rf"out has shape \[40, 2, {sizes[1] - 1}\]"):
        problem.backward(out[..., 1:], lse)


@pytest.mark.parametrize("mode", ["batch", "packed"])
@pytest.mark.parametrize(
    "dtypes", [(FP32, FP32, BF16, FP32), (FP32, FP32, FP32, BF16), (BF16, FP16, FP32, FP16)], ids=str
)
def test_autocast_narrows_any_mix(device, mode, dtypes):
    problem = Problem(Case([(20, 30)], mode, bias=(20, 30)), device)
    # Values that every dtype holds.
    for x in (problem.q, problem.k, problem.v, problem.bias):
        x.mul_(16).round_().div_(16)
    expected = problem.ours()
    problem.q, problem.k, problem.v, problem.bias = (
        x.to(dtype) for x, dtype in zip((problem.q, problem.k, problem.v, problem.bias), dtypes, strict=True)
    )
    problem.options["bias"], problem.grad_out = problem.bias, problem.grad_out.float()
    with torch.autocast(device, BF16):
        actual = problem.ours()
        explicit = problem.backward(actual["out"], actual["lse"], dk=torch.full_like(problem.k, NAN))
    assert actual["out"].dtype == BF16 and torch.equal(actual["out"], expected["out"])
    assert actual["dbias"].dtype == dtypes[3]
    for name, dtype, gradient in zip(GRADIENTS, dtypes, explicit, strict=False):
        for result in (actual[name], gradient):
            torch.testing.assert_close(result, expected[name].to(dtype), rtol=0, atol=0)
    with pytest.raises(TypeError, match="must be"):
        problem.forward()


def test_autocast_keeps_a_dtype_that_the_kernels_take(device):
    q = torch.randn(1, 9, 1, 16, dtype=BF16, device=device)
    with torch.autocast(device, FP16):
        assert jitops.flash_attn_func(q, q, q).dtype == BF16
        with pytest.raises(TypeError, match="not float64"):
            jitops.flash_attn_func(q.double(), q, q)


def test_compiled_conversions(device):
    def attend(q):
        with torch.autocast(device, BF16):
            return jitops.flash_attn_func(q, q[:, :, :1], q[:, :, 1:].bfloat16(), causal=True)

    q = torch.randn(2, 9, 2, 20, device=device, requires_grad=True)
    traced, eager = torch.compile(attend, fullgraph=True, backend="aot_eager")(q), attend(q)
    assert torch.equal(traced, eager)
    torch.testing.assert_close(*(torch.autograd.grad(out, q, eager.detach()) for out in (traced, eager)))


def windows(device):
    numpy = pytest.importorskip("numpy")
    sizes = torch.tensor([7, 2, 0], device=device)
    return (
        sizes,
        sizes[:2].int(),
        tuple(sizes),
        [sizes[:1], 2],
        numpy.array([7, 2]),
        (numpy.uint8(7), numpy.int64(2), 0),
    )


@pytest.mark.parametrize("compiled", [False, True])
def test_windows_in_tensors_and_arrays(device, compiled):
    problem = Problem(Case([(20, 30)], options={"window_size": (7, 2)}), device)
    out, lse = problem.forward()
    attend = (
        torch.compile(jitops.flash_attn_func, backend="aot_eager") if compiled else jitops.flash_attn_func
    )
    for window in windows(device):
        torch.compiler.reset()
        assert torch.equal(attend(problem.q, problem.k, problem.v, window_size=window), out)
        assert all(
            map(torch.equal, problem.backward(out, lse, window_size=window), problem.backward(out, lse))
        )


@each_kind_and_the_fallback
@pytest.mark.parametrize("mode", ["batch", "lengths", "packed"])
def test_an_empty_batch_of_sequences_with_rows(device, kind, mode):
    problem = Problem(Case([], mode), device)
    if mode == "batch":
        problem.q, problem.k, problem.v, problem.grad_out = (
            x.new_empty(0, 5, *x.shape[2:]) for x in (problem.q, problem.k, problem.v, problem.grad_out)
        )
    problem.verify(problem.ours_on(kind))
