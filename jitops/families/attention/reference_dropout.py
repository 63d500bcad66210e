"""The dropout mask of csrc/ops/attention/dropout.h, with uint32 arithmetic in int64."""

import torch
from torch import Tensor

_WORD = 0xFFFFFFFF
_ODD = 0x9E3779B9


def _mix(x: Tensor) -> Tensor:
    x = x & _WORD
    # Less 2^32, which keeps the products within int64.
    x = (x ^ x >> 16) * (0x85EBCA6B - (1 << 32)) & _WORD
    x = (x ^ x >> 13) * (0xC2B2AE35 - (1 << 32)) & _WORD
    return x ^ x >> 16


def keeps(
    seed: Tensor, chance: float, batch: int | Tensor, heads: int, queries: Tensor, keys: Tensor
) -> Tensor:
    """Whether each [head, query, key] of a sequence stays, for vectors of positions within it."""
    seed, head = seed.reshape(()), torch.arange(heads, device=seed.device)[:, None, None]
    low = _mix(_mix((seed & _WORD) + _ODD) + batch)
    high = _mix(_mix(seed >> 32 ^ low) + head)
    hashes = _mix(_mix(high ^ queries[:, None]) + _mix(_mix(_mix(high + _ODD) + low) ^ keys))
    return hashes >= int(torch.tensor(chance, dtype=torch.float32, device="cpu").item() * 2**32)
