"""mla_decode_fwd against float64, and the functions that servers call beside it."""

import inspect
import random

import pytest
import torch

import jitops

from support.attention import each_kind, each_kind_and_the_fallback, each_kind_on_gpu
from support.paged import FNUZ, FP8, Case, Problem, check

LENGTHS = [(1, 70), (1, 0), (2, 33), (0, 5), (1, 1)]
OPTIONS = {
    "plain": {},
    "not causal": {"causal": False, "scale": 0.03},
    "pages of 16": {"page": 16},
    "pages of 5": {"page": 5, "splits": 2},
    "gaps": {"layout": "gaps", "query_layout": "gaps"},
    "unaligned": {"layout": "unaligned", "query_layout": "unaligned"},
    "fp8": {"cache": FP8, "descales": "one"},
    "fp8 query": {"cache": FP8, "descales": "one", "coded_query": True},
}


def latent(lengths, heads=16, **options):
    return Case(lengths, (heads, 1), (576, 512), **{"page": 1, "layout": "dense", **options})


@each_kind_and_the_fallback
@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
def test_option(device, kind, options):
    check(latent(LENGTHS, 16 if options == {} or device != "cpu" else 3, **options), device, kind)


@each_kind
@pytest.mark.parametrize("heads", [1, 17, 40, 128])
def test_heads(device, kind, heads):
    lengths = [(1, 20), (2, 18)] if device == "cpu" else [*LENGTHS, (1, 900), (4, 333), (9, 4)]
    check(latent(lengths, heads), device, kind)


@each_kind_on_gpu
@pytest.mark.parametrize("cache", [None, FP8], ids=["16-bit", "fp8"])
@pytest.mark.parametrize("heads", [16, 128])
@pytest.mark.parametrize(
    "lengths",
    [
        [(1, 32_771)],
        [(1, 1000)] * 64,
        [*[(1, 50)] * 100, (2, 20_000), *[(1, 9)] * 100],
        [(1, 40), (0, 0), (1, 0), (0, 3)] * 300,
        [(70, 500), (1, 3000)],
    ],
    ids=["one long", "even", "one long among short", "many", "many queries"],
)
def test_schedule(device, kind, lengths, heads, cache):
    check(latent(lengths, heads, cache=cache, descales=cache and "one"), device, kind)


@each_kind
@pytest.mark.parametrize("group", range(3))
def test_random_cases(device, kind, group):
    on_gpu = device != "cpu"
    for seed in range(group, 60 if on_gpu else 3, 3):
        draw = random.Random(seed)
        pick, longest = draw.choice, draw.choice([70, 400, 3000]) if on_gpu else 70
        lengths = [
            (pick([0, 1, 1, 1, 2, 3, 8]), pick([0, 1, 64, *draw.sample(range(longest), 5)]))
            for _ in range(draw.randrange(1, 30 if on_gpu else 4))
        ]
        cache = pick([None, None, FP8, FNUZ if on_gpu and kind == "portable" else FP8])
        case = latent(
            lengths,
            pick([1, 8, 16, 16, 24, 32, 64, 96, 128][: 9 if on_gpu else 3]),
            dtype=pick([torch.bfloat16, torch.float16]) if on_gpu else torch.bfloat16,
            cache=cache,
            descales=cache and "one",
            coded_query=bool(cache) and pick([False, True]),
            page=pick([1, 1, 3, 16, 64]),
            causal=pick([True, True, False]),
            splits=pick([0, 0, 1, 3]),
        )
        try:
            check(case, device, kind)
        except AssertionError as error:
            raise AssertionError(f"seed {seed}: {case}") from error


@each_kind_and_the_fallback
def test_as_vllm_calls_it(device, kind):
    """With a plan, no LSE, and a scale for a query that is not quantised."""
    problem = Problem(latent(LENGTHS, 2, cache=FP8, descales="one"), device)
    sizes = jitops.get_mla_metadata_info_v1(5, 2, 2, torch.bfloat16, FP8, is_sparse=False, fast_mode=True)
    meta, indptr, info, *reduce = (torch.empty(size, dtype=dtype, device=device) for size, dtype in sizes)
    jitops.get_mla_metadata_v1(
        problem.query_offsets, problem.page_offsets, problem.tails, 2, 1, True, meta, info, indptr, *reduce,
        page_size=1, kv_granularity=16, max_seqlen_qo=2, uni_seqlen_qo=2, fast_mode=True,
        dtype_q=torch.bfloat16, dtype_kv=FP8,
    )  # fmt: skip
    names = ["work_meta_data", "work_indptr", "work_info_set"]
    names += ["reduce_indptr", "reduce_final_map", "reduce_partial_map"]
    plan = dict(zip(names, [meta, indptr, info, *reduce], strict=True))
    out, lse = problem.run("mla", kind, return_lse=False, q_scale=problem.descales[1] * 3, **plan)
    assert lse is None
    problem.verify("mla", out, lse)
    assert {"q_scale", "kv_scale"} <= set(inspect.signature(jitops.mla.mla_decode_fwd).parameters)


@each_kind_and_the_fallback
def test_a_16_bit_cache_has_no_scale_and_single_tokens_need_no_last_page_lens(device, kind):
    problem = Problem(latent([(1, 20)], 2), device)
    scale = torch.tensor(3.0, device=device)
    problem.verify("mla", *problem.run("mla", kind, kv_scale=scale, kv_last_page_lens=None))


def test_shape_support():
    support = jitops.get_mla_decode_shape_support
    found = support(num_heads=96, max_seqlen_qo=8, q_dtype=FP8, kv_dtype=FP8, return_lse=True, causal=True)
    assert found.supported and found.native and found.reasons == ()
    for found in (support(16, 1, FP8, torch.bfloat16), support(16, 4, FP8, FP8, cp_world_size=8)):
        assert not found.supported and not found.native and len(found.reasons) == 1


def test_a_plan_that_would_change_the_result_is_refused():
    with pytest.raises(NotImplementedError, match="topk"):
        jitops.get_mla_metadata_v1(*[None] * 12, topk=2048)
