"""The kinds of fault that other paged kernels have had, through every entry point."""

import math
import random

import pytest
import torch

from support.attention import NAN, each_kind, each_kind_and_the_fallback, each_kind_on_gpu
from support.numerics import replay_in_graph
from support.paged import FP8, Case, Problem, call, check, each_entry, each_paged_entry, integers, running_on

HEADS = (2, 1)
BOTH_KERNELS = [(1, 40), (17, 50)]
INT32_EXTREMES = [-(1 << 31), -(1 << 30), -1, 1 << 20, 1 << 29, 1 << 30, (1 << 31) - 1]


def problem_for(entry, device, lengths, **options):
    return Problem(Case(lengths, HEADS, **options).for_entry(entry), device)


def table_name(entry):
    return "kv_indices" if entry == "mla" else "block_table"


def assert_all(tensor, value, tolerance=0.0):
    if tensor is not None:
        torch.testing.assert_close(tensor, torch.full_like(tensor, value), rtol=tolerance, atol=0)


@each_kind_and_the_fallback
@each_paged_entry
def test_what_lies_behind_a_window_has_no_effect(device, kind, entry):
    """A server frees those pages. Every Problem also has NaN in block 0 and after its last key."""
    problem = problem_for(entry, device, [(1, 150), (4, 150), (20, 170)], window=(37, 0))
    assert problem.k[0].isnan().all() and problem.k[problem.table[0, 6]].isnan().all()
    problem.table[:, :6] = integers([0, -1, 1 << 30] * 2, device)
    problem.verify(entry, *problem.run(entry, kind))


@each_kind_and_the_fallback
@each_entry
@pytest.mark.parametrize("table", ["wild", "no columns", "no blocks"])
def test_sequences_of_no_keys_read_no_page(device, kind, entry, table):
    problem = problem_for(entry, device, [(1, 0), (20, 0), (0, 0)])
    pages = problem.arguments(entry)[table_name(entry)]
    pages.fill_(-(1 << 31))
    if table == "no blocks":
        problem.k, problem.v = problem.k[:0], problem.v[:0]
    out, lse = problem.run(
        entry, kind, **{table_name(entry): pages[..., :0] if table == "no columns" else pages}
    )
    problem.verify(entry, out, lse)
    assert_all(out[: problem.rows], 0)
    assert_all(lse, -math.inf)


@each_kind_and_the_fallback
@each_entry
@pytest.mark.parametrize("lengths", [[], [(0, 0)], [(0, 30), (0, 0)]], ids=str)
def test_no_queries(device, kind, entry, lengths):
    problem = problem_for(entry, device, lengths)
    problem.verify(entry, *problem.run(entry, kind))
    arguments = problem.arguments(entry)
    no_rows = {name: arguments[name][:0] for name in ("q", "out", "o") if name in arguments}
    assert problem.run(entry, kind, **no_rows)[0].shape[0] == 0


@each_kind_and_the_fallback
@each_entry
@pytest.mark.parametrize("queries", [1, 17])
@pytest.mark.parametrize("excess", [1, 100_000])
def test_a_table_of_one_column_ends_the_keys(device, kind, entry, queries, excess):
    problem = problem_for(entry, device, [(queries, 16)], causal=False)
    for lengths in (problem.seqused, problem.key_offsets, problem.page_offsets):
        lengths[-1] += excess
    problem.table[:, 1:], problem.pages[1:] = 0, 0  # whose NaN would show
    problem.table, problem.pages = problem.table[:, :1], problem.pages[:1]
    problem.verify(entry, *problem.run(entry, kind))


@each_kind_and_the_fallback
@each_paged_entry
def test_parts_that_are_all_empty_merge_to_zeros(device, kind, entry):
    """The first queries see no key, in a sequence that is long enough to be split."""
    keys = 140 if device == "cpu" else 1500
    out, lse = check(Case([(keys + 10, keys), (3, 1)], (1, 1)), device, kind, entry)
    blind = [*range(10), keys + 10, keys + 11]
    assert_all(out[blind], 0)
    assert_all(lse if lse is None else lse[blind], -math.inf)


@each_kind_and_the_fallback
@each_entry
@pytest.mark.parametrize("part", [1, 20])
def test_parts_are_weighed_by_natural_logs(device, kind, entry, part):
    part *= 1 if device == "cpu" else part
    values = torch.tensor([1.0, 0.0]).repeat_interleave(torch.tensor([2 * part, 8 * part])).repeat(2)
    case = Case([(1, 10 * part), (17, 10 * part)], HEADS, causal=False, spread=0.0)
    out, lse = check(case, device, kind, entry, values=values[:, None, None])
    assert_all(out, 0.2, 2**-8)
    assert_all(lse, math.log(10 * part), 2**-17)


@each_kind_and_the_fallback
@each_entry
def test_each_draft_token_has_its_own_mask(device, kind, entry):
    """With equal scores, the output is the mean of the positions that a query sees."""
    case = Case([(4, 35)], HEADS, window=(-1 if entry == "mla" else 2, 0), spread=0.0)
    out, _ = check(case, device, kind, entry, values=torch.arange(35.0)[:, None, None])
    for query, mean in enumerate([15.5, 16, 16.5, 17] if entry == "mla" else [30, 31, 32, 33]):
        assert_all(out[query], mean)


@each_kind_and_the_fallback
@each_paged_entry
@pytest.mark.parametrize(("keys", "splits"), [(1, 0), (1, 7), (256, 0)])
def test_a_sink_counts_once(device, kind, entry, keys, splits):
    keys *= 1 if device == "cpu" or keys == 1 else 16
    sinks = torch.full((2,), math.log(keys))
    case = Case([(1, keys), (17, keys)], HEADS, causal=False, spread=0.0, sinks=sinks, splits=splits)
    out, lse = check(case, device, kind, entry, values=1.0)
    assert_all(out, 0.5)
    assert_all(lse, math.log(2 * keys), 2**-17)


@each_kind_and_the_fallback
@each_paged_entry
@pytest.mark.parametrize("sink", [1e4, 3e38])
def test_a_sink_far_above_every_score_or_with_no_keys(device, kind, entry, sink):
    keys = 40 if device == "cpu" else 3000
    case = Case([(1, keys), (17, keys), (1, 0), (17, 0)], HEADS, sinks=torch.full((2,), sink))
    out, lse = check(case, device, kind, entry)
    assert_all(out, 0)
    assert_all(lse, sink, 2**-20)


@each_kind_and_the_fallback
@pytest.mark.parametrize("entry", ["unified", "kvcache", "mla"])
def test_the_scales_of_k_and_v_both_apply(device, kind, entry):
    """One key of ones, so that the LSE is its score. MLA has one scale for both."""
    case = Case([(1, 1), (17, 1)], HEADS, (128, 128), cache=FP8, causal=False, scale=2**-6).for_entry(entry)
    problem = Problem(case, device, 1.0, 1.0, 1.0)
    k_scale, v_scale = 0.25, 0.25 if entry == "mla" else 3.0
    problem.descales = [None, *torch.tensor([k_scale, v_scale], device=device)]
    out, lse = problem.run(entry, kind)
    assert_all(out[:18], v_scale)
    assert_all(lse if lse is None else lse[:18], case.sizes[0] * case.scale * k_scale, 2**-17)


def without_nan(entry, device, lengths):
    """NaN surrounds the cache, q and out, but none lies in them."""
    case = Case(lengths, HEADS, query_layout="gaps", causal=False).for_entry(entry)
    case.layout = "gaps"
    problem = Problem(case, device)
    for tensor in (problem.q, problem.k, problem.v):
        tensor.nan_to_num_(0)
    return problem


@each_kind
@each_entry
def test_a_block_that_does_not_exist_reads_as_zeros(device, kind, entry):
    problem = without_nan(entry, device, [(1, 96), (17, 96)])
    for table in (problem.table, problem.pages[:12].view(2, 6)):
        table[:, 1:5] = integers([-1, -(1 << 31), len(problem.k), (1 << 31) - 1], device)
    for rows in (problem.keys, problem.values):
        rows.unflatten(0, (2, 96))[:, 16:80] = 0
    problem.verify(entry, *problem.run(entry, kind))


@each_kind
@each_entry
@pytest.mark.parametrize("wrong", ["keys", "queries"])
def test_wrong_tables_and_lengths_stay_inside_the_tensors(device, kind, entry, wrong):
    """Run this under memcheck. Without it, a far access faults, and a near one meets NaN or spoils some."""
    for seed in range(2 if device == "cpu" else 25):
        draw = random.Random(seed)
        problem = without_nan(entry, device, [*BOTH_KERNELS, (0, 3), (2, 20)])
        arguments = problem.arguments(entry)
        if entry == "kvcache":
            arguments["cache_batch_idx"] = integers(range(4), device)
            arguments["cache_leftpad"] = integers([0] * 4, device)
        for name, tensor in arguments.items():
            if getattr(tensor, "dtype", None) is torch.int32 and (
                wrong == "queries" or name not in ("cu_seqlens_q", "qo_indptr")
            ):
                wild = [
                    draw.choice([x, x, draw.randrange(-9, 80), draw.choice(INT32_EXTREMES)])
                    for x in tensor.flatten().tolist()
                ]
                arguments[name] = integers(wild, device).view(tensor.shape)
        with running_on(kind):
            out, _ = call(entry, arguments)
        assert wrong == "queries" or out[: problem.rows].isfinite().all(), seed
        if out._base is not None:
            out.fill_(NAN)
            assert out._base.isnan().all(), seed
    problem.verify(entry, *problem.run(entry, kind))


@each_kind_on_gpu
@each_entry
def test_one_graph_stays_right_as_lengths_change(device, kind, entry):
    steps = [
        [(1, 5), (1, 9), (1, 2), (1, 1)],
        [(1, 9000), (1, 17), (0, 0), (0, 0)],
        [(150, 700), (1, 3000), (3, 40), (1, 0)],
        [(0, 0)] * 4,
        [(1, 300)] * 4,
    ]
    problems = [Problem(Case(step, (8, 2), layout="dense").for_entry(entry), device) for step in steps]
    calls = [problem.arguments(entry) for problem in problems]
    static = dict(calls[0])
    for name in [name for name, value in static.items() if isinstance(value, torch.Tensor)]:
        sizes = zip(*(arguments[name].shape for arguments in calls), strict=True)
        static[name] = static[name].new_zeros([max(size) for size in sizes])
    with running_on(kind):
        (out, lse), graph = replay_in_graph(lambda: call(entry, static))
    for problem, arguments in zip(problems, calls, strict=True):
        for name, value in arguments.items():
            if isinstance(value, torch.Tensor):
                static[name][tuple(map(slice, value.shape))] = value
        graph.replay()
        problem.verify(entry, out[: len(problem.q)], None if lse is None else lse[: len(problem.q)])


@each_kind_on_gpu
@each_entry
@pytest.mark.parametrize("cache", [None, FP8], ids=["16-bit", "fp8"])
def test_huge_cache(device, kind, entry, cache):
    """The pages in use lie more than 2^32 elements in."""
    problem = Problem(Case([(1, 700), (40, 300)], (8, 2), (128, 128), cache=cache).for_entry(entry), device)
    small = problem.k if entry == "mla" else problem.cache
    skipped = (1 << 32) // small[0].numel() + 1
    huge = small.new_empty(skipped + len(small), *small.shape[1:])
    huge[skipped:] = small
    problem.k, problem.v = (huge, huge) if entry == "mla" else huge.transpose(1, 2).split(128, -1)
    problem.table += skipped
    problem.pages += skipped
    problem.verify(entry, *problem.run(entry, kind))
