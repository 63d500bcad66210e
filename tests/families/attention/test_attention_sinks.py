"""Sinks: one more score in each softmax, in the LSE and with a gradient."""

import math

import pytest
import torch

import jitops

from support.attention import NAN, Case, Problem, check, each_kind, each_kind_and_the_fallback, running_on
from support.numerics import normal

BF16, INF = torch.bfloat16, math.inf
CAUSAL = {"causal": True}


def sinks(*values, dtype=torch.float32):
    return torch.tensor(values, dtype=dtype)


CASES = {
    "batch": Case([(150, 200)] * 2, heads=(4, 2), options=CAUSAL, sinks=sinks(1.5, -INF, 6, -3)),
    "blind-queries": Case([(100, 30)], options=CAUSAL, sinks=sinks(2, -INF, dtype=BF16), through_lse=True),
    "padded": Case(
        [(40, 0), (0, 9), (70, 90), (1, 140)],
        "padded",
        options={"window_size": (20, 3)},
        sinks=sinks(3, 0.5, dtype=torch.float16),
        through_lse=True,
    ),
    "lengths": Case([(20, 0), (33, 50)], "lengths", sinks=sinks(4, 1, dtype=torch.float64), through_lse=True),
    "strided": Case([(20, 40)], sinks=sinks(1, NAN, 4, NAN)[::2]),
}


@each_kind_and_the_fallback
@pytest.mark.parametrize("name", CASES)
def test_results_and_gradients(device, kind, name):
    check(CASES[name], device, kind)


@pytest.mark.gpu
@pytest.mark.parametrize("size", [64, 128, 256])
def test_each_of_many_tiles_has_its_own_sink(size):
    case = Case(
        [(700, 700)] * 2, heads=(32, 4), sizes=(size, size), options=CAUSAL, sinks=torch.randn(32) * 3
    )
    problem = Problem(case, "cuda")
    problem.verify(first := problem.ours())
    assert torch.equal(first["dsink"], problem.ours()["dsink"])


def test_beside_every_other_option(device):
    options = {"logits_soft_cap": 2.0, "dropout_p": 0.25, "softmax_scale": 0.3, **CAUSAL}
    case = Case([(30, 50), (40, 20)], "packed", options=options, bias=(2, 2, 40, 50), slopes=(2,))
    case.sinks = sinks(5, -1)
    check(case, device, "portable")


@each_kind_and_the_fallback
def test_unused_rows_may_still_hold_nan(device, kind):
    problem = Problem(CASES["blind-queries"], device)
    clean, spoilt = problem.ours_on(kind), problem.with_unused_rows(NAN).ours_on(kind)
    assert all(torch.equal(clean[name], spoilt[name]) for name in clean)


@each_kind
def test_a_sink_of_minus_infinity_is_none(device, kind):
    problem = Problem(Case([(90, 70)], options=CAUSAL), device)
    with running_on(kind):
        results = problem.forward(), problem.forward(sink_ptr=sinks(-INF, -INF).to(device))
    assert all(map(torch.equal, *results))


@each_kind_and_the_fallback
@pytest.mark.parametrize("sink", [200.0, 1e30, INF])
def test_a_sink_far_above_every_score_takes_all(device, kind, sink):
    problem = Problem(Case([(40, 20)], options=CAUSAL, sinks=sinks(sink, sink), through_lse=True), device)
    results = problem.ours_on(kind)
    assert (results["lse"] == problem.sinks[0]).all()
    assert not any(results[name].any() for name in ("out", "dq", "dk", "dv"))
    torch.testing.assert_close(results["dsink"], problem.grad_lse.sum((0, 2)))


@each_kind_and_the_fallback
def test_a_sink_far_below_counts_only_with_no_keys(device, kind):
    lowest = torch.finfo(torch.float32).min
    problem = Problem(Case([(40, 20)], options=CAUSAL, sinks=sinks(lowest, lowest)), device)
    results = problem.ours_on(kind)
    assert (results["lse"][..., :20] == lowest).all() and not results.pop("dsink").any()
    results["lse"][..., :20] = -INF
    problem.sinks = None
    problem.verify(results)


@pytest.mark.parametrize("num_splits", [0, 1, 2, 1000])
def test_a_sink_counts_once(device, num_splits):
    q, v = (
        torch.zeros(1, 1, 1, 64, dtype=BF16, device=device),
        torch.ones(1, 1, 1, 64, dtype=BF16, device=device),
    )
    options = {"sink_ptr": torch.zeros(1, device=device), "num_splits": num_splits, "return_lse": True}
    offsets = torch.tensor([0, 1], dtype=torch.int32, device=device)
    for out, lse in (
        jitops.flash_attn_func(q, q, v, **options),
        jitops.flash_attn_varlen_func(q[0], q[0], v[0], offsets, offsets, 1, 1, **options),
    ):
        assert (out == 0.5).all() and lse.item() == pytest.approx(math.log(2), abs=1e-6)


@pytest.mark.parametrize("mode", ["batch", "packed"])
def test_tensors_with_no_keys(device, mode):
    problem = Problem(Case([(5, 0), (5, 0)], mode, sinks=sinks(2, -INF), through_lse=True), device)
    if mode == "packed":
        problem.options["cu_seqlens_q"][-1] = 8  # which leaves two rows of padding
        problem.queries[1] = (slice(5, 8),)
    problem.verify(problem.ours())


@pytest.mark.parametrize("name", ["batch", "padded"])
def test_the_backward_as_a_function(device, name):
    problem = Problem(CASES[name], device)
    out, lse = problem.forward()
    gradients = problem.backward(out, lse, dsink=(dsink := torch.full_like(problem.sinks, NAN)))
    problem.verify({**dict(zip(("dq", "dk", "dv"), gradients, strict=True)), "dsink": dsink})


def test_compiled_and_with_only_the_sinks_trained(device):
    q = normal(1, 20, 2, 64, dtype=BF16, device=device)
    learned = torch.nn.Parameter(sinks(1, 3, dtype=BF16).to(device))

    def loss():
        out, lse = jitops.flash_attn_func(q, q, q, softmax_scale=0.01, sink_ptr=learned, return_lse=True)
        return out.sum() + lse.sum()

    compiled = torch.compile(loss, fullgraph=True, backend="aot_eager")
    eager, traced = (torch.autograd.grad(function(), learned)[0] for function in (loss, compiled))
    assert eager.all() and torch.equal(eager, traced)


def test_wrong_sinks_are_named(device):
    q, floats = normal(1, 4, 2, 64, dtype=BF16, device=device), torch.zeros(2, device=device)
    out, lse = jitops.flash_attn_func(q, q, q, return_lse=True)
    for error, message, wrong in (
        (ValueError, r"sink_ptr has shape \[1\], but must have \[2\]", floats[:1]),
        (TypeError, "sink_ptr must be bfloat16, float16 or float32, not int32", floats.int()),
        (TypeError, "sink_ptr must be a torch.Tensor", [0.0, 0.0]),
    ):
        with pytest.raises(error, match=message):
            jitops.flash_attn_func(q, q, q, sink_ptr=wrong)
    with pytest.raises(ValueError, match="dsink is given, but sink_ptr is not"):
        jitops.flash_attn_backward(q, q, q, q, out, lse, dsink=floats)
    with pytest.raises(ValueError, match="dsink has shape"):
        jitops.flash_attn_backward(q, q, q, q, out, lse, dsink=floats[:1], sink_ptr=floats)
