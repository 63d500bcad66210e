from functools import partial

import torch
from torch import Tensor

from jitops.families.sampling import Function, Random, Sample
from jitops.pytorch.dtypes import fp8_dtype


def _caches(random: Random, quantised: bool) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor | None]:
    """A cache as vLLM keeps it, its views of keys and values, nine tokens' slots, and a scale."""
    cache = random.normal(3, 4, 16, 256, dtype=fp8_dtype(random.device) if quantised else None)
    keys, values = cache.transpose(1, 2).chunk(2, -1)
    scale = torch.full((1,), 0.5, device=random.device) if quantised else None
    return cache, keys, values, torch.arange(9, device=random.device) * 5 - 1, scale


def _write(quantised: bool, op: Function, random: Random) -> list[Tensor]:
    cache, *places, scale = _caches(random, quantised)
    op(
        random.normal(9, 4, 128),
        random.normal(9, 4, 128),
        *places,
        "fp8" if quantised else "auto",
        scale,
        scale,
    )
    return [cache]


def _rotate_and_write(op: Function, random: Random) -> list[Tensor]:
    cache, *places, _ = _caches(random, False)
    q, k, v = random.normal(9, 24, 128).split([16, 4, 4], 1)
    lookup = torch.arange(9, device=random.device), random.normal(9, 64), random.normal(9, 64)
    op(q, k, v, *places, *lookup, None, None, True, True, None, q, k, None, False, False)
    return [q, k, cache]


SAMPLES = [
    Sample("reshape_and_cache_flash", torch.bfloat16, partial(_write, False)),
    Sample("reshape_and_cache_flash", torch.bfloat16, partial(_write, True)),
    Sample("rope_and_cache", torch.bfloat16, _rotate_and_write),
]
