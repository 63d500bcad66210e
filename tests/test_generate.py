"""tools/generate.py, against transformers."""

import copy
import runpy
import types

import pytest
import torch

from support import REPOSITORY

example = types.SimpleNamespace(**runpy.run_path(str(REPOSITORY / "tools/generate.py")))


@pytest.fixture
def transformers():
    return pytest.importorskip("transformers", minversion="5.17")


@torch.no_grad()
def check_logits(model, server, steps):
    """A step has each request's new tokens, or None to end it. Ours may err twice as much as stock bf16."""
    exact, histories, logits = copy.deepcopy(model).float(), [[] for _ in steps[0]], []
    for _, _, _, keys, values in server.layers:
        keys.fill_(torch.nan)
        values.fill_(torch.nan)
    for step in steps:
        for request in (i for i, tokens in enumerate(step) if tokens is None):
            server.finish(request)
            histories[request] = []
        ours = server.step([tokens or [] for tokens in step])
        for request, tokens in enumerate(step):
            if tokens:
                histories[request] += tokens
                history = torch.tensor([histories[request]], device=model.device)
                logits.append(
                    [
                        ours[request],
                        *(each(history, use_cache=False).logits[0, -1] for each in (model, exact)),
                    ]
                )
    ours, stock, wanted = (torch.stack(column).float() for column in zip(*logits, strict=True))
    # Each row's error is a single draw, so all are held to the stock model's worst.
    errors = [((each - wanted).norm(dim=-1) / wanted.norm(dim=-1)).max() for each in (ours, stock)]
    assert errors[0] <= 2 * errors[1] < 0.2, errors


@pytest.mark.slow
def test_random_weights(transformers, device):
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=200,
        hidden_size=384,
        intermediate_size=256,
        num_hidden_layers=2,
        num_attention_heads=6,
        num_key_value_heads=2,
        initializer_range=0.06,  # so that attention is far from uniform
    )
    model = transformers.LlamaForCausalLM(config).to(device, torch.bfloat16)
    for name, weight in model.named_parameters():
        if "norm" in name:
            weight.detach().uniform_(0.5, 1.5)

    def tokens(*counts):
        return [count and torch.randint(200, (count,)).tolist() for count in counts]

    # Decoding crosses into new pages. A request idles, and another ends and leaves its pages to a new one.
    long = 700 if device == "cuda" else 40
    steps = [tokens(15, 1, long), tokens(1, 1, 1), tokens(1, 0, 1), tokens(1, 1, None)]
    steps += [tokens(1, 14, long - 9), tokens(1, 1, 1), tokens(None, 1, 1)]
    server = example.Server(model, requests=3, max_length=long + 8, blocks=long // 16 + 6)
    check_logits(model, server, steps)
    assert (server.graph is not None) == (device == "cuda")


@pytest.mark.slow
def test_the_real_model(transformers, missing):
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(example.MODEL)
        model = transformers.AutoModelForCausalLM.from_pretrained(example.MODEL, dtype=torch.bfloat16)
    except OSError as error:
        missing(f"cannot download {example.MODEL}: {error}")
    texts = "One, two, three, four, five, six, seven, eight, nine, ten", "The capital of France is Paris."
    first, second = tokenizer(list(texts))["input_ids"]
    assert len(first) == 19 and len(second) == 7
    steps = [[first[:15], second[:5]], [first[15:16], second[5:6]], [first[16:17], second[6:]]]
    check_logits(model, example.Server(model, requests=2, max_length=32, blocks=3), steps)

    answers = example.generate(model, [first[:10], second[:5]], max_new=3, end=second[5])
    assert tokenizer.batch_decode(answers) == [" six, seven", " Paris"]
