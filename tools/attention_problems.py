"""Attention as models call it: the shapes and options, and seeded random draws of them."""

import operator
import random
from typing import NamedTuple

import torch
from torch import Tensor


class Problem(NamedTuple):
    queries: tuple[int, ...]  # of each sequence
    keys: tuple[int, ...]
    heads: int = 16
    key_heads: int = 16
    head_size: int = 128
    causal: bool = True
    packed: bool = False  # as it must be if the lengths differ
    window: int = 0  # keys that a query sees, itself included
    soft_cap: float = 0.0
    dropout: float = 0.0
    alibi: bool = False
    padded: bool = False  # a bias of [B, 1, 1, Sk] hides each sequence's last keys
    biased: bool = False  # by a random one of [1, H, Sq, Sk]
    value_size: int = 0  # if it differs from head_size
    dtype: torch.dtype = torch.bfloat16
    backward: bool = False

    def __str__(self) -> str:
        queries, keys = (
            f"{min(n)}..{max(n)}" if min(n) < max(n) else n[0] for n in (self.queries, self.keys)
        )
        words = [f"{len(self.keys)} x {keys}", f"{queries} queries" * (self.queries != self.keys)]
        words.append(f"heads {self.heads}/{self.key_heads} of {self.head_size}")
        words[-1] += f"/{self.value_size}" * bool(self.value_size)
        for name in (
            "causal",
            "packed",
            "window",
            "soft_cap",
            "dropout",
            "alibi",
            "padded",
            "biased",
            "backward",
        ):
            if value := getattr(self, name):
                words.append(name if value is True else f"{name} {value:g}")
        return ", ".join(filter(None, [*words, "fp16" * (self.dtype == torch.float16)]))

    def operations(self) -> float:
        """As FlashAttention counts them: half for a causal mask, and five products in the backward."""
        values = self.value_size or self.head_size
        depth = 3 * self.head_size + 2 * values if self.backward else self.head_size + values
        return sum(map(operator.mul, self.queries, self.keys)) * self.heads * depth * (2 - self.causal)


class Data:
    """A problem's random tensors."""

    def __init__(self, problem: Problem, device: str) -> None:
        self.problem = problem

        def normal(lengths: tuple[int, ...], heads: int, width: int) -> Tensor:
            rows = (sum(lengths),) if problem.packed else (len(lengths), lengths[0])
            made = torch.randn(*rows, heads, width, device=device, dtype=problem.dtype)
            return made.requires_grad_(problem.backward)

        self.qkv = (
            normal(problem.queries, problem.heads, problem.head_size),
            normal(problem.keys, problem.key_heads, problem.head_size),
            normal(problem.keys, problem.key_heads, problem.value_size or problem.head_size),
        )
        self.offsets = [
            torch.tensor([0, *lengths], device=device).cumsum(0, dtype=torch.int32)
            for lengths in (problem.queries, problem.keys)
        ]
        self.longest = [max(problem.queries), max(problem.keys)]
        self.window = (problem.window - 1, 0) if problem.window else (-1, -1)
        self.slopes = self.bias = None
        if problem.alibi:
            self.slopes = 2 ** (-8 * torch.arange(1, problem.heads + 1, device=device) / problem.heads)
        if problem.biased:
            self.bias = torch.randn(1, problem.heads, *self.longest, device=device, dtype=problem.dtype)
        if problem.padded:
            batch, keys = len(problem.keys), problem.keys[0]
            kept = keys - keys // 2 * torch.arange(batch, device=device) // batch
            hidden = torch.arange(keys, device=device) >= kept[:, None, None, None]
            self.bias = torch.zeros_like(hidden, dtype=problem.dtype).masked_fill(hidden, -torch.inf)


def _square(batch: int, length: int) -> dict[str, tuple[int, ...]]:
    return {"queries": (length,) * batch, "keys": (length,) * batch}


_USUAL = Problem(**_square(4, 4096))
_LONG, _NARROW = Problem(**_square(1, 16384)), _USUAL._replace(heads=32, key_heads=32, head_size=64)
_WIDE = _USUAL._replace(heads=8, key_heads=8, head_size=256)
_RAGGED = (1210, 3301, 655, 4870, 92, 2264, 1507, 2485)
# Each has 16k tokens and a model width of 2048.
HEADLINE = [
    Problem(**_square(16, 1024)),
    *(problem._replace(causal=causal) for problem in (_USUAL, _LONG, _NARROW) for causal in (False, True)),
]
OTHERS = [
    *(_USUAL._replace(key_heads=key_heads) for key_heads in (4, 1)),
    Problem(_RAGGED, _RAGGED, packed=True),
    *(_USUAL._replace(head_size=192, value_size=128, causal=causal) for causal in (False, True)),
    _WIDE,
]

_TRAINED = [
    _USUAL._replace(causal=False, padded=True),
    _USUAL._replace(causal=False, biased=True),
    _USUAL._replace(dropout=0.1),
    _USUAL._replace(soft_cap=30.0),
    _WIDE,
    _USUAL._replace(head_size=96),
    Problem(**_square(1, 2048), heads=4, key_heads=1),
]
# Just beside the usual shapes, and each of them hard for a kernel that was tuned on those.
CORNERS = [
    *(problem._replace(backward=backward) for problem in _TRAINED for backward in (False, True)),
    Problem(**_square(512, 32), heads=32, key_heads=8, packed=True),
    Problem((8192, *[32] * 255), (8192, *[32] * 255), packed=True),
    Problem((4,) * 32, (4096,) * 32, heads=32, key_heads=8),
    Problem((512,), (32768,), heads=8, key_heads=1),
]

# Heads, key heads and head size: of Llama, Qwen, Gemma, Phi, BERT and the like, whole or over several GPUs.
_MODELS = [
    (32, 8, 128), (64, 8, 128), (28, 4, 128), (40, 8, 128), (32, 32, 128), (8, 1, 128), (4, 1, 128),
    (32, 8, 64), (64, 8, 64), (14, 2, 64), (12, 12, 64),
    (16, 8, 256), (8, 4, 256), (32, 32, 96), (32, 32, 80),
]  # fmt: skip
_OPTIONS = [{}] * 6 + [
    {"window": 1024},
    {"window": 128},
    {"soft_cap": 50.0},
    {"dropout": 0.1},
    {"alibi": True},
]


def draw(chance: random.Random) -> Problem:
    model = dict(zip(("heads", "key_heads", "head_size"), chance.choice(_MODELS), strict=True))
    dtype = chance.choice([torch.bfloat16] * 3 + [torch.float16])
    options = {**model, **chance.choice(_OPTIONS), "dtype": dtype}
    work = chance.choice(["causal", "causal", "packed", "encoder", "chunk", "decode"])
    length = round(2 ** chance.uniform(7, 14) / 8) * 8
    batch = max(1, chance.choice([2048, 8192, 16384]) // length)
    if work in ("chunk", "decode"):
        queries = chance.choice([128, 512, 2048] if work == "chunk" else [1, 1, 2, 4, 8])
        batch = 1 if work == "chunk" else chance.choice([1, 4, 16, 64])
        options.pop("dropout", None)
        return Problem((queries,) * batch, (queries + 2 * length,) * batch, **options)
    options["backward"] = chance.random() < 0.4
    if work == "packed":
        lengths = tuple(1 + int(chance.expovariate(1 / length)) % 32768 for _ in range(batch + 1))
        return Problem(lengths, lengths, packed=True, **options)
    if work == "encoder":
        options.pop("window", None)
        return Problem(**_square(batch, length), causal=False, padded=chance.random() < 0.5, **options)
    return Problem(**_square(batch, length), **options)
