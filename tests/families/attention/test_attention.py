"""Attention's values, on each kind of kernels. The cpu arch builds four of the eight variants."""

import random

import pytest
import torch

from support.attention import Case, check, each_kind, each_kind_on_gpu, portable_only
from support.numerics import dtype_id

BF16, FP16 = torch.bfloat16, torch.float16
CPU_VARIANTS = [(BF16, (64, 64)), (BF16, (128, 128)), (FP16, (192, 128)), (FP16, (256, 256))]
VARIANTS = [
    (dtype, sizes) for dtype in (BF16, FP16) for sizes in ((64, 64), (128, 128), (192, 128), (256, 256))
]
MASKS = {
    "full": {},
    "causal": {"causal": True},
    "top_left": {"causal": True, "causal_align": "top_left"},
    "window": {"window_size": (37, 11)},
    "causal_window": {"causal": True, "window_size": (70, 5, 0)},
    "top_left_window": {"window_size": (20, 66), "causal_align": "top_left"},
    "left_only": {"window_size": (9, -1)},
    "right_only": {"window_size": (-1, 9)},
    "diagonal": {"window_size": (0, 0)},
}
RAGGED = [(70, 133), (0, 9), (1, 1), (5, 0), (0, 0), (129, 40)]


def variant_id(value):
    return "x".join(map(str, value)) if isinstance(value, tuple) else dtype_id(value)


@each_kind
@pytest.mark.parametrize(("dtype", "sizes"), CPU_VARIANTS, ids=variant_id)
def test_head_sizes(device, kind, dtype, sizes):
    check(Case([(131, 150)], sizes=sizes, dtype=dtype, options={"causal": True}), device, kind)


@each_kind
@pytest.mark.parametrize(
    ("dtype", "sizes"),
    [
        (BF16, (8, 8)),
        (BF16, (40, 56)),
        (BF16, (96, 96)),
        (BF16, (24, 72)),
        (FP16, (160, 64)),
        (FP16, (192, 192)),
    ],
    ids=variant_id,
)
def test_narrower_heads_read_nothing_beside_them(device, kind, dtype, sizes):
    check(Case([(40, 70)], sizes=sizes, dtype=dtype, layout="gaps"), device, kind)


@each_kind
@pytest.mark.parametrize("lengths", [(150, 67), (67, 150)], ids=variant_id)
@pytest.mark.parametrize("mask", MASKS)
def test_masks(device, kind, mask, lengths):
    check(Case([lengths], options=MASKS[mask]), device, kind)


@each_kind
@pytest.mark.parametrize("heads", [(1, 1), (3, 3), (6, 2), (5, 1)], ids=variant_id)
def test_grouped_heads(device, kind, heads):
    check(Case([(33, 47)] * 2, heads=heads), device, kind)


@each_kind
@pytest.mark.parametrize("mask", ["full", "causal", "top_left_window"])
@pytest.mark.parametrize("mode", ["lengths", "packed", "padded"])
def test_ragged_and_empty_sequences(device, kind, mode, mask):
    check(Case(RAGGED, mode, options=MASKS[mask]), device, kind)


@each_kind
@pytest.mark.parametrize("mode", ["batch", "padded"])
@pytest.mark.parametrize("lengths", [[], [(0, 5)], [(70, 0)] * 2, [(0, 0)]], ids=str)
def test_empty_problems(device, kind, lengths, mode):
    check(Case(lengths, mode), device, kind)


@each_kind
@pytest.mark.parametrize("mode", ["batch", "padded"])
@pytest.mark.parametrize("layout", ["sbhd", "bhsd", "gaps"])
def test_strides(device, kind, layout, mode):
    check(Case([(35, 66)] * 2, mode, heads=(2, 2), layout=layout), device, kind)


@portable_only
@pytest.mark.parametrize("mode", ["batch", "padded"])
def test_unaligned_rows(device, kind, mode):
    check(Case([(35, 66)] * 2, mode, layout="unaligned", sizes=(56, 64)), device, kind)


@each_kind
@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize("mode", ["batch", "padded"])
def test_gradients_through_the_lse(device, kind, mode, deterministic):
    options = {"causal": True, "deterministic": deterministic}
    check(Case([(90, 70)] * 2, mode, through_lse=True, options=options), device, kind)


@each_kind
@pytest.mark.parametrize("spread", [8, 200])
def test_sharp_scores(device, kind, spread):
    check(Case([(70, 200)], spread=spread), device, kind)


@portable_only
@pytest.mark.parametrize("scale", [0.0, -0.2])
def test_any_scale(device, kind, scale):
    check(Case([(70, 50)], options={"softmax_scale": scale, "causal": True}), device, kind)


EXTRAS = {
    "bias": Case([(40, 70)] * 2, bias=(40, 70)),
    "full_bias": Case([(40, 70)] * 2, bias=(2, 2, 40, 70), bias_dtype=torch.float32, options=MASKS["causal"]),
    "head_bias": Case([(40, 70)] * 2, bias=(1, 2, 40, 70)),
    "key_bias": Case([(40, 70)] * 2, bias=(2, 1, 1, 70)),
    "bias_and_lengths": Case([(40, 70), (9, 20)], "lengths", bias=(43, 73)),
    "packed_bias": Case(RAGGED, "packed", bias=(205, 133)),
    "padded_bias": Case([(40, 70), (9, 20)], "padded", bias=(59, 80)),
    "sequence_bias": Case([(40, 70), (9, 20)], "packed", bias=(2, 2, 40, 70)),
    "alibi": Case([(40, 70)] * 2, slopes=(2,)),
    "sequence_alibi": Case(RAGGED, "padded", slopes=(6, 2), options=MASKS["causal"]),
    "top_left_alibi": Case([(40, 70)], slopes=(2,), options={"causal_align": "top_left"}),
    "soft_cap": Case(RAGGED, "packed", spread=4, options={"logits_soft_cap": 3.0}),
    "wide_soft_cap": Case([(40, 70)], "packed", options={"logits_soft_cap": 50.0}),
    "dropout": Case([(70, 140)] * 2, options={"dropout_p": 0.3}),
    "packed_dropout": Case(RAGGED, "padded", options={"dropout_p": 0.1, "causal": True}),
    "all": Case(
        [(40, 70), (66, 20)],
        "padded",
        sizes=(192, 128),
        dtype=FP16,
        bias=(1, 2, 66, 70),
        slopes=(2,),
        through_lse=True,
        options={"dropout_p": 0.2, "logits_soft_cap": 2.0, **MASKS["window"]},
    ),
}


@each_kind
@pytest.mark.parametrize("name", EXTRAS)
def test_extras(device, kind, name):
    check(EXTRAS[name], device, kind)


def random_case(choices, kind, variants, lengths):
    pick, mode = choices.choice, choices.choice(["batch", "lengths", "packed", "padded"])
    dtype, sizes = pick(variants)
    pairs = [(pick(lengths), pick(lengths)) for _ in range(choices.randint(1, 3))]
    key_heads, longest = choices.randint(1, 2), max(lengths)
    options = {
        "causal": pick([False, True]),
        "causal_align": pick(["bottom_right", "top_left"]),
        "window_size": [pick([-1, -1, choices.randrange(longest)]) for _ in range(2)],
        "deterministic": pick([False, True]),
        "softmax_scale": choices.uniform(0.5, 2) * sizes[0] ** -0.5,
    }
    case = Case(
        pairs[:1] * len(pairs) if mode == "batch" else pairs,
        mode,
        heads=(key_heads * choices.randint(1, 3), key_heads),
        sizes=tuple(size - pick([0, 0, 8, 40]) for size in sizes),
        dtype=dtype,
        layout=pick(["dense", "sbhd", "bhsd", "gaps"]),
        options=options,
        through_lse=choices.random() < 0.3,
    )
    if kind == "portable" and choices.random() < 0.4:
        case.layout, case.slopes = pick(["dense", "unaligned"]), pick([None, case.heads[:1]])
        options["dropout_p"] = pick([0.0, 0.25])
    return case


@each_kind
@pytest.mark.parametrize("seed", range(12))
def test_random_problems(device, kind, seed):
    check(
        random_case(random.Random(seed), kind, CPU_VARIANTS[:3], [0, 1, 2, 17, 31, 63, 64, 65, 130]),
        device,
        kind,
    )


@each_kind_on_gpu
@pytest.mark.parametrize("seed", range(4))
def test_larger_random_problems(device, kind, seed):
    choices = random.Random(seed)
    for _ in range(12):
        case = random_case(choices, kind, VARIANTS, [0, 1, 127, 128, 129, 191, 192, 193, 256, 385, 700, 1025])
        print(case)
        check(case, device, kind)


@each_kind_on_gpu
@pytest.mark.parametrize(("dtype", "sizes"), VARIANTS, ids=variant_id)
def test_every_variant_at_tile_edges(device, kind, dtype, sizes):
    edges = [edge + step for edge in (64, 128, 192, 256) for step in (-1, 0, 1)]
    lengths = list(zip(edges * 2, edges + edges[5:] + edges[:5], strict=True))
    for mask, deterministic in (("full", False), ("causal", True)):
        options = {**MASKS[mask], "deterministic": deterministic}
        check(Case(lengths, "padded", (4, 2), sizes, dtype, options=options), device, kind)


@each_kind_on_gpu
@pytest.mark.parametrize("mask", ["full", "causal", "causal_window"])
@pytest.mark.parametrize("sizes", [(64, 64), (128, 128), (192, 128), (256, 256)], ids=variant_id)
def test_many_more_tiles_than_multiprocessors(device, kind, sizes, mask):
    for lengths, mode, heads, deterministic in (
        ([(1100, 1100)] * 4, "batch", (24, 24), False),
        ([(1500, 700), (0, 300), (130, 2100), (900, 0), (1024, 1024)], "packed", (32, 8), True),
    ):
        options = {**MASKS[mask], "deterministic": deterministic}
        check(Case(lengths, mode, heads, sizes, options=options), device, kind)
