"""What only Hopper's kernels have: packs of heads, split keys, and variants that change the scores."""

import random
import sys

import pytest
import torch

import jitops

from support.attention import ON_GPU, Case, Problem, check, running_on

BF16, FP16 = torch.bfloat16, torch.float16
pytestmark = pytest.mark.parametrize(("device", "kind"), ON_GPU[:1])
SIZES = [(64, 64), (96, 96), (128, 128), (256, 256)]
each_size = pytest.mark.parametrize("sizes", SIZES, ids=str)


def check_forward(case, device, kind):
    problem = Problem(case, device)
    with running_on(kind):
        problem.verify(dict(zip(("out", "lse"), problem.forward(), strict=True)))


@pytest.mark.parametrize("heads", [(8, 2), (14, 2), (5, 1), (24, 1), (48, 1), (128, 1), (33, 1)], ids=str)
@pytest.mark.parametrize("sizes", SIZES[::2], ids=str)
def test_packs_of_heads(device, kind, heads, sizes):
    sinks = torch.randn(heads[0])
    lengths = [(1, 1), (9, 140), (33, 33), (0, 4), (70, 20), (3, 0)]
    for mode, options in (("padded", {"causal": True}), ("lengths", {"window_size": (9, 2)})):
        check_forward(Case(lengths, mode, heads, sizes, options=options, sinks=sinks), device, kind)
    check_forward(Case([(19, 150)] * 2, "batch", heads, sizes, layout="bhsd"), device, kind)
    check_forward(Case([(19, 150)] * 2, "batch", heads, sizes, slopes=(2, heads[0])), device, kind)


def test_very_many_packed_sequences(device, kind):
    """More than the 1,024 that two rounds of the search for a tile's sequence can tell apart."""
    pick = random.Random(0).choice
    lengths = [(n, n) for n in (pick([0] * 12 + [1, 5, 40]) for _ in range(1100))]
    check(Case(lengths, "packed", (4, 2), options={"causal": True}), device, kind)


@pytest.mark.parametrize("sizes", [*SIZES, (192, 128)], ids=str)
def test_split_keys(device, kind, sizes):
    draw = random.Random(sizes[0])
    for _ in range(10):
        pick = draw.choice
        heads = pick([(1, 1), (4, 1), (14, 2)])
        options = {
            "causal": pick([False, True]),
            "window_size": pick([(-1, -1), (-1, -1), (1500, 8)]),
            "num_splits": pick([0, 0, 2, 9]),
        }
        lengths = [pick([(1, 9000), (5, 2100), (130, 3000), (1400, 1400), (1500, 1100)])] * pick([1, 2])
        narrower = tuple(size - pick([0, 8]) for size in sizes)
        case = Case(lengths, "batch", heads, narrower, layout=pick(["dense", "gaps"]), options=options)
        case.sinks = pick([None, torch.randn(heads[0]) + 6])
        print(case)
        check_forward(case, device, kind)


CHANGES = {
    "soft cap": {"options": {"logits_soft_cap": 30.0}, "spread": 6},
    "alibi": {"slopes": (4,)},
    "dropout": {"options": {"dropout_p": 0.2}},
    "bias by key": {"bias": (1, 1, 1, "keys")},
    "bias by head and key": {"bias": ("batch", 4, 1, "keys"), "bias_dtype": torch.float32},
    "bias by pair": {"bias": ("batch", 1, "queries", "keys")},
    "bias by head and pair": {"bias": (1, 4, "queries", "keys")},
}


def changed_case(changes, lengths, mode, sizes, dtype, mask):
    queries, keys = (max(side) + 3 * (mode == "lengths") for side in zip(*lengths, strict=True))
    case = Case(lengths, mode, (4, 2), sizes, dtype, **changes)
    case.options = {**case.options, **mask}
    case.steepest = min(case.steepest, 64 / keys)  # or far keys would weigh less than the least normal float
    if case.bias:
        extents = {"batch": len(lengths), "queries": queries, "keys": keys}
        case.bias = tuple(extents.get(size, size) for size in case.bias)
    return case


@each_size
@pytest.mark.parametrize("name", CHANGES)
def test_each_change(device, kind, name, sizes):
    dtype = FP16 if sizes[0] == 96 else BF16
    for lengths, mode, mask in (
        ([(300, 424)] * 2, "batch", {"causal": True, "deterministic": False}),
        ([(9, 2000)], "batch", {}),  # whose keys are split
        ([(200, 333), (0, 9), (131, 70)], "lengths", {"window_size": (45, 30)}),
        ([(128, 140)] * 40, "batch", {"causal_align": "top_left"}),  # more tiles than blocks
    ):
        check(changed_case(CHANGES[name], lengths, mode, sizes, dtype, mask), device, kind)


@pytest.mark.parametrize("sizes", SIZES[2:], ids=str)
@pytest.mark.parametrize("bias", ["bias by key", "bias by head and pair"])
def test_all_changes_at_once(device, kind, bias, sizes):
    changes = {**CHANGES[bias], "slopes": (4,), "options": {"logits_soft_cap": 4.0, "dropout_p": 0.1}}
    problem = Problem(changed_case(changes, [(200, 330)] * 2, "batch", sizes, BF16, {"causal": True}), device)
    with running_on(kind):  # without the gradient of the bias, which would need the portable kernels
        out, lse = problem.forward()
        gradients = problem.backward(out, lse)
    problem.verify(dict(zip(("out", "lse", "dq", "dk", "dv"), (out, lse, *gradients), strict=True)))


@each_size
def test_a_capped_score_does_not_depend_on_its_neighbours(device, kind, sizes):
    """Large scores take another path, along with all of their warp's."""
    problem = Problem(Case([(64, 300)], sizes=sizes, options={"logits_soft_cap": 20.0}), device)
    with running_on(kind):
        calm = problem.forward()
        problem.q[:, ::2] *= 16
        out, lse = problem.forward()
    assert torch.equal(out[:, 1::2], calm[0][:, 1::2]) and torch.equal(lse[..., 1::2], calm[1][..., 1::2])
    problem.verify({"out": out, "lse": lse})


@pytest.mark.parametrize("dtype", [BF16, torch.float16], ids=str)
@pytest.mark.parametrize("lift", [4, 7, 9.5, 30, 120])
def test_rows_whose_weights_outgrow_their_peak(device, kind, dtype, lift):
    """Keys are taken from the last down. Those that come later lift every other query's scores, in steps."""
    problem = Problem(Case([(64, 700)], sizes=(128, 128), dtype=dtype), device)
    problem.q[..., 0] = problem.k[..., 0] = 0
    for end in (512, 384, 128):
        problem.k[:, :end, :, 0] += 8
    with running_on(kind):
        calm = problem.forward()
        problem.q[:, ::2, :, 0] = lift * 128**0.5 / 8
        out, lse = problem.forward()
    assert torch.equal(out[:, 1::2], calm[0][:, 1::2]) and torch.equal(lse[..., 1::2], calm[1][..., 1::2])
    problem.verify({"out": out, "lse": lse})


@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
@pytest.mark.parametrize("sizes", SIZES[:3], ids=str)
def test_key_heads_of_a_few_rows(device, kind, sizes, dtype):
    draw = random.Random(sizes[0])
    for _ in range(30):
        pick = draw.choice
        queries, heads = pick([(1, (3, 3)), (1, (14, 2)), (1, (8, 1)), (2, (6, 2)), (8, (2, 2)), (3, (3, 1))])
        options = {
            "causal": pick([False, True]),
            "window_size": pick([(-1, -1), (-1, -1), (0, 0), (37, 2), (1500, 0)]),
            "num_splits": pick([0, 0, 0, 2]),
        }
        keys = pick([1, 5, 16, 17, 130, 700, 6000])
        lengths = [(queries, keys)] * pick([1, 3] if keys > 200 else [1, 40, 150])
        narrower = tuple(size - pick([0, 0, 8, 24]) for size in sizes)
        layout = pick(["dense", "gaps", "bhsd"])
        case = Case(lengths, "batch", heads, narrower, dtype, layout, options, spread=pick([1, 1, 12]))
        case.sinks = pick([None, torch.randn(heads[0]) + 3])
        print(case)
        check_forward(case, device, kind)


@pytest.mark.parametrize("queries", [1, 2, 3])
def test_unsplit_decodes_do_not_depend_on_the_batch(device, kind, queries):
    problem = Problem(Case([(queries, 900)] * 100, heads=(16, 4)), device)
    with running_on(kind):
        whole = jitops.flash_attn_func(problem.q, problem.k, problem.v, num_splits=1)
        alone = jitops.flash_attn_func(problem.q[:1], problem.k[:1], problem.v[:1], num_splits=1)
    assert torch.equal(whole[:1], alone)


@pytest.mark.parametrize("sizes", [(64, 64), (128, 128), (256, 256)], ids=str)
@pytest.mark.parametrize("keys", [64, 200])
@pytest.mark.parametrize(("batch", "queries"), [(2000, 1), (2000, 5), (200, 1000)])
def test_short_tiles_that_follow_each_other_closely(device, kind, sizes, keys, batch, queries):
    """The producer is then always waiting to overwrite a buffer."""
    problem = Problem(Case([(queries, keys)], heads=(16, 2), sizes=sizes), device)
    with running_on(kind):
        out = jitops.flash_attn_func(*(x.repeat(batch, 1, 1, 1) for x in (problem.q, problem.k, problem.v)))
    problem.verify({"out": out[:1]})
    assert (out == out[:1]).all()


def test_what_a_bias_holds_outside_the_sequences_is_not_read(device, kind):
    problem = Problem(Case([(70, 150), (130, 60)], "packed", bias=(2, 2, 136, 160)), device)
    clean = problem.ours_on(kind)
    for b, (queries, keys) in enumerate(problem.case.lengths):
        problem.bias[b, :, queries:] = problem.bias[b, :, :, keys:] = torch.nan
    spoilt = problem.ours_on(kind)
    assert all(torch.equal(spoilt[name], clean[name]) for name in ("out", "lse", "dk", "dv", "dbias"))


def test_dropout_keeps_what_the_portable_kernels_keep(device, kind):
    """With equal scores and the identity for values, the output is the mask."""
    q = torch.zeros(2, 4000, 8, 256, dtype=BF16, device=device)
    v = torch.eye(256, dtype=BF16, device=device)[None, :, None].expand(2, -1, 8, -1)
    problem = Problem(Case([(1, 1)], options={"dropout_p": 0.37}), device)
    masks = []
    for each in (kind, "portable"):
        with running_on(each):
            masks.append(problem.forward(q, q[:, :256], v)[0] != 0)
    assert torch.equal(*masks) and abs(masks[0].float().mean().item() - 0.63) < 1e-3


def test_tensors_at_the_ends_of_their_memory(device, kind, project, shared_cache):
    """The copy engine faults on a map that starts outside mapped memory, even if it reads nothing there."""
    code = """
import torch, jitops
def results(x):
    out = jitops.flash_attn_func(x, x, x)
    return out, *torch.autograd.grad(out, x, x)
for rows in (1, 9, 130):
    size = rows * 2 * 128
    for place in (slice(size), slice(-size, None)):
        memory = torch.randn(1 << 20, dtype=torch.bfloat16, device="cuda")
        x = memory[place].view(1, rows, 2, 128).requires_grad_()
        assert all(map(torch.equal, results(x), results(x + 0)))
"""
    env = {**shared_cache, "PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    project.run(command=[sys.executable, "-c", code], env=env)
