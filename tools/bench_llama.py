"""A Hugging Face Llama on torch's SDPA and on jitops: a training step and generation, eager and compiled.

Each row has a process, in which both models warm up and compile while the other rows' do. They are then timed
one row at a time, the two models in turn.
"""

import argparse
import copy
import itertools
import multiprocessing
import os
import statistics
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

import torch
from figures import Figures, parser_for, with_progress

_ROUNDS, _VOCABULARY = 7, 32000
_SIZES = {
    "layers": 4,
    "width": 4096,
    "batch": 2,
    "length": 8192,
    "prompts": 8,
    "prompt_length": 2048,
    "new_tokens": 64,
}
Row = tuple[str, bool, bool]  # the task, whether it is padded, and whether it is compiled
Step = Callable[[], float]


def _models(sizes: argparse.Namespace) -> list[Any]:
    from transformers import LlamaConfig, LlamaForCausalLM

    from jitops.integrations.transformers import use_jitops

    config = LlamaConfig(
        vocab_size=_VOCABULARY,
        hidden_size=sizes.width,
        intermediate_size=sizes.width * 7 // 2,
        num_hidden_layers=sizes.layers,
        num_attention_heads=sizes.width // 128,
        num_key_value_heads=max(sizes.width // 512, 1),
        max_position_embeddings=max(sizes.length, sizes.prompt_length + sizes.new_tokens),
        pad_token_id=0,
        attn_implementation="sdpa",
    )
    torch.manual_seed(0)
    with torch.device(sizes.device):
        stock = LlamaForCausalLM(config).to(torch.bfloat16)
    # The two share their weights, since eight such pairs share a GPU.
    ours = copy.deepcopy(stock, {id(parameter): parameter for parameter in stock.parameters()})
    return [stock, use_jitops(ours, quiet=True)]


def _batch(count: int, length: int, padded: bool, device: str) -> tuple[torch.Tensor, torch.Tensor]:
    """Tokens, and a mask that is padded on the right by up to a quarter."""
    lengths = torch.linspace(length, length * 3 // 4 if padded else length, count, device=device)
    mask = (torch.arange(length, device=device) < lengths[:, None]).long()
    return torch.randint(1, _VOCABULARY, (count, length), device=device), mask


def _training(models: list[Any], sizes: argparse.Namespace, padded: bool, compiled: bool) -> list[Step]:
    tokens, mask = _batch(sizes.batch, sizes.length, padded, sizes.device)
    inputs = {"labels": tokens.masked_fill(mask == 0, -100), "attention_mask": mask if padded else None}

    def step_of(model: Any) -> Step:
        # Layer by layer, since a stock model that is compiled whole always builds a mask, and is slower.
        for layer in model.model.layers if compiled else ():
            layer.compile(backend=sizes.backend)

        def step() -> float:
            loss = model(tokens, **inputs, use_cache=False).loss
            loss.backward()
            model.zero_grad()
            return loss.item()  # waits for the GPU

        return step

    return [step_of(model.train()) for model in models]


def _generation(models: list[Any], sizes: argparse.Namespace, padded: bool, compiled: bool) -> list[Step]:
    from transformers import CompileConfig

    tokens, mask = _batch(sizes.prompts, sizes.prompt_length, padded, sizes.device)
    options: dict[str, Any] = {"min_new_tokens": sizes.new_tokens, "max_new_tokens": sizes.new_tokens}
    if compiled:  # as transformers does it: each step after the first is a CUDA graph
        config = CompileConfig(backend=sizes.backend, mode="reduce-overhead" if tokens.is_cuda else None)
        config._compile_all_devices = True
        options.update(cache_implementation="static", compile_config=config)

    def step_of(model: Any) -> Step:
        def step() -> float:
            result = model.generate(
                tokens,
                attention_mask=mask.flip(1),
                output_logits=True,
                return_dict_in_generate=True,
                **options,
            )
            return result.logits[0].amax(-1).mean().item()

        return step

    return [step_of(model.eval()) for model in models]


def _timed(step: Step) -> tuple[float, float]:
    started = time.perf_counter()
    value = step()
    return (time.perf_counter() - started) * 1e3, value


def _serve(row: Row, sizes: argparse.Namespace, parent: Connection) -> None:
    task, padded, compiled = row
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "4")
    steps = (_training if task == "Training" else _generation)(_models(sizes), sizes, padded, compiled)
    # Eager training has little to prepare, and too much memory to do it beside the others.
    for step in steps if compiled or task != "Training" else ():
        step(), step()
        torch.cuda.empty_cache()
    parent.send("warm")
    parent.recv()
    rounds = [[_timed(step) for step in steps] for _ in range(1 + _ROUNDS)][1:]
    parent.send(
        ([statistics.median(times[i][0] for times in rounds) for i in range(2)], [x for _, x in rounds[-1]])
    )


def _answer(child: Connection) -> Any:
    try:
        return child.recv()
    except EOFError:  # it has printed why
        return None


def main() -> None:
    parser = parser_for(__doc__)
    for name, default in _SIZES.items():
        parser.add_argument(f"--{name.replace('_', '-')}", type=int, default=default)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--backend", default="inductor", help="torch.compile's")
    parser.add_argument("--only", default="", help="the rows whose names hold this, such as 'padded, eager'")
    sizes = parser.parse_args()
    context = multiprocessing.get_context("spawn")
    children = {}
    for row in itertools.product(("Generation", "Training"), (False, True), (False, True)):
        name = f"{row[0]}, {'padded' if row[1] else 'no padding'}, {'compiled' if row[2] else 'eager'}"
        if sizes.only in name:
            ours, theirs = context.Pipe()
            process = context.Process(target=_serve, args=(row, sizes, theirs))
            process.start()
            theirs.close()
            children[name] = process, ours
    warm = {name: _answer(children[name][1]) for name in with_progress(children)}
    figures = Figures(sizes.json, gpu="No GPU") if sizes.device == "cpu" else Figures.of_torch(sizes.json)
    print(f"| Median of {_ROUNDS} | Stock | jitops | Ratio | Losses or top logits |\n|---|---|---|---|---|")
    for name, (process, child) in children.items():
        if warm[name]:
            child.send("go")
        if warm[name] and (answer := _answer(child)):
            (stock, jitops), values = answer
            figures.add({"case": name, "device": sizes.device, "ms": {"stock": stock, "jitops": jitops}})
            shown = ", ".join(f"{value:.3f}" for value in values)
            print(
                f"| {name} | {stock:.1f} ms | {jitops:.1f} ms | {jitops / stock:.2f} | {shown} |", flush=True
            )
        process.join()
    if failed := [name for name, (process, _) in children.items() if process.exitcode]:
        raise SystemExit(f"failed: {'; '.join(failed)}")


if __name__ == "__main__":
    main()
