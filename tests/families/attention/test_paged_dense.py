"""The dense functions on short queries over long keys, on the paged kernels."""

import random
import sys

import pytest
import torch

from jitops.families.attention import table

from support.attention import Case, Problem, poisoned_allocations

RAGGED = [(1, 330), (0, 9), (18, 140), (2, 0), (3, 1)]
CASES = {
    "decode": Case([(1, 300)] * 2, heads=(4, 2)),
    "many rows": Case([(20, 400)], heads=(6, 2), options={"causal": True}, layout="bhsd"),
    "lengths": Case(RAGGED, "lengths", options={"causal": True}, layout="sbhd"),
    "packed": Case(RAGGED, "packed", options={"window_size": (50, 3)}, through_lse=True),
    "padded": Case([(1, 900), *RAGGED[1:]], "padded", options={"causal": True}, layout="gaps"),
    "top left": Case(RAGGED, "packed", options={"window_size": (-1, 100), "causal_align": "top_left"}),
    "extras": Case(RAGGED, "packed", options={"logits_soft_cap": 3.0}, slopes=(5, 2)),
    "sinks": Case(RAGGED, "packed", sinks=torch.tensor([2.0, -torch.inf]), options={"num_splits": 3}),
    "narrow heads": Case([(2, 200)], sizes=(36, 24)),
}


def run(problem, kind="paged", backward=True):
    with table.watching("paged") as taken, poisoned_allocations():
        results = problem.ours() if backward else dict(zip(("out", "lse"), problem.forward(), strict=True))
    assert (taken[0] == ("forward", "paged")) == (kind == "paged"), taken
    return results


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_forward_and_backward(device, case):
    problem = Problem(case, device)
    problem.verify(run(problem))


def test_unaligned_rows_take_a_dense_kind(device):
    problem = Problem(Case([(1, 200)], layout="unaligned"), device)
    problem.verify(run(problem, "dense", backward=False))


def test_rows_that_take_no_part_may_hold_nan(device):
    problem = Problem(Case([*RAGGED, (20, 5)], "packed", options={"window_size": (40, 0)}), device)
    problem.verify(run(problem.with_unused_rows(torch.nan), backward=False))


def test_one_split_makes_a_sequence_independent_of_its_batch(device):
    """Alone, the first sequence's queries are short beside its keys. In the batch they are not."""
    problem = Problem(Case([(2, 400), (90, 100)], "packed", options={"num_splits": 1}), device)
    first = {name: problem.options[name][:2] for name in ("cu_seqlens_q", "cu_seqlens_k")}
    out, lse = problem.forward()
    own_out, own_lse = problem.forward(problem.q[:2], problem.k[:400], problem.v[:400], **first)
    assert torch.equal(own_out, out[:2]) and torch.equal(own_lse, lse[:, :2])


@pytest.mark.parametrize(("factor", "scale"), [(3e4, 0.11), (2e18, 0.9), (1, 1e30), (1e17, 1e-25)], ids=str)
def test_one_key_dominates(device, factor, scale):
    """The dense backward must find that key's probability as 1 from the paged forward's LSE."""
    problem = Problem(Case(RAGGED, "packed", options={"softmax_scale": scale, "causal": True}), device)
    problem.q *= factor
    problem.k *= factor
    actual, exact = run(problem), problem.differentiate(problem.in_torch, torch.float64)
    for name in ("out", "dv"):
        allowed = 2**-7 * exact[name].abs().max().item()
        torch.testing.assert_close(actual[name].double(), exact[name], rtol=0, atol=allowed)


def test_random_cases(device):
    on_gpu = device != "cpu"
    for seed in range(60 if on_gpu else 3):
        draw = random.Random(seed)
        pick, mode = draw.choice, draw.choice(["batch", "lengths", "packed", "padded"])
        lengths = [(pick([0, 1, 1, 2, 7, 40]), draw.randrange(300)) for _ in range(draw.randrange(4))]
        lengths.append((pick([1, 1, 4, 40]), draw.randrange(2400, 9000 if on_gpu else 2500)))
        options = {"causal": pick([False, True]), "window_size": pick([(-1, -1), (-1, -1), (500, 8)])}
        case = Case(
            lengths[-1:] * 2 if mode == "batch" else lengths,
            mode,
            pick([(2, 1), (3, 3), (14, 2), (16, 1)]) if on_gpu else (1, 1),
            pick([(64, 64), (128, 128), (192, 128), (256, 256), (80, 80)]) if on_gpu else (64, 64),
            pick([torch.bfloat16, torch.float16]) if on_gpu else torch.bfloat16,
            pick(["dense", "gaps"]),
            options | {"num_splits": pick([0, 0, 2, 9])},
        )
        problem = Problem(case, device)
        problem.verify(run(problem, backward=False))


@pytest.mark.slow
def test_a_node_that_has_only_the_dense_library_still_decodes(project):
    code = """
import torch, jitops
q, k = (torch.ones(1, rows, 1, 64, dtype=torch.bfloat16) for rows in (1, 200))
if {prepare}:
    jitops.flash_attn_func(q, k, k, num_splits=1)
else:
    assert all((jitops.flash_attn_func(q, k, k) == 1).all() for _ in range(2))
    try:
        jitops.flash_attn_func(q.half(), k.half(), k.half())
    except jitops.NotBuiltError as error:
        print(error)
"""
    project.run(command=[sys.executable, "-c", code.format(prepare=True)])
    said = project.run(
        command=[sys.executable, "-c", code.format(prepare=False)], env={"JITOPS_NO_BUILD": "1"}
    )
    assert said.stdout.startswith("attention[") and "float16" in said.stdout
    # Only the call that no library serves may fall back on torch.
    said = project.run(
        command=[sys.executable, "-W", "always", "-c", code.format(prepare=False)],
        env={"JITOPS_NO_BUILD": "1", "JITOPS_FALLBACK": "1"},
    )
    [warning] = [line for line in said.stderr.splitlines() if "falls back on plain torch" in line]
    assert "jitops: attention falls" in warning and "DTYPE=float16" in warning
