"""Tiny random models of transformers, and how far a model on jitops may be from the stock one."""

import copy
import functools

import pytest
import torch

VOCABULARY, WINDOW = 100, 12
_SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 128,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "initializer_range": 0.08,  # so that attention is far from uniform
    **dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"), 0),
}
_DECODER = {**_SIZES, "num_key_value_heads": 1, "head_dim": 64}
_MIXED = {**_DECODER, "sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
_CONFIGS = {
    "llama": _DECODER,
    "qwen2": {**_MIXED, "use_sliding_window": True},
    "qwen3": _DECODER,
    "mistral": {**_DECODER, "sliding_window": WINDOW},
    "gemma2": {**_MIXED, "attn_logit_softcapping": 1.0, "query_pre_attn_scalar": 16},
    "gemma3_text": {**_MIXED, "query_pre_attn_scalar": 32},
    "gpt_oss": {**_MIXED, "num_local_experts": 2, "num_experts_per_tok": 2},
    "cohere": _DECODER,
    "doge": _DECODER,
    "t5": {"vocab_size": VOCABULARY, "d_model": 128, "d_ff": 64, "num_layers": 1, "num_heads": 2},
    "nllb-moe": {
        "vocab_size": VOCABULARY,
        "d_model": 128,
        "init_std": 0.08,
        **{
            f"{side}_{key}": value
            for side in ("encoder", "decoder")
            for key, value in (("layers", 1), ("ffn_dim", 64), ("attention_heads", 2))
        },
    },
    "bert": {**_SIZES, "hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0},
    "modernbert": {**_SIZES, "local_attention": WINDOW, "cls_token_id": 0, "sep_token_id": 0},
}


@functools.cache
def _stock(name):
    transformers = pytest.importorskip("transformers", minversion="5.17")
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(name, **_CONFIGS[name])
    kind = transformers.AutoModelForMaskedLM if "bert" in name else transformers.AutoModelForCausalLM
    kind = transformers.AutoModelForSeq2SeqLM if config.is_encoder_decoder else kind
    model = kind.from_config(config, attn_implementation="eager", experts_implementation="eager")
    with torch.no_grad():
        for parameter_name, parameter in model.named_parameters():
            if parameter.ndim == 1:  # or the norms' weights and the sinks would hardly count
                parameter += torch.randn_like(parameter) * (2 if "sinks" in parameter_name else 0.2)
    return model.bfloat16().eval()


def models_of(name, device):
    """The stock model in float32 and in bfloat16, and the latter on jitops."""
    stock = copy.deepcopy(_stock(name)).to(device)
    from jitops.integrations.transformers import use_jitops

    return copy.deepcopy(stock).float(), stock, use_jitops(copy.deepcopy(stock), quiet=True)


def assert_as_accurate(exact, stock, ours, name):
    ours_error, stock_error = ((values.double() - exact).norm() for values in (ours, stock))
    assert ours_error <= 2 * stock_error < 0.2 * exact.norm(), name
