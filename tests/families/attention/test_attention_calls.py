"""Attention's entry points: outputs that the caller gives, the table, dropout, and bad input."""

import inspect
import itertools
import random
import sys

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import jitops
from jitops.families.attention import modules, reference, released
from jitops.families.attention import table as attention_table
from jitops.families.attention.backward import attention_backward_into
from jitops.families.attention.call import Call, for_ops, new_lse
from jitops.families.attention.forward import attention_into
from jitops.families.attention.reference_dropout import keeps
from jitops.ops import mha

from support.attention import (
    NAN,
    Case,
    Problem,
    check,
    each_kind,
    each_kind_on_gpu,
    laid_out,
    offsets_of,
    parts_per_key_head,
    running_on,
)
from support.numerics import normal, poisoned

BF16 = torch.bfloat16
GRADIENTS = ("dq", "dk", "dv")
AITERS_SIGNATURES = {
    "flash_attn_func": "q, k, v, dropout_p=0.0, softmax_scale=None, causal=False, window_size=(-1, -1, 0), "
    "bias=None, alibi_slopes=None, deterministic=True, return_lse=False, return_attn_probs=False, "
    "how_v3_bf16_cvt=1, cu_seqlens_q=None, cu_seqlens_kv=None, sink_ptr=None, num_splits=0",
    "flash_attn_varlen_func": "q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, "
    "min_seqlen_q=0, dropout_p=0.0, softmax_scale=None, logits_soft_cap=0.0, causal=False, "
    "window_size=(-1, -1, 0), bias=None, alibi_slopes=None, deterministic=False, return_lse=False, "
    "return_attn_probs=False, how_v3_bf16_cvt=1, block_table=None, out=None, cu_seqlens_q_padded=None, "
    "cu_seqlens_k_padded=None, sink_ptr=None",
}


def margins_are_intact(view):
    """Whether the memory around a view is still NaN. It spoils the view."""
    view.fill_(NAN)
    return bool(view._base.isnan().all())


@pytest.mark.parametrize("name", AITERS_SIGNATURES)
def test_signatures_are_aiters(name):
    parameters = inspect.signature(getattr(mha, name)).parameters.values()
    positional = [str(p.replace(annotation=p.empty)) for p in parameters if p.kind is not p.KEYWORD_ONLY]
    assert ", ".join(positional) == AITERS_SIGNATURES[name]


@each_kind
@pytest.mark.parametrize("key_heads", [4, 1])
@pytest.mark.parametrize("mode", ["batch", "padded"])
def test_packed_qkv_and_its_gradient_in_place(device, kind, mode, key_heads):
    problem = Problem(
        Case([(70, 70)] * 2, mode, (4, key_heads), through_lse=True, options={"causal": True}), device
    )
    qkv = torch.cat([problem.q, problem.k, problem.v], -2)
    grad_qkv = laid_out(torch.full_like(qkv, NAN), "gaps")
    problem.q, problem.k, problem.v = qkv.split([4, key_heads, key_heads], -2)
    into = dict(zip(GRADIENTS, grad_qkv.split([4, key_heads, key_heads], -2), strict=True))
    with running_on(kind), torch.autograd.profiler.profile() as profile:
        out, lse = problem.forward()
        returned = problem.backward(out, lse, **into)
    copies = [
        event for event in profile.function_events if event.name == "aten::copy_" and not event.cpu_parent
    ]
    assert not copies
    assert not any(event.name == "aten::contiguous" for event in profile.function_events)
    assert all(result is given for result, given in zip(returned, into.values(), strict=True))
    problem.verify({"out": out, "lse": lse, **into})
    assert margins_are_intact(grad_qkv)


@pytest.mark.parametrize(
    ("mode", "shape"), [("batch", (20, 30)), ("packed", (40, 30)), ("padded", (1, 2, 20, 30))]
)
def test_separate_backward_with_bias_and_dropout(device, mode, shape):
    problem = Problem(Case([(20, 30)] * 2, mode, bias=shape, options={"dropout_p": 0.2}), device)
    dbias = torch.full_like(problem.bias, NAN)
    gradients = problem.backward(*problem.forward(), dbias=dbias)
    problem.verify({**dict(zip(GRADIENTS, gradients, strict=True)), "dbias": dbias})


@each_kind
def test_out_is_written_and_returned(device, kind):
    problem = Problem(Case([(70, 40), (9, 90)], "padded"), device)
    out = laid_out(torch.full_like(problem.q, NAN), "gaps")
    with running_on(kind):
        returned, lse = problem.forward(out=out)
        through_autograd = problem.differentiate(
            lambda *x: problem.forward(*x[:3], out=torch.empty_like(out))
        )
    assert returned is out
    problem.verify({"out": out, "lse": lse})
    problem.verify(through_autograd)
    assert margins_are_intact(out)


def test_unaligned_outputs_take_the_portable_kernels(device):
    problem = Problem(Case([(20, 30)], "padded", (2, 2)), device)
    likes = {"out": problem.q, "dq": problem.q, "dk": problem.k, "dv": problem.v}
    outputs = {name: laid_out(torch.full_like(x, NAN), "unaligned") for name, x in likes.items()}
    with attention_table.watching() as taken:
        problem.backward(*problem.forward(out=outputs["out"]), **{name: outputs[name] for name in GRADIENTS})
    assert taken == [("forward", "portable"), ("backward", "portable")]
    problem.verify(outputs)
    assert all(map(margins_are_intact, outputs.values()))


@each_kind
@pytest.mark.parametrize("mode", ["batch", "padded"])
def test_parts_are_summed_into_unaligned_gradients(device, kind, mode):
    problem = Problem(Case([(20, 30)] * 2, mode, (12, 2), (64, 40)), device)
    into = {
        name: laid_out(torch.full_like(x, NAN), "unaligned")
        for name, x in (("dk", problem.k), ("dv", problem.v))
    }
    with running_on(kind):
        problem.backward(*problem.forward(), **into)
    problem.verify(into)
    assert all(map(margins_are_intact, into.values()))


@each_kind
@pytest.mark.parametrize("mode", ["batch", "lengths", "padded"])
def test_a_call_that_makes_no_lse(device, kind, mode):
    # On a GPU, these are more tiles than multiprocessors.
    heads = (160, 2) if device == "cuda" else (2, 1)
    problem = Problem(Case([(70, 40)] * 2, mode, heads, options={"causal": True}), device)
    with running_on(kind):
        out = problem.forward(return_lse=False)
        assert torch.equal(out, problem.forward()[0])
    problem.verify({"out": out})


@pytest.mark.parametrize(
    "options", [{}, {"causal": True}, {"causal": True, "window_size": (5, 0), "softmax_scale": 0.5}], ids=str
)
@pytest.mark.parametrize("packed", [False, True])
def test_a_call_takes_at_most_a_dozen_python_frames(device, packed, options):
    if not hasattr(torch.Tensor, "__dlpack_c_exchange_api__"):
        pytest.skip("this torch hands over its tensors through Python")
    q, offsets = normal(1, 9, 2, 64, dtype=BF16, device=device), offsets_of([9], device)
    attend, arguments = (
        (jitops.flash_attn_varlen_func, (q[0], q[0], q[0], offsets, offsets, 9, 9))
        if packed
        else (jitops.flash_attn_func, (q, q, q))
    )
    attend(*arguments, **options)
    frames = []
    sys.setprofile(lambda frame, event, _: event == "call" and frames.append(frame.f_code.co_name))
    try:
        attend(*arguments, **options)
    finally:
        sys.setprofile(None)
    assert frames[0] == attend.__name__ and len(frames) <= 12, frames


def test_features_that_are_not_adjacent(device):
    problem = Problem(Case([(20, 30)], "packed", (2, 2)), device)
    for name in ("q", "k", "v", "grad_out"):
        setattr(problem, name, getattr(problem, name).mT.contiguous().mT)
    out, lse = problem.forward(out=torch.empty_like(problem.q))
    gradients = problem.backward(out, lse, dk=torch.empty_like(problem.k))
    problem.verify({"out": out, **dict(zip(GRADIENTS, gradients, strict=True))})


@each_kind
def test_expanded_inputs(device, kind):
    problem = Problem(Case([(40, 70)] * 2, heads=(2, 2)), device)
    problem.k, problem.v = problem.k[:1].expand_as(problem.k), problem.v[:, :, :1].expand_as(problem.v)
    problem.grad_out = problem.grad_out[:1, :1].expand_as(problem.grad_out)
    with running_on(kind):
        actual = problem.ours()
    problem.verify(actual)


@each_kind
@pytest.mark.parametrize("used", ["out", "lse"])
def test_sums_of_one_result(device, kind, used):
    problem = Problem(Case([(40, 70)]), device)
    problem.grad_out.fill_(used == "out")
    leaves = [x.detach().requires_grad_() for x in (problem.q, problem.k, problem.v)]
    with running_on(kind):
        out, lse = problem.forward(*leaves)
        (out if used == "out" else lse).sum().backward()
    problem.grad_lse = torch.ones_like(lse) if used == "lse" else None
    problem.verify({name: leaf.grad for name, leaf in zip(GRADIENTS, leaves, strict=True)})


@each_kind
def test_one_key_gives_its_value_and_no_gradient_to_the_scores(device, kind):
    problem, actual = check(Case([(70, 1)], heads=(2, 2)), device, kind)
    assert torch.equal(actual["out"], problem.v.expand_as(actual["out"]))
    # All that is left is the difference of two float32 sums of the same 64 products.
    noise = 64 * 2**-23 * (problem.grad_out * problem.v).float().abs().sum(-1, keepdim=True) / 8
    assert bool((actual["dq"].abs() <= noise * problem.k.abs()).all())
    assert bool((actual["dk"].abs() <= (noise * problem.q.abs()).sum(1, keepdim=True)).all())


def test_a_bias_of_minus_infinity_masks(device):
    problem = Problem(Case([(40, 150)] * 2, bias=(2, 1, 40, 150)), device)
    problem.bias[0, ..., :130] = problem.bias[1, :, :7] = -torch.inf
    problem.verify(problem.ours())


@each_kind
def test_oversized_windows_and_the_length_hints_change_nothing(device, kind):
    problem = Problem(Case([(70, 40), (9, 90)], "packed"), device)
    with running_on(kind):
        expected, _ = problem.forward()
        for options in (
            *({"window_size": (size, size)} for size in (130, 2**31 - 1, 2**70)),
            {"max_seqlen_q": 1, "max_seqlen_k": 0, "min_seqlen_q": 20, "how_v3_bf16_cvt": 0},
        ):
            assert torch.equal(problem.forward(**options, return_lse=False), expected)


@each_kind_on_gpu
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("sizes", [(64, 64), (128, 128), (192, 128)], ids=str)
def test_a_deterministic_backward_repeats_its_bits(device, kind, sizes, causal):
    options = {"causal": causal, "deterministic": True}
    for lengths, mode in (([(2100, 2100)] * 3, "batch"), ([(3000, 2500), (1, 700), (900, 1300)], "packed")):
        problem = Problem(Case(lengths, mode, (16, 4), sizes, options=options), device)
        with running_on(kind):
            first, *others = [problem.ours() for _ in range(5)]
        assert all(torch.equal(first[name], other[name]) for other in others for name in first)


@pytest.mark.parametrize("demanded", [False, True])
def test_torchs_deterministic_mode_overrides_the_argument(demanded):
    q, lse, traced = torch.randn(1, 8, 1, 64, dtype=torch.bfloat16), torch.zeros(1, 1, 8), []

    def note_flags(graph, _):
        traced.extend(node.args[-2] for node in graph.graph.nodes if "attention_backward" in str(node.target))
        return graph

    torch.compiler.reset()
    torch.set_deterministic_debug_mode("error" if demanded else "default")
    try:
        backward = torch.compile(jitops.flash_attn_backward, backend=note_flags, fullgraph=True)
        backward(q, q, q, q, q, lse, deterministic=False)
    finally:
        torch.set_deterministic_debug_mode("default")
    assert traced == [demanded]


@each_kind
@pytest.mark.parametrize("mode", ["lengths", "packed", "padded"])
def test_garbage_offsets_stay_in_bounds(device, kind, mode):
    choices, rows = random.Random(0), 140
    shape = (3, rows, 1, 64) if mode == "lengths" else (rows, 1, 64)
    values = [-(2**31), -200, -1, 0, 1, 64, 100, rows - 1, rows, rows + 1, 300, 2**29, 2**31 - 1]

    def guarded(make=torch.zeros):
        return laid_out(make(shape, dtype=BF16, device=device), "gaps")

    def guarded_floats(like):
        return poisoned(like.numel() + 2**16, dtype=torch.float32, device=device)[2**15 : -(2**15)].view(
            like.shape
        )

    for trial in range(6):
        offsets = [
            torch.tensor(choices.choices(values, k=4), dtype=torch.int32, device=device) for _ in range(4)
        ]
        call = Call(
            *(guarded(torch.randn) for _ in range(3)), *offsets[: 4 if mode == "padded" else 2], scale=0.1
        )
        call = call._replace(right=choices.choice([-1, 0]), deterministic=trial % 2 == 0)
        if mode != "lengths" and kind == "portable" and trial > 3:
            call = call._replace(bias=laid_out(torch.zeros(3, 1, 30, 20, device=device), "gaps"))
        lse, out, gradients = (
            guarded_floats(new_lse(call.q)).zero_(),
            guarded(),
            [guarded() for _ in range(3)],
        )
        with running_on(kind):
            attention_into(out, lse, *for_ops(call))
            attention_backward_into(
                *gradients, None, None, guarded(torch.randn), None, out, lse, *for_ops(call)
            )
        assert bool(out.isfinite().all())
        assert all(map(margins_are_intact, (out, lse, *gradients)))


def test_sequences_longer_than_their_bias_are_cut_to_it(device):
    problem = Problem(Case([(20, 30), (9, 12)], "padded", bias=(2, 1, 20, 30)), device)
    problem.options["cu_seqlens_q"], problem.options["cu_seqlens_k"] = (
        offsets_of(lengths, device) for lengths in ([24, 9], [33, 12])
    )
    problem.verify(problem.ours())


@pytest.mark.parametrize("mode", ["lengths", "padded"])
def test_the_fallback_is_as_accurate(device, mode, monkeypatch):
    options = {
        "dropout_p": 0.2,
        "window_size": (30, 4),
        **({"logits_soft_cap": 2.0} if mode == "padded" else {}),
    }
    bias = (1, 2, 70, 50) if mode == "padded" else (53,)
    case = Case(
        [(70, 50), (0, 3), (4, 0), (20, 30)],
        mode,
        (2, 1),
        bias=bias,
        slopes=(4, 2),
        through_lse=True,
        options=options,
    )
    problem = Problem(case, device)
    monkeypatch.setattr(reference, "_SCORES_AT_ONCE", 3000)
    problem.verify(problem.ours_on("fallback"))


def test_the_dropout_mask_is_the_references(device):
    # With equal scores and one-hot values, the output is the mask.
    q = torch.zeros(2, 70, 3, 64, dtype=BF16, device=device)
    v = torch.eye(64, dtype=BF16, device=device)[None, :, None].expand(2, -1, 3, -1)
    positions, seed = torch.arange(70, device=device), torch.tensor([-(2**62) - 12345], device=device)
    out = jitops.flash_attn_func(q, v, v, 0.75, dropout_seed=seed).transpose(1, 2)
    for b in range(2):
        assert torch.equal(out[b], keeps(seed, 0.75, b, 3, positions, positions[:64]).to(BF16) / 16)


@pytest.mark.parametrize("chance", [0.1, 0.5])
def test_the_dropout_mask_looks_random(chance):
    positions = torch.arange(256)
    seeds = torch.tensor([0, 1, 2**32])
    masks = torch.stack(
        [torch.stack([keeps(seed, chance, b, 3, positions, positions) for b in range(3)]) for seed in seeds]
    )
    unit = (masks.double() - (1 - chance)) / (chance * (1 - chance)) ** 0.5

    def deviations(values):
        return abs(float(values.sum())) / values.numel() ** 0.5

    assert deviations(unit) < 4
    for dim, step in [*itertools.product(range(5), [1]), (3, 2), (4, 2), (3, 64), (4, 64)]:
        assert deviations(unit * unit.roll(step, dim)) < 4
    assert deviations((unit * unit.mT).triu(1)) < 4
    assert deviations(unit[:, 0, 1] * unit[:, 1, 0]) < 4
    assert deviations(unit * unit.roll(1, 3) * unit.roll(1, 4) * unit.roll((1, 1), (3, 4))) < 4
    for dim in (3, 4):
        assert 0.93 < float(unit.sum(dim).var()) / 256 < 1.07


def test_dropout_follows_torchs_generator_and_checkpointing(device):
    q = normal(1, 30, 2, 64, dtype=BF16, device=device).requires_grad_()

    def attend(x):
        return jitops.flash_attn_func(x, x, x, 0.5)

    def step(function):
        torch.manual_seed(1)
        out = function(q)
        return torch.cat([out, *torch.autograd.grad(out, q, out)])

    assert not torch.equal(attend(q), attend(q))
    assert torch.equal(step(attend), step(lambda x: checkpoint(attend, x, use_reentrant=False)))


@pytest.mark.parametrize(
    ("keys", "parts"), [(128 * 128, 1), (64 * 128, 2), (33 * 128, 4), (30 * 128, 6), (9, 12), (0, 1)]
)
def test_few_keys_share_out_their_query_heads(keys, parts):
    q, k = torch.empty(1, 9, 24, 8), torch.empty(1, keys, 2, 8)
    assert parts_per_key_head(q, k) == parts_per_key_head(q[0], k[0]) == parts


def bad_calls(device):
    q, k = (normal(2, rows, heads, 16, dtype=BF16, device=device) for rows, heads in ((5, 4), (7, 2)))
    offsets, floats = offsets_of([2, 3], device), torch.ones(4, device=device)
    endless = k[:, :1].expand(-1, 2**29, -1, -1)
    out, lse = jitops.flash_attn_func(q, k, k, return_lse=True)
    library = modules.portable_forward.variant(KERNELS="portable", DTYPE=BF16, HEAD_QK=64, HEAD_V=64)
    words = offsets.new_empty(1)

    def raw(*call, **options):
        return library.forward(out, lse, *for_ops(Call(*call, **options)))

    def attend(q=q, k=k, v=k, **options):
        return jitops.flash_attn_func(q, k, v, **options)

    def packed(q=q[0], offsets_q=offsets, offsets_k=offsets, **options):
        return jitops.flash_attn_varlen_func(q, k[0], k[0], offsets_q, offsets_k, 3, 3, **options)

    def backward(dout=out, lse=lse, **options):
        return jitops.flash_attn_backward(dout, q, k, k, out, lse, **options)

    yield (
        ValueError,
        {
            r"q must be \[B, S, H, D\]": lambda: attend(q[0]),
            r"q must be \[total, H, D\]": lambda: packed(q),
            r"k has shape \[1, 7, 2, 16\], but must have \[2, 7, 2, 16\]": lambda: attend(k=k[:1]),
            r"k has shape \[2, 7, 2, 8\]": lambda: attend(k=k[..., :8]),
            "v has shape": lambda: attend(v=k[:, 1:]),
            r"q's heads \(3\) must be a positive multiple of k's \(2\)": lambda: attend(q[:, :, :3]),
            r"multiple of k's \(0\)": lambda: attend(k=k[:, :, :0]),
            r"k has shape \[2, 7, 2, 16\], but must have \[2, 7, 2, 12\]": lambda: attend(q[..., :12]),
            r"v has shape \[2, 6, 2, 9\]": lambda: attend(v=k[:, 1:, :, :9]),
            "v's is 257": lambda: attend(v=k.new_empty(2, 7, 2, 257)),
            "from 1 to 256, but q's is 0": lambda: attend(q[..., :0]),
            "v's is 264": lambda: attend(v=k.new_empty(2, 7, 2, 264)),
            "k has 536870912 rows": lambda: attend(k=endless, v=endless),
            "too many for one call": lambda: attend(q.repeat(1, 1, 32, 1), endless[:, 1:], endless[:, 1:]),
            "softmax_scale must be finite": lambda: attend(softmax_scale=NAN),
            "dropout_p must be at least 0 and below 1, and is 1": lambda: attend(dropout_p=1.0),
            "and is -0.5": lambda: attend(dropout_p=-0.5),
            "logits_soft_cap must be": lambda: packed(logits_soft_cap=-1.0),
            "window_size must be -1 or more": lambda: attend(window_size=(-2, 0)),
            r"window_size must be \(left, right\)": lambda: attend(window_size=4),
            "causal_align must be": lambda: attend(causal_align="top"),
            "how_v3_bf16_cvt must be": lambda: attend(how_v3_bf16_cvt=3),
            "num_splits must be": lambda: attend(num_splits=-1),
            "does not broadcast to": lambda: attend(bias=q.new_zeros(7, 5)),
            r"must be \[total_q, max_seqlen_k\]": lambda: packed(bias=q.new_zeros(5, 2)),
            r"with \[B, H\] = \[2, 4\]": lambda: packed(bias=q.new_zeros(3, 1, 3, 3)),
            r"alibi_slopes has shape \[3\], but must have \[4\] or \[2, 4\]": lambda: attend(
                alibi_slopes=floats[1:]
            ),
            "cu_seqlens_kv has shape": lambda: attend(cu_seqlens_kv=offsets[1:]),
            "cu_seqlens_k has shape": lambda: packed(offsets_k=offsets[1:]),
            "cu_seqlens_q_padded has shape": lambda: packed(cu_seqlens_q_padded=offsets[1:]),
            "cu_seqlens_q is empty": lambda: packed(offsets_q=offsets[:0]),
            "cu_seqlens_k must be contiguous": lambda: packed(offsets_k=offsets.repeat(2)[::2]),
            "packed sequences need": lambda: packed(offsets_k=None),
            "out has shape": lambda: packed(out=out),
            "out overlaps q": lambda: packed(out=q[0]),
            "out is an expanded view": lambda: packed(out=out[0, :1].expand(5, -1, -1)),
            "dout has shape": lambda: backward(out[:1]),
            "softmax_lse has shape": lambda: backward(lse=lse.mT),
            "dlse has shape": lambda: backward(dlse=lse[0]),
            "dk has shape": lambda: backward(dk=q),
            "dk overlaps dv": lambda: backward(**dict.fromkeys(("dk", "dv"), torch.empty_like(k))),
            "dq overlaps dout": lambda: backward(dq=out),
            "dbias is given, but bias is not": lambda: backward(dbias=lse),
            "needs a dropout_seed": lambda: backward(dropout_p=0.1),
            "scratch must be": lambda: released.attention_forward_out(out, lse, words[:0], *Call(q, k, k)),
            "only packed sequences": lambda: raw(q, k, k, key_starts=offsets),
            "k must have a last stride of 1": lambda: raw(q, k.mT.contiguous().mT, k),
            "this variant takes": lambda: raw(q.repeat(1, 1, 1, 5), k, k),
            **(
                {"cu_seqlens_k is on cpu": lambda: packed(offsets_k=offsets.cpu())}
                if device == "cuda"
                else {}
            ),
        },
    )
    yield (
        TypeError,
        {
            "q must be bfloat16 or float16, not float32": lambda: attend(q.float()),
            "v must be bfloat16, not float16": lambda: attend(v=k.half()),
            "k must be a torch.Tensor": lambda: attend(k=None),
            "cu_seqlens_q must be a torch.Tensor": lambda: packed(offsets_q=[0, 2, 5]),
            "cu_seqlens_kv must be a torch.Tensor": lambda: attend(cu_seqlens_kv=[0, 2, 5]),
            "window_size must hold integers, not tensor": lambda: attend(window_size=floats[:2]),
            "alibi_slopes must be a torch.Tensor": lambda: attend(alibi_slopes=0.5),
            "cu_seqlens_q must be int32, not int64": lambda: packed(offsets_q=offsets.long()),
            "bias must be float32 or bfloat16, not bool": lambda: attend(bias=q.new_ones(5, 7).bool()),
            "alibi_slopes must be float32": lambda: attend(alibi_slopes=floats.double()),
            "dropout_seed must be int64": lambda: attend(dropout_p=0.1, dropout_seed=words),
            "window_size must hold integers": lambda: attend(window_size=(1.5, 0)),
            "softmax_lse must be float32": lambda: backward(lse=lse.half()),
            "dv must be torch.bfloat16": lambda: backward(dv=k.float()),
            "softmax_lse must be a torch.Tensor": lambda: backward(lse=None),
            "dlse must be a torch.Tensor": lambda: backward(dlse=0.0),
            "num_splits must be an integer": lambda: attend(num_splits=None),
            "max_seqlen_q must be an integer": lambda: jitops.flash_attn_varlen_func(
                q[0], k[0], k[0], offsets, offsets, None, 3, bias=q.new_zeros(5, 3)
            ),
            "softmax_scale must be a number": lambda: attend(softmax_scale="1"),
        },
    )
    leaf = q.clone().requires_grad_()
    yield (
        NotImplementedError,
        {
            "third element of window_size": lambda: attend(window_size=(4, 0, 2)),
            "no gradient for alibi_slopes": lambda: (
                attend(alibi_slopes=floats.clone().requires_grad_()).sum().backward()
            ),
            "no second derivative": lambda: torch.autograd.grad(attend(leaf).sum(), leaf, create_graph=True),
        },
    )


def test_bad_arguments_name_their_cause(device):
    for exception, calls in bad_calls(device):
        for message, call in calls.items():
            with pytest.raises(exception, match=message):
                call()


@pytest.mark.parametrize("packed", [False, True])
def test_errors_from_below_use_the_callers_names(device, packed):
    case = Case([(5, 7)] * 2, "padded" if packed else "lengths", slopes=(2,), options={"dropout_p": 0.1})
    problem = Problem(case, device)
    out, lse = problem.forward()
    tensors = {name: x for name, x in problem.options.items() if isinstance(x, torch.Tensor)}
    assert len(tensors) == (6 if packed else 4)
    for name, tensor in tensors.items():
        for spoilt in (tensor.to("meta"), tensor.to_sparse(), *[tensor.cpu()] * (device == "cuda")):
            with pytest.raises(ValueError, match=rf": {name} (is on|cannot be used)"):
                problem.forward(**{name: spoilt})
            with pytest.raises(ValueError, match=rf": {name} (is on|cannot be used)"):
                problem.backward(out, lse, **{name: spoilt})
    with pytest.raises(ValueError, match=": softmax_lse is on the meta"):
        problem.backward(out, lse.to("meta"))
    with pytest.raises(ValueError, match=": dlse is on the meta"):
        problem.backward(out, lse, dlse=lse.to("meta"))
    with pytest.raises(ValueError, match="cannot write dq,"):
        problem.backward(out, lse, dq=torch.empty_like(problem.q)._neg_view())
    problem.grad_out.requires_grad_()
    with pytest.raises(RuntimeError, match="its dout requires grad"):
        problem.backward(out, lse)
