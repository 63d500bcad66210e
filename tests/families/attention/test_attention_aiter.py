"""Attention on AITER's real assembly. It needs --aiter-asm DIR, and a gfx942 or gfx950 or an emulated one."""

import random

import pytest
import torch

import jitops
from jitops import cli, devices
from jitops.families.attention import table as attention_table
from jitops.families.attention.aiter import catalogue

from support.attention import NAN, Case, Problem, offsets_of, poisoned_allocations

MASKS = {
    "full": {},
    "causal": {"causal": True},
    "top_left": {"causal": True, "causal_align": "top_left"},
}
each_mask = pytest.mark.parametrize("mask", MASKS)
# Some have no queries, no keys, queries that see nothing, keys that nothing sees, or a single row.
RAGGED = [(70, 300), (0, 9), (290, 33), (5, 0), (1, 1), (0, 0)]


@pytest.fixture(scope="module")
def device(request, tmp_path_factory):
    if not (hsa := request.config.getoption("--aiter-asm")):
        pytest.skip("needs --aiter-asm DIR, AITER's hsa folder")
    name = "cuda" if torch.cuda.is_available() else "cpu"
    if (arch := devices.named(name).arch) not in catalogue.ARCHS:
        pytest.fail(f"--aiter-asm needs {' or '.join(catalogue.ARCHS)}, or --host-arch under an emulator")
    # In a cache of their own, so that no other test comes upon them.
    cache = str(tmp_path_factory.mktemp("aiter"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("JITOPS_CACHE_DIR", cache)
        assert cli.main(["build", "--arch", arch, "--aiter-asm", hsa]) == 0
    # The tables forget their choices as a watch begins and ends.
    with pytest.MonkeyPatch.context() as patch, attention_table.watching():
        patch.setenv("JITOPS_PREBUILT", cache)
        yield name
    catalogue.bundle.cache_clear()


def problem_of(device, lengths, mode="batch", mask="full", options=None, **fields):
    options = {"deterministic": False, **MASKS[mask], **(options or {})}
    fields = {"heads": (1, 1), "sizes": (128, 128), **fields}
    return Problem(Case(lengths, mode, options=options, **fields), device)


def check(problem, forward="aiter", backward="aiter"):
    with attention_table.watching() as taken, poisoned_allocations():
        actual = problem.ours() if backward else dict(zip(("out", "lse"), problem.forward(), strict=True))
    assert [kind for _, kind in taken] == [forward, backward][: 1 + bool(backward)]
    problem.verify(actual)


@each_mask
@pytest.mark.parametrize("lengths", [(40, 300), (300, 40), (260, 260), (1, 70), (70, 1)], ids=str)
def test_batches(device, mask, lengths):
    check(problem_of(device, [lengths] * 2, mask=mask))


@each_mask
@pytest.mark.parametrize("mode", ["packed", "padded"])
def test_packed_sequences(device, mask, mode):
    check(problem_of(device, RAGGED, mode, mask, heads=(2, 1) if mode == "padded" else (1, 1)))


@each_mask
@pytest.mark.parametrize(
    ("mode", "lengths"), [("batch", [(140, 300)] * 2), ("batch", [(400, 150)]), ("padded", RAGGED)]
)
def test_wider_keys(device, mask, mode, lengths):
    check(problem_of(device, lengths, mode, mask, heads=(2, 1), sizes=(192, 128)), backward=None)


@pytest.mark.parametrize("mask", ["full", "causal"])
@pytest.mark.parametrize(("mode", "lengths"), [("batch", [(50, 270)]), ("packed", RAGGED[:3])])
def test_float16_has_a_backward_alone(device, mask, mode, lengths):
    check(problem_of(device, lengths, mode, mask, dtype=torch.float16), forward="portable")


@pytest.mark.parametrize("mode", ["batch", "packed"])
def test_tiles_are_paired_and_dealt_out(device, mode):
    check(problem_of(device, [(530, 530)], mode, "causal"))
    for sizes in ((128, 128), (192, 128)):
        check(problem_of(device, [(530, 530)], mode, "causal", heads=(8, 2), sizes=sizes), backward=None)


@pytest.mark.parametrize("heads", [(3, 1), (6, 2), (5, 5)], ids=str)
@pytest.mark.parametrize("mode", ["batch", "packed"])
def test_head_groups_and_the_gradient_of_the_lse(device, heads, mode):
    check(problem_of(device, [(40, 20)], mode, "causal", heads=heads, through_lse=True))


@pytest.mark.parametrize("layout", ["sbhd", "bhsd", "gaps"])
@pytest.mark.parametrize("lengths", [(33, 40), (1, 40), (33, 1)], ids=str)
@pytest.mark.parametrize("mask", ["full", "causal"])
def test_layouts(device, layout, lengths, mask):
    check(problem_of(device, [lengths] * 2, mask=mask, heads=(2, 2), layout=layout))


@pytest.mark.parametrize("scale", [1e-30, 1e-3, 4.0])
@pytest.mark.parametrize("mask", ["full", "causal"])
def test_scales(device, scale, mask):
    check(problem_of(device, [(40, 70)], mask=mask, options={"softmax_scale": scale}))


@each_mask
@pytest.mark.parametrize("mode", ["batch", "packed"])
def test_scores_far_below_those_of_the_zeros_past_the_end(device, mask, mode):
    problem = problem_of(device, [(40, 70)], mode, mask)
    problem.q += 4
    problem.k -= 4
    check(problem)


@each_mask
@pytest.mark.parametrize("mode", ["batch", "packed"])
def test_nothing_is_written_past_a_gradient(device, mask, mode):
    problem = problem_of(device, [(20, 300)], mode, mask)
    margins = [x.new_full((x.shape[-3] + 600, 1, 128), NAN) for x in (problem.q, problem.k, problem.v)]
    inner = [x[300:-300] if problem.packed else x[None, 300:-300] for x in margins]
    with attention_table.watching() as taken:
        problem.backward(*problem.forward(), dq=inner[0], dk=inner[1], dv=inner[2])
    assert taken == [("forward", "aiter"), ("backward", "aiter")]
    assert all(x[:300].isnan().all() and x[-300:].isnan().all() for x in margins)
    problem.verify(dict(zip(("dq", "dk", "dv"), inner, strict=True)))


@pytest.mark.parametrize("mask", ["causal", "top_left"])
@pytest.mark.parametrize(
    ("mode", "lengths"), [("batch", [(70, 300)]), ("batch", [(290, 33)]), ("packed", RAGGED)]
)
def test_unused_rows_reach_nothing(device, mask, mode, lengths):
    problem = problem_of(device, lengths, mode, mask)
    problem.verify(problem.with_unused_rows(NAN).ours_on("aiter"))


def test_the_longest_length_is_not_trusted(device):
    problem = problem_of(device, [(3, 3), (300, 270)], "packed", "causal")
    problem.options.update(max_seqlen_q=1, max_seqlen_k=1)
    check(problem)


def test_more_pieces_than_a_block_has_threads(device):
    lengths = [(0, 0)] * 600
    lengths[0], lengths[311], lengths[-1] = (20, 30), (40, 17), (18, 18)
    check(problem_of(device, lengths, "packed", "causal"))


def test_bad_offsets_stay_within_the_tensors(device):
    storage = torch.full((2, 700, 1, 128), NAN, dtype=torch.bfloat16, device=device)
    q, out = storage[:, 300:340]
    q.normal_()
    for lengths in ([30, 2**30], [-50, 80], [45, -20]):
        offsets = offsets_of(lengths, device)
        with attention_table.watching() as taken:
            jitops.flash_attn_varlen_func(q, q, q, offsets, offsets, 40, 40, out=out)
        assert taken == [("forward", "aiter")]
        assert out.isfinite().all() and storage.isnan().sum() == 2 * 660 * 128


@pytest.mark.parametrize(
    ("fields", "forward"),
    [
        ({"options": {"deterministic": True}}, "aiter"),
        ({"options": {"window_size": (9, 0)}}, "portable"),
        ({"options": {"softmax_scale": -0.1}}, "portable"),
        ({"mode": "lengths"}, "portable"),
        ({"layout": "unaligned"}, "portable"),
        ({"slopes": (1,)}, "portable"),
        ({"sizes": (120, 120)}, "portable"),
    ],
    ids=str,
)
def test_other_calls_take_our_own_kernels(device, fields, forward):
    check(problem_of(device, [(40, 20)], **fields), forward, "portable")


def test_rows_that_share_memory_take_our_own_kernels(device):
    problem = problem_of(device, [(40, 20)])
    problem.q = problem.q[:, :1].expand_as(problem.q)
    check(problem, "portable", "portable")


def test_the_widest_row_stride(device):
    problem = problem_of(device, [(20, 40)], mask="causal")
    for name in ("q", "k", "v", "grad_out"):
        dense = getattr(problem, name)
        setattr(problem, name, dense.new_empty(*dense.shape[:-1], 1 << 19)[..., :128].copy_(dense))
    check(problem)


@pytest.mark.parametrize("axis", [0, 2], ids=["batch", "head"])
@pytest.mark.parametrize(("stride", "kind"), [(2**30 - 2**19, "aiter"), (2**31, "portable")])
def test_the_largest_extent(device, axis, stride, kind):
    problem = problem_of(device, [(20, 40)] * 2, mask="causal", heads=(2, 2))
    storage = problem.q.new_empty(stride + 2**17)  # most of which is never touched
    for index, name in enumerate(("q", "k", "v", "grad_out")):
        dense = getattr(problem, name)
        strides = [stride if i == axis else step for i, step in enumerate(dense.stride())]
        setattr(problem, name, storage.as_strided(dense.shape, strides, index * 2**15).copy_(dense))
    check(problem, kind, kind)


def test_compiled(device):
    problem = problem_of(device, [(40, 20), (17, 30)], "packed", "causal", heads=(2, 1))
    attend = torch.compile(lambda q, k, v, _: problem.forward(q, k, v), fullgraph=True, backend="aot_eager")
    with attention_table.watching() as taken:
        problem.verify(problem.differentiate(attend))
    assert taken == [("forward", "aiter"), ("backward", "aiter")]


@pytest.mark.parametrize("seed", range(12))
def test_random_problems(device, seed):
    generator = random.Random(seed)
    torch.manual_seed(seed)

    def length():
        return max(1, generator.choice([16, 32, 64, 128, 192, 256, 384]) + generator.randint(-1, 1))

    mode, sizes = generator.choice(["batch", "packed", "padded"]), generator.choice([128, 128, 192])
    problem = problem_of(
        device,
        [(length(), length()) for _ in range(1 if mode == "batch" else 2)],
        mode,
        generator.choice(list(MASKS)),
        heads=generator.choice([(1, 1), (2, 1), (2, 2)]),
        sizes=(sizes, 128),
        layout=generator.choice(["dense", "bhsd", "gaps"]),
    )
    check(problem, backward="aiter" if sizes == 128 else None)
