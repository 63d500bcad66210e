"""Attention on scores of any size, and with NaN in the rows that take no part."""

import pytest
import torch

from support.attention import (
    NAN,
    Case,
    Problem,
    each_kind,
    each_kind_and_the_fallback,
    each_kind_on_gpu,
    running_on,
)
from support.numerics import dtype_id

BF16, FP16 = torch.bfloat16, torch.float16
SIZES = {BF16: (64, 64), FP16: (192, 128)}
each_dtype = pytest.mark.parametrize("dtype", SIZES, ids=dtype_id)
RAGGED = [(70, 200), (0, 9), (150, 33), (1, 140)]


def exact_results(problem):
    return problem.differentiate(problem.in_torch, torch.float64)


def assert_near(actual, exact, name):
    """Within two roundings of the largest value."""
    allowed = torch.finfo(actual[name].dtype).eps * exact[name].abs().max().item()
    torch.testing.assert_close(actual[name].double(), exact[name], rtol=0, atol=allowed)


def check_output_and_finite_gradients(problem, kind):
    actual, exact = problem.ours_on(kind), exact_results(problem)
    assert_near(actual, exact, "out")
    largest = exact["lse"].nan_to_num(neginf=0).abs().max().item()
    torch.testing.assert_close(actual["lse"].double(), exact["lse"], rtol=0, atol=2**-17 + 2**-20 * largest)
    assert all(actual[name].isfinite().all() for name in ("dq", "dk", "dv"))
    return actual, exact


def check_one_key_dominating(device, kind, dtype, sizes, factor=1000, scale=0.11, mode="padded"):
    options = {"softmax_scale": scale, "causal": True}
    problem = Problem(
        Case(RAGGED[: 1 if mode == "batch" else None], mode, (4, 2), sizes, dtype, options=options), device
    )
    problem.q *= factor
    problem.k *= factor
    assert_near(*check_output_and_finite_gradients(problem, kind), "dv")


@each_kind_and_the_fallback
@pytest.mark.parametrize(
    ("dtype", "factor", "scale"),
    [(FP16, 1000, 0.11), (BF16, 3e4, 0.11), (BF16, 2e18, 0.9), (BF16, 1, 1e30), (BF16, 1e17, 1e-25)],
    ids=str,
)
def test_one_key_dominates(device, kind, dtype, factor, scale):
    check_one_key_dominating(device, kind, dtype, SIZES[dtype], factor, scale)


@each_kind
def test_every_kind_rounds_a_biased_score_once(device, kind):
    """Or one's backward would not find a dominant key's probability as 1 from another's LSE."""
    problem = Problem(Case([(64, 1)], bias=(1, 2, 1, 1), options={"softmax_scale": 0.11}), device)
    problem.q.copy_(torch.randint_like(problem.q, 100, 200)), problem.k.fill_(127), problem.bias.fill_(0.3)
    dots = problem.q.double().sum(-1).mT * 127  # exact in fp32 too
    with running_on(kind):
        _, lse = problem.forward()
    assert torch.equal(lse, (dots * torch.tensor(0.11).item() + problem.bias.double()[..., 0]).float())


@pytest.mark.parametrize("scale", [3e38, -1e12])
def test_one_key_dominates_under_an_unusual_scale(device, scale):
    check_one_key_dominating(device, "portable", BF16, (64, 64), 1e-3, scale, "batch")


@each_kind_and_the_fallback
@pytest.mark.parametrize(
    ("dtype", "query", "key", "scale"),
    [
        (FP16, 100, 30000, 0.07),
        (BF16, 20000, 20000, 0.11),
        (BF16, 30000, -30000, 0.11),
        (BF16, 2.0**60, 1.99 * 2**61, 1.0),
        (BF16, 2.0**60, -1.99 * 2**61, 1.0),
        (BF16, 1, -1, 1e36),
    ],
    ids=str,
)
def test_equal_scores_average_the_values(device, kind, dtype, query, key, scale):
    options = {"softmax_scale": scale, "causal": True}
    problem = Problem(Case([(20, 300)], sizes=SIZES[dtype], dtype=dtype, options=options), device)
    problem.q.fill_(query), problem.k.fill_(key), problem.grad_out.mul_(2**-6)
    check_output_and_finite_gradients(problem, kind)


@each_kind_and_the_fallback
@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize(("step", "scale"), [(1, 0.125), (2**50, 0.11), (2**120, 2**-126)], ids=str)
def test_large_scores_that_rise_or_fall(device, kind, sign, step, scale):
    """By little beside 2^20, by much, and across all of float32 under a scale that makes that little."""
    problem = Problem(Case([(20, 400)], options={"softmax_scale": scale}), device)
    problem.q.zero_(), problem.k.zero_()
    problem.q[..., 0], problem.k[..., 0] = 2**12, -(2**11) * sign
    problem.q[..., 1] = float(step)
    problem.k[..., 1] = sign * torch.arange(-200, 200, device=device)[:, None]
    check_output_and_finite_gradients(problem, kind)


def check_mixed_rows(device, kind, case):
    """Scores of 0, of about 700 where the kernels change their method, and beyond, side by side."""
    case.options["softmax_scale"] = 0.125
    problem = Problem(case, device)
    levels = torch.tensor([0, 0, 22.125, -22.25, 50, -50], device=device)
    problem.q[..., 0] = levels[torch.randint(len(levels), problem.q.shape[:-1], device=device)]
    problem.k[..., 0] = 256
    problem.verify(problem.ours_on(kind))


@each_kind_and_the_fallback
@each_dtype
@pytest.mark.parametrize("mode", ["lengths", "padded"])
def test_ordinary_and_large_scores_side_by_side(device, kind, dtype, mode):
    case = Case(RAGGED, mode, (4, 2), SIZES[dtype], dtype, options={"causal": True}, through_lse=True)
    check_mixed_rows(device, kind, case)


@each_kind
def test_large_scores_with_extras(device, kind):
    options = {"dropout_p": 0.2, "window_size": (40, 9)}
    check_mixed_rows(
        device, kind, Case(RAGGED, "padded", bias=(1, 2, 150, 200), slopes=(2,), options=options)
    )


UNUSED_ROWS = {
    "decode": ([(1, 300)], {"causal": True, "window_size": (127, 0, 0)}),
    "left_of_a_window": ([(70, 290), (3, 140)], {"window_size": (20, 5)}),
    "right_of_the_diagonal": ([(70, 200), (130, 131)], {"causal": True, "causal_align": "top_left"}),
    "above_the_diagonal": ([(200, 70), (9, 0), (0, 9), (131, 130)], {"causal": True}),
    "below_a_window": ([(200, 50), (40, 150)], {"window_size": (20, 5), "causal_align": "top_left"}),
}


def check_unused_rows(problem, kind, value=NAN):
    problem.options["deterministic"] = True
    spoilt = problem.with_unused_rows(value)
    unused = [
        ~ours.isfinite() & clean.isfinite() for ours, clean in ((spoilt.q, problem.q), (spoilt.k, problem.k))
    ]
    assert any(map(torch.any, unused))
    actual, clean, exact = spoilt.ours_on(kind), problem.ours_on(kind), exact_results(problem)
    assert [name for name in clean if not torch.equal(actual[name], clean[name])] == []
    # These are 0 in the unused rows.
    for name, allowed in problem.worst_errors().items():
        assert ((actual[name] - exact[name]).abs() <= allowed).all(), name


@each_kind_and_the_fallback
@pytest.mark.parametrize(("mode", "value"), [("batch", NAN), ("lengths", torch.inf), ("padded", NAN)])
@pytest.mark.parametrize("name", UNUSED_ROWS)
def test_unused_rows_reach_nothing(device, kind, name, mode, value):
    lengths, options = UNUSED_ROWS[name]
    case = Case(lengths[:1] if mode == "batch" else lengths, mode, options=options)
    check_unused_rows(Problem(case, device), kind, value)


@each_kind_and_the_fallback
@each_dtype
@pytest.mark.parametrize("name", ["left_of_a_window", "above_the_diagonal"])
def test_rows_that_a_bias_hides_reach_nothing(device, kind, dtype, name):
    lengths, options = UNUSED_ROWS[name]
    options = {**options, "logits_soft_cap": 5.0, "dropout_p": 0.1}
    problem = Problem(
        Case(lengths, "packed", (2, 2), SIZES[dtype], dtype, options=options, bias=(1, 2, 200, 290)), device
    )
    hidden_queries, hidden_keys = (
        torch.rand(1, 2, *shape, device=device) < 0.2 for shape in ((200, 1), (1, 290))
    )
    problem.bias.masked_fill_(hidden_queries | hidden_keys, -torch.inf)
    check_unused_rows(problem, kind)


HIDDEN_KEYS = {
    "the last": lambda keys, b: keys >= 300 - 130 * b,
    "the first": lambda keys, b: keys < 5 + 140 * b,
    "both ends and a gap": lambda keys, b: (
        (keys < 3) | (keys // 100 == 1 + b) | (keys % 7 == 0) | (keys > 390)
    ),
    "all of a sequence's": lambda keys, b: keys >= 200 * b,
}


@each_kind
@pytest.mark.parametrize("options", [{}, {"causal": True, "window_size": (60, 0)}], ids=["full", "window"])
@pytest.mark.parametrize("name", HIDDEN_KEYS)
def test_keys_that_a_padding_bias_hides_reach_nothing(device, kind, name, options):
    queries = 400 if device == "cuda" else 70
    problem = Problem(Case([(queries, 400)] * 2, bias=(2, 1, 1, 400), options=options), device)
    keys = torch.arange(400, device=device)
    for b in range(2):
        problem.bias[b].masked_fill_(HIDDEN_KEYS[name](keys, b), -torch.inf)
    check_unused_rows(problem, kind)


@each_kind
@pytest.mark.parametrize("rows", [1, 40])
def test_a_bias_of_the_lowest_number_does_not_hide(device, kind, rows):
    """transformers' masks use it. A row with no other value averages all keys."""
    problem = Problem(Case([(40, 300)] * 2, bias=(2, 1, rows, 300)), device)
    problem.bias[0, ..., 100:] = problem.bias[1] = torch.finfo(BF16).min
    check_output_and_finite_gradients(problem, kind)


@each_kind_on_gpu
@each_dtype
@pytest.mark.parametrize("sizes", [(64, 64), (128, 128), (192, 128), (256, 256)], ids=str)
def test_every_variant(device, kind, dtype, sizes):
    check_one_key_dominating(device, kind, dtype, sizes)
    check_mixed_rows(device, kind, Case([(600, 700)] * 8, "packed", (16, 8), sizes, dtype))
    for lengths, options in UNUSED_ROWS.values():
        check_unused_rows(
            Problem(Case(lengths * 3, "packed", (32, 16), sizes, dtype, options=options), device), kind
        )
    problem = Problem(Case([(70, 150)] * 2, sizes=sizes, dtype=dtype, bias=(2, 1, 70, 150)), device)
    problem.bias[..., ::3] = problem.bias[:, :, ::5] = -torch.inf
    check_unused_rows(problem, kind)
