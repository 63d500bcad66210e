"""The swap in docs/llama.md, against the stock model."""

import copy
import re
import sys
import types
from importlib import import_module

import pytest
import torch

from jitops.families.attention import table as attention_table

from support import REPOSITORY
from support.models import assert_as_accurate

LENGTH, PADDING = 48, 13


@pytest.fixture
def models(device):
    """The stock model in float64 and in bfloat16, and the latter with the swap."""
    transformers = pytest.importorskip("transformers", minversion="5.17")
    import_module("jitops.integrations.transformers")  # which makes masks for the name that the swap sets
    [code] = re.findall(r"```python\n(.*?)```", (REPOSITORY / "docs/llama.md").read_text(), re.DOTALL)
    swap = sys.modules["llama_swap"] = types.ModuleType("llama_swap")  # torch.compile looks it up by name
    exec(code, vars(swap))
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=200,
        hidden_size=256,
        intermediate_size=128,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        initializer_range=0.06,  # so that attention is far from uniform
    )
    stock = transformers.LlamaForCausalLM(config).to(device, torch.bfloat16)
    return copy.deepcopy(stock).double(), stock, swap.use_jitops(copy.deepcopy(stock))


def logits_and_gradients(model, forward, tokens, mask, weights):
    logits = forward(tokens, attention_mask=mask, use_cache=False).logits
    if mask is not None:
        logits = logits * mask[..., None]
    names, parameters = zip(*model.named_parameters(), strict=True)
    gradients = torch.autograd.grad(logits, parameters, weights.to(logits.dtype))
    return {"logits": logits.detach(), **dict(zip(names, gradients, strict=True))}


@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize("mode", ["eager", "compiled"])
def test_logits_and_gradients(device, models, mode, padded):
    tokens = torch.randint(200, (3, LENGTH), device=device)
    weights, mask = torch.randn(3, LENGTH, 200, device=device).bfloat16(), None
    if padded:
        mask = torch.ones_like(tokens)
        mask[0, :PADDING] = mask[1, -PADDING:] = 0
    forwards = list(models)
    if mode == "compiled":
        torch.compiler.reset()
        backend = "inductor" if device == "cuda" and not padded else "aot_eager"
        forwards[2] = torch.compile(models[2], fullgraph=True, backend=backend)
    with attention_table.watching() as taken:
        exact, stock, ours = (
            logits_and_gradients(*pair, tokens, mask, weights) for pair in zip(models, forwards, strict=True)
        )
    assert [direction for direction, _ in taken] == ["forward"] * 2 + ["backward"] * 2
    for name in exact:
        assert_as_accurate(exact[name], stock[name], ours[name], name)


@pytest.mark.parametrize("padding", [0, PADDING])
def test_generation(device, models, padding):
    tokens = torch.randint(200, (2, LENGTH), device=device)
    mask = torch.ones_like(tokens)
    mask[0, :padding] = 0
    options = {
        "min_new_tokens": 4,
        "max_new_tokens": 4,
        "output_logits": True,
        "return_dict_in_generate": True,
    }
    generated = models[2].generate(tokens, attention_mask=mask, pad_token_id=0, **options)
    mask = torch.cat([mask, mask[:, -3:]], 1)
    inputs = {"attention_mask": mask, "position_ids": (mask.cumsum(1) - 1).clamp(min=0)}
    exact, stock = (model(generated.sequences[:, :-1], **inputs).logits[:, -4:] for model in models[:2])
    assert_as_accurate(exact, stock, torch.stack(generated.logits, 1), "logits")


def test_what_it_cannot_mask_is_refused(device, models):
    tokens = torch.zeros(1, 8, dtype=torch.long, device=device)
    with pytest.raises(NotImplementedError, match="pack several sequences"):
        models[2](tokens, position_ids=torch.arange(8, device=device)[None] % 4)
    with pytest.raises(NotImplementedError, match=r"\[B, S\] attention_mask"):
        models[2](tokens, attention_mask=torch.ones(1, 1, 8, 8, device=device))
    with pytest.raises(NotImplementedError, match="no static cache"):
        models[2].generate(tokens, max_new_tokens=2, cache_implementation="static", disable_compile=True)
