"""The step time of a Hugging Face Llama, stock and with the swap in docs/llama.md, eager and compiled."""

import argparse
import copy
import re
import statistics
import sys
import time
from pathlib import Path
from types import ModuleType

import torch
from transformers import LlamaConfig, LlamaForCausalLM

_ROUNDS = 7


def _swapped(model: LlamaForCausalLM) -> LlamaForCausalLM:
    page = (Path(__file__).parents[1] / "docs/llama.md").read_text()
    swap = sys.modules["llama_swap"] = ModuleType("llama_swap")  # torch.compile looks it up by name
    exec(re.findall(r"```python\n(.*?)```", page, re.DOTALL)[0], vars(swap))
    return swap.use_jitops(copy.deepcopy(model))


def _step(model: LlamaForCausalLM, tokens: torch.Tensor) -> tuple[float, float]:
    """Its milliseconds, and the loss."""
    model.zero_grad()
    started = time.perf_counter()
    loss = model(tokens, labels=tokens, use_cache=False).loss
    loss.backward()
    value = loss.item()  # waits for the GPU
    return (time.perf_counter() - started) * 1e3, value


def _report(mode: str, models: dict[str, LlamaForCausalLM], tokens: torch.Tensor) -> None:
    # They take turns, and the first two rounds compile and warm up.
    rounds = [{name: _step(model, tokens) for name, model in models.items()} for _ in range(2 + _ROUNDS)][2:]
    stock, ours = (statistics.median(steps[name][0] for steps in rounds) for name in models)
    losses = ", ".join(f"{loss:.4f}" for _, loss in rounds[-1].values())
    print(f"| {mode} | {stock:.1f} ms | {ours:.1f} ms | {ours / stock:.2f}x | {losses} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in {"layers": 4, "width": 4096, "batch": 2, "length": 8192}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--device", default="cuda")
    arguments = parser.parse_args()
    config = LlamaConfig(
        vocab_size=32000,
        hidden_size=arguments.width,
        intermediate_size=arguments.width * 7 // 2,
        num_hidden_layers=arguments.layers,
        num_attention_heads=arguments.width // 128,
        num_key_value_heads=max(arguments.width // 512, 1),
        max_position_embeddings=arguments.length,
        attn_implementation="sdpa",
    )
    torch.manual_seed(0)
    with torch.device(arguments.device):
        stock = LlamaForCausalLM(config).to(torch.bfloat16)
        tokens = torch.randint(config.vocab_size, (arguments.batch, arguments.length))
    models = {"stock": stock, "jitops": _swapped(stock)}
    print(f"{torch.cuda.get_device_name() if tokens.is_cuda else 'CPU'}, torch {torch.__version__}\n")
    print("| | Stock | jitops | Ratio | Losses |\n|---|---|---|---|---|")
    _report("Eager", models, tokens)
    for model in models.values():
        for layer in model.model.layers:
            layer.compile(fullgraph=True)
    _report("Compiled", models, tokens)


if __name__ == "__main__":
    main()
