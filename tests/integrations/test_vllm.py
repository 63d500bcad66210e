"""The vLLM plugin. Most of this skips without vLLM: docs/vllm.md has the command."""

import json
import os
import re
import subprocess
import sys
from importlib.util import find_spec
from types import SimpleNamespace

import pytest
import torch

import jitops
from jitops.integrations.vllm import check_version

from support import DATA, REPOSITORY

needs_vllm = pytest.mark.skipif(not find_spec("vllm"), reason="vLLM is not installed")
ON_LOOPBACK = {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "VLLM_NO_USAGE_STATS": "1"}
MODULES = {"paged_attention", "kv_cache", "rmsnorm", "rope", "activation"}
# Two steps of a bfloat16 logit between 16 and 32.
ROUNDING = 0.25


def test_the_entry_point_does_nothing_until_it_is_selected(project):
    pattern = r'entry-points."vllm.general_plugins"\]\njitops = "(.*):(.*)"'
    module, function = re.search(pattern, (REPOSITORY / "pyproject.toml").read_text()).groups()
    call = f"import sys, {module}; {module}.{function}(); assert not {{'torch', 'vllm'}} & set(sys.modules)"
    project.run(call, env={"JITOPS_VLLM": None})
    project.write("vllm.py", "__version__ = '0.11.2'")
    refusal = project.run(call, env={"JITOPS_VLLM": 1}, succeeds=False)
    assert "works with vLLM 0.32 to 0.35, but this is 0.11.2" in refusal.stderr


def test_which_versions_are_taken():
    for version in ("0.32.0", "0.35.1rc1.dev3+g1234567"):
        check_version(version)
    for version in ("0.31.9", "0.36.0", "1.33.0", "dev"):
        with pytest.raises(jitops.Error, match=re.escape(f"but this is {version}")):
            check_version(version)


def serve(folder, mode, is_selected):
    """The answers, and the modules of jitops that were called."""
    env = {**os.environ, **ON_LOOPBACK, "VLLM_CACHE_ROOT": str(folder), "JITOPS_VERBOSE": "1"}
    command = [sys.executable, DATA / "vllm_generate.py", mode, file := folder / "answers.json"]
    run = subprocess.run(
        command, env={**env, "JITOPS_VLLM": str(int(is_selected))}, capture_output=True, text=True
    )
    assert run.returncode == 0, run.stdout + run.stderr
    # Only a call loads or compiles a library.
    called = re.findall(r"jitops: (?:loaded|compiling) (\w+)", run.stdout + run.stderr)
    return json.loads(file.read_text()), set(called)


@pytest.fixture(scope="module")
def stock(tmp_path_factory):
    answers, called = serve(tmp_path_factory.mktemp("stock"), "eager", is_selected=False)
    assert not called
    return answers


@needs_vllm
@pytest.mark.slow
@pytest.mark.parametrize("mode", ["eager", "compiled"])
def test_greedy_tokens_are_stock_vllms(stock, mode, tmp_path):
    answers, called = serve(tmp_path, mode, is_selected=True)
    assert called >= MODULES
    agreed, worst = 0, 0.0
    for ours, theirs in zip(answers, stock, strict=True):
        for step, token in enumerate(ours["tokens"]):
            logprobs = theirs["logprobs"][step]
            worst = max(worst, abs(ours["logprobs"][step][str(token)] - logprobs[str(token)]))
            if token != theirs["tokens"][step]:
                assert max(logprobs.values()) - logprobs[str(token)] <= ROUNDING, (
                    "only a tie may go either way"
                )
                break
            agreed += 1
    total = sum(len(answer["tokens"]) for answer in stock)
    print(f"{mode}: {agreed} of {total} tokens agree, and their log-probabilities within {worst:.3f}")
    assert agreed >= total * 2 / 3
    assert worst <= ROUNDING


@pytest.fixture(scope="module")
def plugin():
    from vllm.config import VllmConfig, set_current_vllm_config
    from vllm.plugins import load_general_plugins

    with pytest.MonkeyPatch.context() as patch:
        for name, value in {**ON_LOOPBACK, "JITOPS_VLLM": "1"}.items():
            patch.setenv(name, value)
        load_general_plugins()
        with set_current_vllm_config(VllmConfig()):
            yield


@needs_vllm
@pytest.mark.parametrize("is_neox", [True, False])
@pytest.mark.parametrize(
    "parameters",
    [
        {"partial_rotary_factor": 0.5},
        {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 32},
        {
            "rope_type": "llama3",
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 32,
        },
    ],
    ids=["partial", "yarn", "llama3"],
)
def test_rope_is_vllms(plugin, parameters, is_neox):
    from vllm.model_executor.layers.rotary_embedding import get_rope

    layer = get_rope(64, 64, is_neox, parameters, torch.float32)
    assert type(layer).__name__.startswith("Jitops")
    positions, (query, key, _) = torch.randint(64, (5,)), torch.randn(5, 512).split([256, 128, 128], dim=-1)
    expected = layer.forward_native(positions, query, key)
    torch.testing.assert_close(layer(positions, query.clone())[0], expected[0])
    torch.testing.assert_close(layer(positions, query, key), expected)
    torch.testing.assert_close((query, key), expected)


@needs_vllm
def test_norms_and_activations_are_vllms(plugin):
    from vllm import ir
    from vllm.model_executor.layers.activation import GeluAndMul, SiluAndMul

    x, residual, weight = torch.randn(5, 64), torch.randn(5, 64), torch.randn(64)
    for layer in (SiluAndMul(), GeluAndMul(), GeluAndMul("tanh")):
        assert type(layer).__name__.startswith("Jitops")
        torch.testing.assert_close(layer(x), layer.forward_native(x))
    for norm, inputs in ((ir.ops.rms_norm, [x]), (ir.ops.fused_add_rms_norm, [x, residual])):
        with norm.set_priority(["jitops", "native"]):
            assert norm.dispatch(*inputs, weight, 1e-6).provider == "jitops"
            for arguments in ((weight, 1e-6), (None, 1e-6), (weight, 1e-6, 32)):
                expected = norm.impls["native"].impl_fn(*inputs, *arguments)
                torch.testing.assert_close(norm(*inputs, *arguments), expected)


@needs_vllm
def test_what_the_backend_cannot_serve_stays_with_vllm(plugin):
    from vllm.platforms import current_platform
    from vllm.v1.attention.backends.registry import AttentionBackendEnum
    from vllm.v1.attention.selector import AttentionSelectorConfig, get_attn_backend

    assert get_attn_backend(64, torch.bfloat16, "auto", has_sink=True).get_name() == "JITOPS"
    assert get_attn_backend(512, torch.bfloat16, "auto").get_name() != "JITOPS"
    assert get_attn_backend(64, torch.bfloat16, "auto", attn_type="encoder_only").get_name() != "JITOPS"
    wide = AttentionSelectorConfig(512, torch.bfloat16, "auto", None)
    with pytest.raises(ValueError, match="JITOPS cannot serve this model: head_size"):
        current_platform.get_attn_backend_cls(AttentionBackendEnum["JITOPS"], attn_selector_config=wide)


@needs_vllm
@pytest.mark.parametrize("cache_dtype", ["auto", "fp8"])
def test_the_options_that_smollm_lacks(plugin, cache_dtype):
    from jitops.integrations.vllm.attention import Attention, Metadata

    torch.manual_seed(0)
    tokens, window, cap, is_fp8 = 20, 6, 3.0, cache_dtype == "fp8"
    q, k, v = torch.randn(tokens, 6, 64).bfloat16().split([4, 1, 1], dim=1)
    sinks, slopes = torch.randn(4).bfloat16(), [0.5, 0.25, 0.125, 0.0625]
    attention = Attention(4, 64, 0.2, 1, slopes, window, cache_dtype, cap, sinks=sinks)
    layer = SimpleNamespace(_k_scale=torch.tensor(0.5), _v_scale=torch.tensor(0.25))
    cache = torch.zeros(3, 1, 16, 128, dtype=torch.uint8 if is_fp8 else torch.bfloat16)
    slots = torch.cat([torch.arange(32, 48), torch.arange(16, 20)])
    starts, lengths, table = (torch.tensor(x, dtype=torch.int32) for x in ([0, tokens], [tokens], [[2, 1]]))
    attention.do_kv_cache_update(layer, k, v, cache, slots)
    batch = Metadata(tokens, starts, tokens, lengths, tokens, table, slots)
    out = attention.forward(layer, q, k, v, cache, batch, torch.full(q.shape, torch.nan, dtype=q.dtype))

    if is_fp8:
        k, v = ((x / scale).to(torch.float8_e4m3fn).double() * scale for x, scale in ((k, 0.5), (v, 0.25)))
    scores = cap * torch.tanh(0.2 * torch.einsum("qhd,kd->hqk", q.double(), k[:, 0].double()) / cap)
    keys = torch.arange(tokens)
    behind = keys[:, None] - keys
    # vLLM's ALiBi counts from the first new token, which matters beside a sink.
    scores = scores + torch.tensor(slopes)[:, None, None] * keys
    scores = scores.masked_fill((behind < 0) | (behind >= window), -torch.inf)
    weights = torch.cat([scores, sinks.double()[:, None, None].expand(4, tokens, 1)], -1).softmax(-1)
    expected = torch.einsum("hqk,kd->qhd", weights[..., :-1], v[:, 0].double())
    torch.testing.assert_close(out.double(), expected, rtol=2**-7, atol=2**-7)
