"""Attention's TFLOP/s on this GPU, forward and backward, beside the backends of torch's SDPA that it has."""

import argparse
import contextlib
import math
import random
import statistics
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

import jitops
from jitops.families.attention import table as attention_table

TOKENS, WIDTH = 16384, 2048
ROUNDS, BURST_MS = 5, 15
REST_CYCLES = 60_000_000  # about 30 ms
PEERS = {"cuDNN": SDPBackend.CUDNN_ATTENTION, "flash": SDPBackend.FLASH_ATTENTION}

Function = Callable[..., Any]


class Shape(NamedTuple):
    head_qk: int
    length: int
    causal: bool
    head_v: int = 0  # if it differs
    group: int = 1  # query heads to a key head
    packed: bool = False  # of random lengths, with `length` as their mean

    def __str__(self) -> str:
        words = [f"{self.head_qk}/{self.head_v}" if self.head_v else self.head_qk, f"{self.length // 1024}k"]
        words += ["causal" if self.causal else "full", f"GQA {self.group}" * (self.group > 1)]
        return " ".join(str(word) for word in [*words, "varlen" * self.packed] if word)

    def lengths(self) -> list[int]:
        if not self.packed:
            return [self.length] * (TOKENS // self.length)
        cuts = torch.randperm(TOKENS, generator=torch.Generator().manual_seed(0))[: TOKENS // self.length - 1]
        return torch.tensor([0, *sorted(cuts.tolist()), TOKENS]).diff().tolist()

    def inputs(self) -> list[Tensor]:
        heads = WIDTH // (self.head_v or self.head_qk)
        rows = (TOKENS,) if self.packed else (TOKENS // self.length, self.length)
        sizes = [(heads, self.head_qk), (heads // self.group, self.head_qk)]
        sizes.append((heads // self.group, self.head_v or self.head_qk))
        return [
            torch.randn(*rows, *size, device="cuda", dtype=torch.bfloat16).requires_grad_() for size in sizes
        ]

    def flops(self, backward: bool) -> float:
        """As FlashAttention counts them: half for a causal mask, and five products in the backward."""
        head_v = self.head_v or self.head_qk
        depth = 3 * self.head_qk + 2 * head_v if backward else self.head_qk + head_v
        return sum(length**2 for length in self.lengths()) * (WIDTH // head_v) * depth * (2 - self.causal)


MAIN = [
    Shape(128, 1024, True),
    *(
        Shape(head, length, causal)
        for head, length in [(128, 4096), (128, 16384), (64, 4096)]
        for causal in (False, True)
    ),
]
OTHERS = [
    Shape(128, 4096, True, group=4),
    Shape(128, 4096, True, group=16),
    Shape(128, 2048, True, packed=True),
    *(Shape(192, 4096, causal, head_v=128) for causal in (False, True)),
    Shape(256, 4096, True),
]


def ours(shape: Shape, deterministic: bool = False) -> Function:
    options = {"causal": shape.causal, "deterministic": deterministic}
    if not shape.packed:
        return partial(jitops.flash_attn_func, **options)
    offsets = torch.tensor([0, *shape.lengths()], device="cuda").cumsum(0, dtype=torch.int32)
    longest = max(shape.lengths())
    return lambda *qkv: jitops.flash_attn_varlen_func(*qkv, offsets, offsets, longest, longest, **options)


def sdpa(shape: Shape, backend: SDPBackend) -> Function:
    def attend(*qkv: Tensor) -> Tensor:
        with sdpa_kernel(backend):
            return torch.nn.functional.scaled_dot_product_attention(
                *(tensor.transpose(1, 2) for tensor in qkv),
                is_causal=shape.causal,
                enable_gqa=shape.group > 1,
            ).transpose(1, 2)

    return attend


def step(attend: Function, inputs: list[Tensor], backward: bool, kind: str | None = None) -> Function:
    """One forward that keeps what a backward needs, or one backward."""
    with attention_table.watching(kind):
        out = attend(*inputs)
    grad_out = torch.randn_like(out)

    def run() -> None:
        # Watching makes the table choose anew, which is slower than the shortest kernels.
        with attention_table.watching(kind) if kind else contextlib.nullcontext():
            torch.autograd.grad(out, inputs, grad_out, retain_graph=True) if backward else attend(*inputs)

    run()
    return run


def milliseconds(run: Function, calls: int) -> float:
    """Calls are queued while the GPU rests, so neither the host nor the last burst's heat slows them."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda._sleep(REST_CYCLES)
    run()
    start.record()
    for _ in range(calls):
        run()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / calls


def rates(flops: float, runs: dict[str, Function], rounds: int = ROUNDS) -> dict[str, float]:
    """Medians of bursts in shuffled order."""
    calls = {name: math.ceil(BURST_MS / milliseconds(run, 1)) for name, run in runs.items()}
    samples: dict[str, list[float]] = {name: [] for name in runs}
    for turn in range(rounds):
        for name in random.Random(turn).sample(list(runs), len(runs)):
            samples[name].append(milliseconds(runs[name], calls[name]))
    return {name: flops / statistics.median(times) / 1e9 for name, times in samples.items()}


def measure(shape: Shape, backward: bool) -> dict[str, float]:
    inputs = shape.inputs()
    runs = {"jitops": step(ours(shape), inputs, backward)}
    if backward:
        runs["deterministic"] = step(ours(shape, True), inputs, backward)
    if set(attention_table.kinds_on("cuda")) - {"paged", "portable"}:
        runs["portable"] = step(ours(shape), inputs, backward, "portable")
    for name, backend in {} if shape.packed else PEERS.items():
        try:
            runs[name] = step(sdpa(shape, backend), inputs, backward)
        except RuntimeError:  # this GPU or shape has no such backend
            continue
    return rates(shape.flops(backward), runs)


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}; bf16, in TFLOP/s")
    columns = ["jitops", "deterministic", "portable", *PEERS]
    for backward in (False, True):
        print(f"{'Backward' if backward else 'Forward':26}" + "".join(f"{name:>14}" for name in columns))
        results = {}
        for shape in MAIN + OTHERS:
            results[shape] = measure(shape, backward)
            cells = (f"{results[shape][name]:.0f}" if name in results[shape] else "-" for name in columns)
            print(f"{shape!s:26}" + "".join(f"{cell:>14}" for cell in cells), flush=True)
        for peer in PEERS:
            if all(peer in results[shape] for shape in MAIN):
                ratio = statistics.geometric_mean(results[s]["jitops"] / results[s][peer] for s in MAIN)
                print(f"Geometric mean of the first {len(MAIN)}: {ratio:.3f}x {peer}")


if __name__ == "__main__":
    main()
