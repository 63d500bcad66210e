"""How the entry points over a cache are called: their errors, their import paths, and compilation."""

import subprocess
import sys
from importlib import import_module
from unittest import mock

import pytest
import torch
import torch.fx.experimental._config

import jitops
from jitops.pytorch.choosing import ByTable

from support.attention import each_kind_and_the_fallback
from support.paged import FP8, PAGED_ENTRIES, Case, Problem, call, each_entry, integers, running_on

SMALL = Case([(1, 20), (3, 5)])
# What each entry point calls the arguments below, where that is not what unified_attention does.
SPELLINGS = {
    "unified": {},
    "varlen": {"seqused_k": "cu_seqlens_k", "softcap": "logits_soft_cap", "sinks": "sink_ptr"},
    "kvcache": {"k": "k_cache", "v": "v_cache", "seqused_k": "cache_seqlens", "sinks": "s_aux"},
    "mla": {
        "k": "kv_buffer", "out": "o", "cu_seqlens_q": "qo_indptr", "seqused_k": "kv_indptr",
        "block_table": "kv_indices", "softmax_scale": "sm_scale", "k_descale": "kv_scale",
        "num_splits": "num_kv_splits",
    },
}  # fmt: skip


def every_other(tensor):
    return tensor.repeat_interleave(2, -1)[..., ::2]


FAULTS = [
    *((name, TypeError, lambda x: x.float()) for name in ("q", "k", "v", "out")),
    *((name, TypeError, lambda x: x.half()) for name in ("k", "v", "out")),
    *(
        (name, TypeError, lambda x: "tensor")
        for name in ("q", "k", "v", "out", "block_table", "cu_seqlens_q")
    ),
    *((name, ValueError, lambda x: x[0]) for name in ("q", "k", "v", "out")),
    *((name, ValueError, lambda x: x.flatten()[0]) for name in ("q", "k", "v", "out", "block_table")),
    *((name, ValueError, every_other) for name in ("k", "v", "block_table", "cu_seqlens_q", "seqused_k")),
    *((name, TypeError, lambda x: x.long()) for name in ("block_table", "cu_seqlens_q", "seqused_k")),
    *((name, ValueError, lambda x: x[None]) for name in ("block_table", "cu_seqlens_q", "seqused_k")),
    ("k", ValueError, lambda x: x[..., :32]),
    ("k", ValueError, lambda x: x.repeat(1, 1, 1, 5)),
    ("k", ValueError, lambda x: x[:, :, :1].expand(-1, -1, 3, -1)),
    ("k", TypeError, lambda x: x.to(torch.float8_e5m2)),
    ("k", TypeError, lambda x: x.to(torch.uint8)),
    ("v", ValueError, lambda x: x[1:]),
    ("v", ValueError, lambda x: x[..., :0]),
    ("out", ValueError, lambda x: x[1:]),
    ("out", ValueError, lambda x: x[:1].expand_as(x)),
    ("cu_seqlens_q", ValueError, lambda x: x[:0]),
    ("softmax_scale", ValueError, lambda _: float("nan")),
    ("softmax_scale", TypeError, lambda _: "large"),
    ("softcap", ValueError, lambda _: -1.0),
    ("window_size", ValueError, lambda _: (-2, 0)),
    ("window_size", ValueError, lambda _: (1,)),
    ("window_size", TypeError, lambda _: (1.5, 0)),
    ("max_seqlen_q", TypeError, lambda _: 1.5),
    ("num_splits", ValueError, lambda _: -1),
    ("alibi_slopes", ValueError, lambda _: torch.ones(3)),
    ("alibi_slopes", TypeError, lambda _: torch.ones(4).half()),
    ("sinks", ValueError, lambda _: torch.ones(3)),
    ("sinks", TypeError, lambda _: torch.ones(4).int()),
    ("k_descale", ValueError, lambda _: torch.ones(2)),
    ("k_descale", TypeError, lambda _: torch.ones(1).double()),
    ("attention_chunk", ValueError, lambda _: -1),
    ("page_size", ValueError, lambda _: 8),
    ("kv_last_page_lens", ValueError, lambda _: None),
    ("kv_last_page_lens", ValueError, lambda x: x[:1]),
]


@each_entry
def test_errors_name_the_argument(entry):
    arguments = Problem(SMALL.for_entry(entry), "cpu").arguments(entry)
    for index, (name, error, spoil) in enumerate(FAULTS):
        if (name := SPELLINGS[entry].get(name, name)) in arguments:
            with pytest.raises(error, match=rf"\b{name}\b"):
                call(entry, arguments | {name: spoil(arguments[name])})
                pytest.fail(f"fault {index}, of {name}, was accepted")


@pytest.mark.parametrize("entry", PAGED_ENTRIES)
def test_a_table_needs_a_row_for_each_sequence(entry):
    problem = Problem(SMALL, "cpu")
    with pytest.raises(ValueError, match="block_table has shape"):
        problem.run(entry, "portable", block_table=problem.table[:1])


@pytest.mark.parametrize(("entry", "name"), [("unified", "out"), ("varlen", "out"), ("mla", "o")])
def test_out_may_not_overlap_q(entry, name):
    problem = Problem(SMALL.for_entry(entry), "cpu")
    with pytest.raises(ValueError, match=f"{name} overlaps q"):
        problem.run(entry, "portable", **{name: problem.q[..., : problem.case.sizes[1]]})


@pytest.mark.parametrize(
    ("entry", "name", "value"),
    [
        *(("unified", name, torch.ones(1)) for name in ("q_scales", "qq_bias")),
        *(("unified", name, True) for name in ("shuffled_kv_cache", "skip_reduce")),
        *(("varlen", name, torch.ones(1)) for name in ("bias", "cu_seqlens_k_padded")),
        ("varlen", "dropout_p", 0.1),
        *(("kvcache", name, torch.ones(1)) for name in ("qv", "cp_tot_seqused_k")),
        *((entry, "cp_world_size", 2) for entry in ("kvcache", "mla")),
        *(("mla", name, 2) for name in ("nhead_kv", "logit_cap", "return_logits")),
    ],
)
def test_what_is_lacking_is_refused(entry, name, value):
    with pytest.raises(NotImplementedError, match=name):
        Problem(SMALL.for_entry(entry), "cpu").run(entry, "portable", **{name: value})


@pytest.mark.parametrize("entry", ["unified", "kvcache", "mla"])
def test_a_gradient_is_refused(entry):
    problem = Problem(SMALL.for_entry(entry), "cpu")
    q = problem.q.clone().requires_grad_()
    with pytest.raises(RuntimeError, match=r"\bq requires.*no_grad"):
        problem.run(entry, "portable", q=q)
    with torch.no_grad():
        problem.verify(entry, *problem.run(entry, "portable", q=q))


@each_kind_and_the_fallback
@each_entry
def test_q_and_out_may_have_any_last_stride(device, kind, entry):
    problem = Problem(SMALL.for_entry(entry), device)
    arguments = problem.arguments(entry)
    strided = {name: every_other(arguments[name]) for name in ("q", "out", "o") if name in arguments}
    problem.verify(entry, *problem.run(entry, kind, **strided))


@each_kind_and_the_fallback
def test_unified_attention_as_vllm_calls_it(device, kind):
    """With q in a packed QKV, lists for the window, expanded scales, and buffers that have room to spare."""
    problem = Problem(Case([(1, 20), (3, 5), (0, 0)], descales="one", window=(7, 0)), device)
    spare = {
        "q": torch.cat([problem.q] * 2, 1)[:, :4],
        "window_size": [7, 0],
        "k_descale": problem.descales[1].expand(3, 2),
        "v_descale": torch.nn.Parameter(problem.descales[2][0], requires_grad=False),
        "cu_seqlens_q": torch.cat([problem.query_offsets, integers([6], device)]),
        "block_table": problem.table.repeat(2, 1),
        "softcap": 0,
    }
    problem.verify("unified", *problem.run("unified", kind, **spare))


@each_kind_and_the_fallback
@pytest.mark.parametrize("cache", [None, FP8], ids=["16-bit", "fp8"])
def test_kvcache_as_sglang_calls_it(device, kind, cache):
    """With offsets of new keys but no new keys, and with descales for the tensors that are not fp8."""
    problem = Problem(Case([(1, 20), (3, 5)], sizes=(128, 128), cache=cache, descales="one"), device)
    spare = {"cu_seqlens_k_new": problem.key_offsets, "q_descale": torch.tensor(3.0, device=device)}
    problem.verify("kvcache", *problem.run("kvcache", kind, **spare))


@pytest.mark.parametrize("entry", PAGED_ENTRIES)
@pytest.mark.parametrize("window", [torch.tensor([7, 1]), (7, 1, 0), [*torch.tensor([7, 1])]], ids=repr)
def test_a_window_has_the_forms_of_dense_attention(entry, window):
    """flash-attention's own tests pass a tensor."""
    problem = Problem(Case([(1, 20), (3, 15)], causal=False, window=(7, 1)), "cpu")
    problem.verify(entry, *problem.run(entry, "portable", window_size=window))


@each_entry
@pytest.mark.parametrize("hint", [None, torch.empty((), device="meta")], ids=["None", "tensor"])
def test_max_seqlen_q_may_be_none_or_a_tensor_that_is_not_read(entry, hint):
    problem = Problem(SMALL.for_entry(entry), "cpu")
    problem.verify(entry, *problem.run(entry, "portable", max_seqlen_q=hint))


@each_kind_and_the_fallback
@pytest.mark.parametrize("coded_query", [False, True])
def test_an_fp8_out_is_the_result_over_output_scale(device, kind, coded_query):
    problem = Problem(Case([(1, 20), (20, 30)], sizes=(128, 128), cache=FP8, coded_query=coded_query), device)
    wide = problem.run("unified", kind)[0][: problem.rows].float()
    out, scale = problem.new_out().to(FP8), torch.tensor(2.0**-9, device=device)
    assert problem.run("unified", kind, out=out, output_scale=scale)[0] is out
    assert (wide / scale).abs().max() > 448
    assert torch.equal(out[: problem.rows].float(), (wide / scale).clamp(-448, 448).to(FP8).float())


def test_output_scale_and_an_fp8_out_need_each_other():
    problem = Problem(SMALL, "cpu")
    out = problem.new_out().to(FP8)
    for error, name, overrides in [
        (TypeError, "out", {"out": out}),
        (TypeError, "output_scale", {"output_scale": torch.ones(1)}),
        (TypeError, "output_scale", {"out": out, "output_scale": torch.ones(1).half()}),
        (ValueError, "output_scale", {"out": out, "output_scale": torch.ones(2)}),
    ]:
        with pytest.raises(error, match=rf"\b{name}\b"):
            problem.run("unified", "portable", **overrides)


@each_kind_and_the_fallback
def test_varlen_allocates_its_output_and_takes_padded_queries(device, kind):
    problem = Problem(Case([(1, 20), (18, 30)]), device)
    rows = torch.tensor([2, *range(7, 25)], device=device)
    q = problem.q[-1].repeat(27, 1, 1).index_copy(0, rows, problem.q[:19])
    out, lse = problem.run("varlen", kind, q=q, out=None, cu_seqlens_q_padded=integers([2, 7, 27], device))
    for padding in ([0, 1], [3, 6], [25, 26]):
        kept = [*rows.tolist(), *padding]
        problem.verify("varlen", out[kept], lse[kept])


@pytest.mark.parametrize("path", ["ops.triton.unified_attention", "ops.triton.attention.unified_attention"])
def test_aiters_import_paths(path):
    assert import_module(f"jitops.{path}").unified_attention is jitops.unified_attention


@pytest.mark.slow
def test_serving_imports_neither_the_dense_ops_nor_the_reference():
    code = "import jitops, sys; jitops.unified_attention, jitops.mla.mla_decode_fwd; print(*sys.modules)"
    imported = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "jitops.families.attention.paged.unified" in imported
    assert not [
        name for name in imported if name.endswith(("attention.api", "attention.forward", "paged.reference"))
    ]


@each_entry
@pytest.mark.parametrize(
    ("device", "dynamic"),
    [("cpu", True), *(pytest.param("cuda", dynamic, marks=pytest.mark.gpu) for dynamic in (False, True))],
)
def test_compiled_on_views_of_one_cache(device, entry, dynamic):
    torch.compiler.reset()
    backend = "aot_eager" if device == "cpu" else "inductor"
    compiled = torch.compile(call, fullgraph=True, dynamic=dynamic, backend=backend)
    steps = [[(2, 50), (5, 40), (1, 0)], [(1, 70), (20, 33), (3, 9), (1, 1), (2, 120)]]
    for step, lengths in enumerate(steps[: 1 + dynamic]):
        problem = Problem(Case(lengths, (7, 1), query_layout="unaligned").for_entry(entry), device)
        with (
            torch.compiler.set_stance("fail_on_recompile" if step else "default"),
            torch.fx.experimental._config.patch(
                use_duck_shape=False
            ),  # or sizes that are equal by chance stay so
            running_on("portable"),
            mock.patch.object(
                ByTable, "_run_first_willing", autospec=True, side_effect=ByTable._run_first_willing
            ) as spy,
        ):
            results = compiled(entry, problem.arguments(entry))
        problem.verify(entry, *results)
        assert problem.k.data_ptr() in [
            x.data_ptr() for x in spy.call_args.args if isinstance(x, torch.Tensor)
        ]


@pytest.mark.slow
def test_a_compiled_fp8_out(device):
    torch.compiler.reset()
    problem = Problem(Case([(1, 20), (3, 30)], sizes=(128, 128), cache=FP8, coded_query=True), device)
    arguments = problem.arguments("unified") | {"output_scale": torch.tensor(0.01, device=device)}
    compiled = torch.compile(jitops.unified_attention, fullgraph=True, dynamic=True)
    outs = [problem.new_out().to(FP8) for _ in range(2)]
    for function, out in zip((compiled, jitops.unified_attention), outs, strict=True):
        function(**arguments | {"out": out})
    assert torch.equal(*(out.float() for out in outs))
