"""The call forms of the flash_attn package and of AITER's tests, against float64."""

import inspect
import math

import pytest
import torch

import jitops
import jitops.flash_attn as flash_attn

from support.attention import Case, Problem, laid_out
from support.numerics import normal
from support.torch_flash import as_torchs_flash_attention, has_registry

OPTIONS = (
    "dropout_p=0.0, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0, alibi_slopes=None, "
    "deterministic=False, return_attn_probs=False"
)
LENGTHS = "cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k"
SIGNATURES = {
    "flash_attn_func": f"q, k, v, {OPTIONS}",
    "flash_attn_kvpacked_func": f"q, kv, {OPTIONS}",
    "flash_attn_qkvpacked_func": f"qkv, {OPTIONS}",
    "flash_attn_varlen_func": f"q, k, v, {LENGTHS}, {OPTIONS}, block_table=None",
    "flash_attn_varlen_kvpacked_func": f"q, kv, {LENGTHS}, {OPTIONS}",
    "flash_attn_varlen_qkvpacked_func": f"qkv, cu_seqlens, max_seqlen, {OPTIONS}",
}


@pytest.mark.parametrize("name", SIGNATURES)
def test_signatures_are_the_packages(name):
    parameters = inspect.signature(getattr(flash_attn, name)).parameters.values()
    assert ", ".join(str(p.replace(annotation=p.empty)) for p in parameters) == SIGNATURES[name]


def call(name, problem, q, k, v, window=None):
    """With every argument by position."""
    option = problem.options.get
    lengths = [option(key) for key in LENGTHS.split(", ")] if problem.packed else []
    if "qkvpacked" in name:
        inputs = torch.stack([q, k, v], -3), *lengths[::2]
    else:
        inputs = q, *([torch.stack([k, v], -3)] if "kvpacked" in name else [k, v]), *lengths
    return getattr(flash_attn, name)(
        *inputs,
        option("dropout_p", 0.0),
        option("softmax_scale"),
        option("causal", False),
        option("window_size", (-1, -1)) if window is None else window,
        option("logits_soft_cap", 0.0),
        option("alibi_slopes"),
        False,
        True,
    )


def problem_for(name, device, **options):
    queries = 40 if "qkvpacked" in name else 25
    lengths, mode = (
        ([(queries, 40), (17, 17)], "packed") if "varlen" in name else ([(queries, 40)] * 2, "batch")
    )
    return Problem(Case(lengths, mode, (2, 2), (59, 59), options=options, slopes=(2, 2)), device)


@pytest.mark.parametrize("name", SIGNATURES)
def test_results_and_gradients(device, name):
    problem = problem_for(name, device, softmax_scale=0.2, logits_soft_cap=3.0, window_size=(12, 4))
    window = torch.tensor([12, 4]) if "packed" in name else [12, 4]
    problem.verify(problem.differentiate(lambda q, k, v, _: call(name, problem, q, k, v, window)[:2]))
    assert call(name, problem, problem.q, problem.k, problem.v)[2].numel() == 0


def assert_explains(problem, out, kept_of):
    """The output is that of float64 with the dropout mask that `kept_of` gives for a sequence."""
    chance, double = problem.options["dropout_p"], [x.double() for x in (problem.q, problem.k, problem.v)]
    for b, queries, _, q, k, v in problem._sequences(*double):
        probabilities = problem._attend_once(b, q, k, None)[0]
        kept = kept_of(b, queries, probabilities)
        assert abs(1 - kept[probabilities > 0].double().mean() - chance) < 0.1
        expected = ((probabilities * kept / (1 - chance)) @ v).transpose(0, 1)
        assert (out[queries] - expected).norm() < 2**-7 * expected.norm()


@pytest.mark.parametrize("name", ["flash_attn_func", "flash_attn_varlen_kvpacked_func"])
def test_probabilities_are_negative_where_dropped(device, name):
    problem = problem_for(name, device, dropout_p=0.3, causal=True, logits_soft_cap=5.0)
    out, _, signed = call(name, problem, problem.q, problem.k, problem.v)
    assert signed.shape == (2, 2, 25, 40)

    def kept_of(b, _, probabilities):
        own = signed[b, :, : probabilities.shape[1], : probabilities.shape[2]]
        torch.testing.assert_close(own.abs().double(), probabilities, rtol=2**-7, atol=0)
        return own >= 0

    assert_explains(problem, out, kept_of)


@pytest.mark.parametrize("mode", ["batch", "packed", "padded"])
def test_aiters_bytes_say_what_was_dropped(device, mode):
    lengths = [(20, 30)] * 2 if mode == "batch" else [(20, 30), (0, 4), (33, 18)]
    problem = Problem(Case(lengths, mode, options={"dropout_p": 0.17}), device)
    out, dropped = problem.forward(
        return_lse=False, return_attn_probs=True, how_v3_bf16_cvt=2, dropout_seed=None
    )
    assert dropped.dtype == torch.uint8
    assert dropped.shape == ((2, 2, 20, 30) if mode == "batch" else (2, len(out), 30))
    kept = dropped <= math.floor(255 * (1 - 0.17))  # as AITER's tests read them

    def kept_of(b, queries, probabilities):
        return (kept[:, queries[0]] if problem.packed else kept[b])[..., : probabilities.shape[2]]

    assert_explains(problem, out, kept_of)
    assert [x.numel() for x in problem.forward(return_attn_probs=True, dropout_p=0.0)[2:]] == [0]


def test_compiled(device):
    def attend(qkv):
        return flash_attn.flash_attn_qkvpacked_func(qkv, 0.0, None, True, [5, 0], 2.0, return_attn_probs=True)

    qkv = normal(1, 20, 3, 2, 64, dtype=torch.bfloat16, device=device)
    assert all(map(torch.equal, torch.compile(attend, fullgraph=True, backend="aot_eager")(qkv), attend(qkv)))


def test_errors_use_the_packages_names(device):
    qkv = normal(1, 20, 3, 2, 64, dtype=torch.bfloat16, device=device)
    with pytest.raises(ValueError, match=r"^softcap must be"):
        flash_attn.flash_attn_qkvpacked_func(qkv, softcap=-1.0)
    with pytest.raises(
        ValueError, match=r"kv must be \[B, Sk, 2, Hk, D\], but has shape \[1, 20, 3, 2, 64\]"
    ):
        flash_attn.flash_attn_kvpacked_func(qkv[:, :, 0], qkv)
    with pytest.raises(TypeError, match="cu_seqlens must be int32"):
        flash_attn.flash_attn_varlen_qkvpacked_func(qkv[0], torch.tensor([0, 20], device=device), 20)


def test_mha_fwd(device):
    options = {"dropout_p": 0.25, "causal": True, "window_size": (11, 0), "softmax_scale": 0.2}
    case = Case([(20, 30), (7, 25)], "lengths", options=options, bias=(23, 33), sinks=torch.randn(2))
    problem = Problem(case, device)
    keywords = {key: problem.options[key] for key in ("cu_seqlens_q", "cu_seqlens_kv", "bias", "sink_ptr")}
    into = laid_out(torch.empty_like(problem.q), "gaps")

    def attend(**more):
        generator, qkv = torch.Generator(device).manual_seed(1), (problem.q, problem.k, problem.v)
        return jitops.mha_fwd(*qkv, 0.25, 0.2, True, 11, -1, 0, True, True, gen=generator, **keywords, **more)

    out, lse, dropped, state = attend(out=into)
    assert out is into and dropped.shape == (2, 2, 23, 33) and torch.equal(attend()[0], out)
    problem.options["dropout_seed"] = state[:1]
    problem.verify({"out": out, "lse": lse})


def test_mha_fwd_of_fp8(device):
    problem = Problem(Case([(20, 30)]), device)
    codes = [x.to(torch.float8_e4m3fn) for x in (problem.q, problem.k, problem.v)]
    descales = {
        f"{x}_descale": torch.tensor([s], device=device) for x, s in zip("qkv", (0.5, 2.0, 4.0), strict=True)
    }
    problem.q, problem.k, problem.v = (
        (x.float() * s).bfloat16() for x, s in zip(codes, descales.values(), strict=True)
    )
    out, lse, dropped, _ = jitops.ops.mha.mha_fwd(
        *codes, 0.0, 0.125, False, -1, -1, 0, False, False, **descales
    )
    assert lse.numel() == dropped.numel() == 0
    problem.verify({"out": out})
    with pytest.raises(NotImplementedError, match="sink_size must be 0"):
        jitops.mha_fwd(*codes, 0.0, 0.125, True, 4, 0, 2, False, False)


def paged(problem):
    """A packed problem's keys and values in shuffled pages of 16, and their table."""
    table = torch.randperm(8, device=problem.device).view(2, 4)
    caches = [x.new_full((8 * 16, *x.shape[1:]), math.nan) for x in (problem.k, problem.v)]
    slots = (table[..., None] * 16 + torch.arange(16, device=problem.device)).flatten(1)
    for cache, rows in zip(caches, (problem.k, problem.v), strict=True):
        for own, keys in zip(slots, problem.keys, strict=True):
            cache[own[: len(rows[keys])]] = rows[keys]
    return *(cache.unflatten(0, (8, 16)) for cache in caches), table.int()


def test_a_block_table_refuses_only_the_backward(device):
    problem = Problem(Case([(20, 50), (1, 33)], "packed", options={"causal": True}), device)
    k, v, table = paged(problem)
    q = problem.q.clone().requires_grad_()
    out, lse, _ = flash_attn.flash_attn_varlen_func(
        q, k, v, **problem.options, return_attn_probs=True, block_table=table
    )
    problem.verify({"out": out.detach(), "lse": lse.detach()})
    with pytest.raises(NotImplementedError, match="block_table has no gradient"):
        out.sum().backward()


@has_registry
def test_a_block_table_of_torchs_flash_attention(device):
    if "block_table" not in str(torch.ops.aten._flash_attention_forward.default._schema):
        pytest.skip("this torch has no paged attention")
    problem = Problem(Case([(20, 50), (1, 33)], "packed", options={"causal": True}), device)
    k, v, table = paged(problem)
    offsets, lengths = problem.options["cu_seqlens_q"], problem.options["cu_seqlens_k"].diff()
    with as_torchs_flash_attention(device):
        out, lse, *_ = torch.ops.aten._flash_attention_forward(
            problem.q, k, v, offsets, None, 20, 50, 0.0, True, False, seqused_k=lengths, block_table=table
        )
    problem.verify({"out": out, "lse": lse})
