"""What only the portable attention kernels do: their tilings, numerical shortcuts and fused backward."""

import dataclasses
import functools
import random
import subprocess
from unittest import mock

import pytest
import torch

import jitops
from jitops.base.paths import CSRC
from jitops.build import flags
from jitops.families.attention import backward
from jitops.families.attention.modules import HEAD_SIZES, padded_sizes, portable_backward, portable_forward

from support import DATA, on
from support.attention import NAN, Case, Problem, parts_per_key_head, running_on
from support.numerics import dtype_id

BF16, FP16 = torch.bfloat16, torch.float16

# The most that a block may have, by the CUDA programming guide and AMD's ISA manuals. sm_75 gives 48 unasked.
SHARED_KIB = {
    "sm_75": 48,
    "sm_80": 163,
    "sm_86": 99,
    "sm_89": 99,
    "sm_90": 227,
    "sm_100": 227,
    "sm_120": 99,
    "gfx90a": 64,
    "gfx942": 64,
    "gfx950": 160,
    "gfx1100": 64,
}


@pytest.mark.parametrize("arch", SHARED_KIB)
def test_every_tiling_fits_shared_memory(arch):
    fits = f"static_assert({{}}::kSharedBytes <= {SHARED_KIB[arch]} * 1024);".format
    lines = [
        '#include "ops/attention/portable/fused_tiling.h"',
        "using namespace attention::portable;",
        *(
            fits(f"Tiling<Pass::{name}, {general}>")
            for name in ("kForward", "kGradQueries", "kGradKeys")
            for general in ("false", "true")
        ),
        "#if HEAD_QK <= ATTENTION_WIDEST_FUSED",
        *map(fits, ("FusedTiling", "QueryTiling")),
        "#endif",
    ]
    source = "\n".join(lines)
    command = ["c++", "-std=c++17", "-fsyntax-only", f"-I{CSRC}", f"-I{CSRC}/include", "-DDTYPE=float16"]
    for head_qk, head_v in HEAD_SIZES:
        macros = [*flags.target_macros(arch), f"-DHEAD_QK={head_qk}", f"-DHEAD_V={head_v}"]
        subprocess.run([*command, *macros, "-xc++", "-"], input=source, text=True, check=True)


@pytest.mark.slow
@pytest.mark.parametrize("arch", [on("cuda", "sm_75"), on("cuda", "sm_86"), on("hip", "gfx1100")])
def test_older_and_smaller_gpus_build(arch):
    for module, symbol in ((portable_forward, b"forward_fast"), (portable_backward, b"grad_keys_general")):
        variant = module.variant(KERNELS="portable", DTYPE="bfloat16", HEAD_QK=64, HEAD_V=64)
        assert symbol in variant.build(arch).read_bytes()


def verify(problem):
    with running_on("portable"):
        actual = problem.ours()
    problem.verify(actual)


@pytest.mark.parametrize(("dtype", "sizes"), [(torch.bfloat16, (64, 64)), (torch.float16, (192, 128))])
@pytest.mark.parametrize("rise", [-0.4, 0.02, 0.1, 0.4], ids="rise={}".format)
def test_scores_that_keep_rising_or_falling(device, dtype, sizes, rise):
    """A row's peak lags behind its maximum, and is raised at every step, at some or at none."""
    problem = Problem(Case([(20, 160)], sizes=sizes, dtype=dtype, options={"softmax_scale": 0.125}), device)
    problem.q[..., 0] = 8
    # Probabilities stay above 2^-126, below which GPUs make them 0.
    problem.k[..., 0] = rise * torch.arange(-80, 80, device=device)[:, None]
    verify(problem)


@pytest.mark.parametrize("scale", [1e10, -1e10, 1e-30])
def test_extreme_scales_pick_one_value_or_average_all(device, scale):
    problem = Problem(Case([(20, 70)], heads=(1, 1), options={"softmax_scale": scale}), device)
    with running_on("portable"):
        out, _ = problem.forward()
    exact, _ = problem.in_torch(problem.q.double(), problem.k.double(), problem.v.double(), None)
    torch.testing.assert_close(out.double(), exact, rtol=2**-8, atol=2**-20)


def test_the_lowest_float_as_a_bias_is_no_mask(device):
    """Models mask with it, and count on a row that has it throughout to stay finite."""
    problem = Problem(Case([(20, 70)], heads=(1, 1), bias=(20, 70), bias_dtype=torch.float32), device)
    problem.bias[:, :40] = problem.bias[3] = torch.finfo(torch.float32).min
    with running_on("portable"):
        results = problem.ours()
    assert all(values.isfinite().all() for values in results.values())
    torch.testing.assert_close(
        results["out"][0, 3].float(), problem.v[0].float().mean(0), rtol=2**-8, atol=2**-20
    )
    assert not results["dbias"][4:, :40].any()


def test_a_huge_bias_on_the_last_query_does_not_reach_the_rows_after_it(device):
    problem = Problem(Case([(21, 70)], bias=(21, 70), bias_dtype=torch.float32), device)
    problem.bias[-1] = 128
    verify(problem)


@pytest.mark.gpu
def test_more_blocks_than_one_launch_takes():
    q, k, v = torch.randn(3, 4097, 1, 4096, 8, dtype=torch.bfloat16, device="cuda")
    with running_on("portable"):
        out = jitops.flash_attn_func(q, k, v)
    assert torch.equal(out, v)


# The fused backward. These lengths and windows are long enough for it with every arch's tiles.

MASKS = {
    "full": {},
    "causal": {"causal": True},
    "top_left": {"causal": True, "causal_align": "top_left"},
    "window": {"window_size": (201, 60)},
    "causal_window": {"causal": True, "window_size": (259, 0)},
    "top_left_window": {"window_size": (3, 270), "causal_align": "top_left"},
}
RAGGED = [(70, 600), (0, 500), (150, 33), (5, 0), (1, 1), (33, 450)]
LARGEST_KEY_TILE = 128


@functools.cache
def launcher_for(dtype, sizes):
    defines = {"DTYPE": dtype_id(dtype), "HEAD_QK": sizes[0], "HEAD_V": sizes[1]}
    return jitops.Module("fused_choice", [DATA / "fused_choice.cpp"], include_dirs=[CSRC], defines=defines)


def filling(case, device):
    """The case's problem, not deterministic, and with enough heads to keep the device busy."""
    launcher, there = launcher_for(case.dtype, padded_sizes(*case.sizes)), torch.empty(1, device=device)
    if padded_sizes(*case.sizes)[0] > launcher.widest_fused(there):
        pytest.skip("this arch does not fuse such wide heads")
    tiles = sum(keys for _, keys in case.lengths) // LARGEST_KEY_TILE * case.heads[1]
    times = launcher.multiprocessors(there) // (2 * tiles) + 1
    case = dataclasses.replace(
        case,
        heads=tuple(count * times for count in case.heads),
        sinks=None if case.sinks is None else case.sinks.repeat(times),
        options={"deterministic": False, **case.options},
    )
    return Problem(case, device)


def results_of(problem, fused=True):
    into = backward.attention_backward_into
    with mock.patch.object(backward, "attention_backward_into", wraps=into) as spy:
        results = problem.ours_on("portable")
    launcher = launcher_for(problem.case.dtype, padded_sizes(*problem.case.sizes))
    assert launcher.is_fused(*spy.call_args.args[9:]) == fused
    return results


def check_fused(case, device):
    problem = filling(case, device)
    problem.verify(results_of(problem))


@pytest.mark.parametrize(
    ("dtype", "sizes"),
    [
        *((BF16, sizes) for sizes in [(64, 64), (128, 128), (8, 8), (40, 56), (96, 72)]),
        *((FP16, sizes) for sizes in [(192, 128), (136, 24)]),
    ],
    ids=str,
)
def test_fused_head_sizes(device, dtype, sizes):
    check_fused(Case([(131, 270)], sizes=sizes, dtype=dtype, layout="gaps", options=MASKS["causal"]), device)


@pytest.mark.parametrize("lengths", [(70, 400), (330, 257)], ids=str)
@pytest.mark.parametrize("mask", MASKS)
def test_fused_masks_and_unused_rows(device, mask, lengths):
    problem = filling(Case([lengths], options=MASKS[mask]), device)
    problem.verify(results_of(problem.with_unused_rows(NAN)))


@pytest.mark.parametrize("mode", ["lengths", "packed", "padded"])
@pytest.mark.parametrize("mask", ["full", "causal", "top_left_window"])
def test_fused_sequences(device, mask, mode):
    heads = (2, 1) if mode == "padded" else (1, 1)
    problem = filling(Case(RAGGED, mode, heads, options=MASKS[mask]), device)
    problem.verify(results_of(problem.with_unused_rows(torch.inf)))


@pytest.mark.parametrize(("heads", "parts"), [((6, 2), 1), ((4, 1), 2)], ids=str)
def test_a_fused_block_sums_over_several_heads(device, heads, parts):
    """Only a call with many tiles of keys leaves a block more than one head. Most of these are empty."""
    lengths = [(40, 260), *[(0, 0)] * 42, (70, 140)]
    problem = Problem(
        Case(lengths, "lengths", heads, options={"causal": True, "deterministic": False}), device
    )
    assert parts_per_key_head(problem.q, problem.k) == parts
    problem.verify(results_of(problem))


@pytest.mark.parametrize(("mode", "lengths"), [("batch", [(290, 256)]), ("padded", RAGGED)])
def test_fused_sinks_and_the_gradient_of_the_lse(device, mode, lengths):
    sinks = torch.tensor([2.5, -torch.inf])
    check_fused(Case(lengths, mode, options=MASKS["causal"], sinks=sinks, through_lse=True), device)


@pytest.mark.parametrize(("dtype", "sizes"), [(BF16, (64, 64)), (FP16, (192, 128))], ids=str)
def test_fused_ordinary_and_huge_scores_side_by_side(device, dtype, sizes):
    """Scores of 0, of about 700 where the kernels change their method, and beyond."""
    options = {"causal": True, "softmax_scale": 0.125}
    case = Case(RAGGED[:3], "padded", (1, 1), sizes, dtype, options=options, through_lse=True)
    problem = filling(case, device)
    levels = torch.tensor([0, 0, 22.125, -22.25, 50, -50], device=device)
    problem.q[..., 0] = levels[torch.randint(len(levels), problem.q.shape[:-1], device=device)]
    problem.k[..., 0] = 256
    problem.verify(results_of(problem))


@pytest.mark.parametrize(("factor", "scale"), [(3e4, 0.11), (2e18, 0.9), (1, 1e30), (1e17, 1e-25)], ids=str)
def test_fused_where_one_key_dominates(device, factor, scale):
    problem = filling(Case([(40, 270)], options={"causal": True, "softmax_scale": scale}), device)
    problem.q *= factor
    problem.k *= factor
    actual, exact = results_of(problem), problem.differentiate(problem.in_torch, torch.float64)["dv"]
    assert all(actual[name].isfinite().all() for name in ("dq", "dk"))
    allowed = torch.finfo(BF16).eps * exact.abs().max().item()
    torch.testing.assert_close(actual["dv"].double(), exact, rtol=0, atol=allowed)


@pytest.mark.parametrize("seed", range(4))
def test_fused_random_problems(device, seed):
    torch.manual_seed(seed)
    choices = random.Random(seed)

    def near(*edges):
        return choices.choice(edges) + choices.randint(-1, 1)

    mode = choices.choice(["batch", "lengths", "packed", "padded"])
    lengths = [(near(16, 32, 64, 128), near(288, 320, 384)) for _ in range(2)]
    case = Case(lengths[:1] * 2 if mode == "batch" else lengths, mode, choices.choice([(1, 1), (2, 1)]))
    case.layout, case.options = choices.choice(["sbhd", "bhsd", "gaps"]), choices.choice([*MASKS.values()])
    check_fused(case, device)


@pytest.mark.parametrize(
    "fields",
    [
        {"layout": "unaligned"},
        {"bias": (20, 260)},
        {"options": {"logits_soft_cap": 3.0}},
        {"options": {"dropout_p": 0.2}},
        {"options": {"softmax_scale": -0.1}},
        {"options": {"window_size": (30, 0)}},
    ],
    ids=str,
)
def test_what_is_not_fused(device, fields):
    problem = filling(Case([(20, 260)], **fields), device)
    problem.verify(results_of(problem, fused=False))


def test_a_deterministic_backward_is_not_fused_and_repeats(device):
    problem = filling(Case([(70, 1000)], heads=(1, 1)), device)
    fused = results_of(problem)
    problem.options["deterministic"] = True
    first, *others = (results_of(problem, fused=False) for _ in range(3))
    problem.verify(first)
    assert all(torch.equal(first[name], other[name]) for name in first for other in others)
    # Only dq is summed in no fixed order.
    problem.options["deterministic"] = False
    again = results_of(problem)
    assert all(torch.equal(fused[name], again[name]) for name in ("dk", "dv"))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [BF16, FP16], ids=dtype_id)
@pytest.mark.parametrize("sizes", HEAD_SIZES, ids=str)
def test_every_fused_variant(dtype, sizes):
    edges = [edge + step for edge in (32, 64, 128, 256) for step in (-1, 0, 1)]
    lengths = [(queries, 256 + keys) for queries, keys in zip(edges, edges[5:] + edges[:5], strict=True)]
    narrower = tuple(size - 24 for size in sizes)
    for case in (
        Case(lengths, "padded", (4, 2), sizes, dtype),
        Case(lengths, "packed", (24, 8), narrower, dtype, "gaps", MASKS["causal"], through_lse=True),
        Case([(1100, 1100)] * 4, "batch", (16, 8), sizes, dtype, options=MASKS["causal_window"]),
    ):
        check_fused(case, "cuda")
