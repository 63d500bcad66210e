"""The paged kernels against float64. A key head's few queries take the decode kernel, and more prefill's."""

import random
from dataclasses import replace

import pytest
import torch

from jitops import devices

from support.attention import each_kind, each_kind_and_the_fallback, each_kind_on_gpu
from support.paged import FNUZ, FP8, Case, Problem, check, each_paged_entry

DECODE = [(1, 1), (1, 16), (1, 17), (1, 0), (2, 70), (1, 200)]
PREFILL = [(70, 70), (33, 150), (40, 9)]
MIXED = [(1, 90), (0, 20), (3, 33), (40, 100), (1, 0), (0, 0)]
SINKS = torch.tensor([1.0, -torch.inf, 4.0, -2.0])
WIDE = (128, 128)

OPTIONS = {
    "not causal": {"causal": False},
    "window": {"window": (20, 0)},
    "two-sided window": {"causal": False, "window": (9, 5)},
    "window of one": {"window": (0, 0)},
    "top left": {"top_left": True},
    "chunks": {"chunk": 32},
    "odd chunks, not causal": {"chunk": 13, "causal": False},
    "chunks in a window": {"chunk": 48, "window": (10, 0)},
    "soft cap": {"soft_cap": 2.0},
    "alibi": {"slopes": "shared"},
    "alibi of each sequence": {"slopes": "each", "causal": False},
    "sinks": {"sinks": SINKS.bfloat16()},
    "negative scale": {"scale": -0.2},
    "scale of 0": {"scale": 0.0},
    "descales of a 16-bit cache": {"descales": "each"},
    "pages of 1": {"page": 1},
    "pages of 7": {"page": 7, "layout": "dense"},
    "pages of 48": {"page": 48, "layout": "sbhd"},
    "pages of 528": {"page": 528, "layout": "gaps", "query_layout": "gaps"},
    "unaligned": {"layout": "unaligned", "query_layout": "unaligned"},
    "unaligned q and out": {"query_layout": "unaligned"},
    "narrow heads": {"sizes": (40, 24)},
    "odd heads": {"sizes": (35, 13)},
    "fp8": {"cache": FP8, "sizes": WIDE, "descales": "one"},
    "fp8 with gaps": {"cache": FP8, "sizes": (120, 72), "descales": "each", "layout": "gaps"},
    "fp8 query": {"cache": FP8, "sizes": WIDE, "descales": "each", "coded_query": True},
    "odd fp8 query": {"cache": FP8, "sizes": (100, 100), "coded_query": True, "query_layout": "unaligned"},
}


@each_kind
@each_paged_entry
@pytest.mark.parametrize("lengths", [DECODE, PREFILL, MIXED], ids=["decode", "prefill", "mixed"])
def test_plain(device, kind, entry, lengths):
    check(Case(lengths), device, kind, entry)


@each_kind_and_the_fallback
@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
def test_option(device, kind, options):
    check(Case(MIXED if device == "cpu" else [*MIXED, (200, 300), (2, 900)], **options), device, kind)


@each_kind_and_the_fallback
@each_paged_entry
def test_options_together(device, kind, entry):
    """Beside sinks, unified_attention's ALiBi differs from the others'."""
    descales = None if entry == "varlen" else "each"
    case = Case(MIXED, window=(40, 0), soft_cap=5.0, slopes="shared", sinks=SINKS, descales=descales)
    check(case, device, kind, entry)


@each_kind
@pytest.mark.parametrize("ratio", [1, 3, 5, 7, 8, 16, 24, 71])
def test_gqa_ratio(device, kind, ratio):
    """With as many queries as the decode kernel takes, one more, and more than a tile."""
    key_heads = 1 if device == "cpu" else 3
    lengths = [
        (1, 50),
        (max(16 // ratio, 1), 40),
        (32 // ratio, 37),
        (32 // ratio + 1, 66),
        (130 // ratio + 1, 131),
    ]
    check(Case(lengths, heads=(ratio * key_heads, key_heads)), device, kind)


@pytest.mark.slow
def test_fp16_and_fnuz():
    """The widest heads take long to compile, so only an emulated GPU gets them."""
    sizes = (256, 136) if devices.named("cpu").arch.startswith("gfx") else (64, 40)
    case = Case([(1, 40), (20, 30)], sizes=sizes, dtype=torch.float16, cache=FNUZ, descales="one")
    check(case, "cpu", "portable")


@each_kind_on_gpu
@pytest.mark.parametrize("cache", [None, FP8], ids=["16-bit", "fp8"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("sizes", [(64, 64), (96, 96), WIDE, (192, 128), (256, 256)], ids=str)
def test_variant(device, kind, sizes, dtype, cache):
    case = Case([*MIXED, (1, 3000), (300, 700)], (8, 2), sizes, dtype, cache, descales=cache and "one")
    check(case, device, kind)
    check(replace(case, coded_query=bool(cache)), device, kind, "unified")


@each_kind
@pytest.mark.parametrize("queries", [1, 40])
def test_every_fp8_code_converts_exactly(device, kind, queries):
    codes = torch.arange(256, dtype=torch.uint8).view(FP8).float().nan_to_num(0).view(2, 128)
    case = Case([(queries, 1)], (2, 2), WIDE, cache=FP8, causal=False)
    out, _ = check(case, device, kind, values=codes)
    assert torch.equal(out.cpu(), codes.expand_as(out))


def schedules(size):
    """Batches whose work is hard to share out. `size` scales them."""
    few = random.Random(size)
    return {
        "one long decode": [(1, 1000 * size + 3)],
        "one long among short": [*[(1, 20)] * (4 * size), (1, 600 * size), *[(1, 9)] * (4 * size)],
        "long keys under few queries": [(20, 400 * size), (70, 200 * size + 1)],
        "long prefill among decodes": [(1, 100 * size), (60 * size, 70 * size), (2, 90 * size), (17, 17)],
        "few decodes beside a longer prefill": [(1, 200 * size), (900, 901), (0, 7), (2, 0)],
        "many, mostly empty": [
            few.choice([(0, 0), (0, 0), (0, 5), (1, 0), (1, few.randrange(60))]) for _ in range(70 * size)
        ] + [(19, 30)],
        "many prefills": [(few.randrange(40), few.randrange(60)) for _ in range(9 * size)],
    }  # fmt: skip


@each_kind
@pytest.mark.parametrize("name", schedules(1))
def test_schedule(device, kind, name):
    if device == "cpu":
        check(Case(schedules(1)[name], (2, 1)), device, kind)
    else:
        check(Case(schedules(33)[name], (8, 2), WIDE), device, kind)
        check(
            Case(schedules(16)[name], (5, 1), window=(700, 0), sinks=torch.randn(5)), device, kind, "unified"
        )


@each_kind
def test_over_a_thousand_sequences(device, kind):
    lengths = [(0, 0)] * 1100
    for b in (0, 31, 32, 255, 256, 1023, 1024, 1099):
        lengths[b] = (1 if b % 2 else 20, 20 + b % 50)
    check(Case(lengths, (2, 1)), device, kind)


@each_kind
@pytest.mark.parametrize("splits", [1, 2, 5, 1000])
def test_splits(device, kind, splits):
    keys = 500 if device == "cpu" else 9000
    check(Case([(1, keys), (20, keys), (2, 30)], (2, 1), splits=splits, sinks=SINKS[:2]), device, kind)


@each_kind
@pytest.mark.parametrize("hint", [0, 1, 1 << 40])
@pytest.mark.parametrize("entry", ["unified", "mla"])
def test_a_wrong_max_seqlen_changes_nothing(device, kind, entry, hint):
    problem = Problem(Case([(1, 40), (18, 20)], (2, 1)).for_entry(entry), device)
    hints = {"max_seqlen_q": hint} | ({} if entry == "mla" else {"max_seqlen_k": hint})
    problem.verify(entry, *problem.run(entry, kind, **hints))


@each_kind
@pytest.mark.parametrize("entry", ["varlen", "kvcache", "mla"])
def test_one_split_makes_a_sequence_independent_of_its_batch(device, kind, entry):
    long = 200 if device == "cpu" else 5000
    lengths = [(1, long), (3, 50), (18, long // 2), (1, 17)]
    case = Case(lengths, (2, 1), splits=1).for_entry(entry)
    whole = Problem(case, device)
    together = [x[: whole.rows].split(whole.query_counts) for x in whole.run(entry, kind)]
    queries = whole.q[: whole.rows].split(whole.query_counts)
    keys, values = whole.keys.split(whole.key_counts), whole.values.split(whole.key_counts)
    for b, own in enumerate(lengths):
        alone = Problem(replace(case, lengths=[own]), device, queries[b], keys[b], values[b])
        for result, parts in zip(alone.run(entry, kind), together, strict=True):
            assert torch.equal(result[: alone.rows], parts[b]), own


@each_kind
@pytest.mark.parametrize("entry", ["kvcache", "mla"])
@pytest.mark.parametrize("score", [3e4, -3e4, 1e30, -1e30])
def test_large_scores_in_different_parts(device, kind, entry, score):
    """Two keys far apart share the weight, wherever the keys are split."""
    count = 300 if device == "cpu" else 6000
    case = Case([(1, count), (17, count)], (2, 1), causal=False, scale=abs(score) / 2).for_entry(entry)
    keys = torch.randn(2, count, 1, case.sizes[0])
    keys[..., -1] = 1 if score > 0 else -3
    keys[:, [5, count - 9], :, -1] = 2 if score > 0 else -2
    problem = Problem(case, device, torch.eye(case.sizes[0])[-1], keys.flatten(0, 1))
    out, lse = (x[: problem.rows] for x in problem.run(entry, kind))
    means = problem.values.view(2, count, 1, -1)[:, [5, count - 9]].mean(1)[[0] + [1] * 17]
    torch.testing.assert_close(out.float(), means.expand_as(out), rtol=2**-7, atol=2**-7)
    torch.testing.assert_close(lse, torch.full_like(lse, score + 0.693), rtol=2**-20, atol=0)


def random_case(seed, on_gpu, kind):
    draw = random.Random(seed)
    pick, longest = draw.choice, draw.choice([40, 300, 2500]) if on_gpu else 90
    lengths = [
        (
            pick([0, 1, 1, 1, 2, 5, draw.randrange(min(longest, 300) // 2)]),
            pick([0, 1, 16, *draw.sample(range(longest), 5)]),
        )
        for _ in range(draw.randrange(1, pick([4, 40]) if on_gpu else 5))
    ]  # fmt: skip
    key_heads, ratio = (
        pick([1, 2, 3] if on_gpu else [1, 2]),
        pick([1, 2, 3, 4, 5, 7, 8, 16, 24][: 9 if on_gpu else 5]),
    )
    cache = pick([None, None, FP8, FNUZ if on_gpu and kind == "portable" else FP8])
    widest = pick([64, 128, 128, 256]) if on_gpu else 128 if cache else 64
    width = pick([widest, widest, widest - 8, widest - 24, widest - 5])
    sometimes = {
        "causal": False,
        "window": (draw.randrange(longest), pick([-1, 0, 30])),
        "soft_cap": pick([1.5, 30.0]),
        "slopes": pick(["shared", "each"]),
        "sinks": torch.randn(key_heads * ratio).to(pick([torch.float32, torch.bfloat16, torch.float16])) * 3,
        "descales": pick(["one", "each"]),
        "coded_query": bool(cache),
        "layout": pick(["dense", "sbhd", "gaps", "unaligned"]),
        "query_layout": pick(["gaps", "unaligned"]),
        "dtype": torch.float16 if on_gpu else torch.bfloat16,
        "splits": pick([1, 2, 7]),
        **pick([{"top_left": True}, {"chunk": pick([5, 32, 100])}]),
    }
    options = {name: value for name, value in sometimes.items() if draw.random() < 0.25}
    sizes, page = (width, pick([width, width, 32])), pick([1, 5, 16, 16, 32, 48, 64, 256])
    case = Case(lengths, (key_heads * ratio, key_heads), sizes, cache=cache, page=page, **options)
    return (case, pick(case.entries())) if case.entries() else random_case(seed + 10_000, on_gpu, kind)


@each_kind
@pytest.mark.parametrize("group", range(10))
def test_random_cases(device, kind, group):
    for seed in range(group, 10 if device == "cpu" else 200, 10):
        torch.manual_seed(seed)
        case, entry = random_case(seed, device != "cpu", kind)
        try:
            check(case, device, kind, entry)
        except AssertionError as error:
            raise AssertionError(f"seed {seed}, {entry}: {case}") from error
