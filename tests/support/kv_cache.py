"""Caches in each layout that servers use, and what a write to one must give, a token at a time."""

import pytest
import torch

from support.numerics import normal, random_view

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
FP8, FNUZ = torch.float8_e4m3fn, torch.float8_e4m3fnuz

# Each is a library, and the CPU's take long to compile.
every_dtype = pytest.mark.parametrize(
    "dtype", [BF16, FP32, pytest.param(FP16, marks=pytest.mark.slow)], ids=["bf16", "fp32", "fp16"]
)


def bits(tensor):
    return tensor.view({1: torch.uint8, 2: torch.int16, 4: torch.int32}[tensor.itemsize]).cpu()


def assert_bits(actual, expected):
    assert actual.shape == expected.shape and actual.dtype == expected.dtype
    assert torch.equal(bits(actual), bits(expected))


def vllm_views(cache):
    """Of [blocks, heads, page, 2 * head_size]."""
    return cache.transpose(1, 2).chunk(2, -1)


def random_caches(random, blocks, page, heads, size, dtype, device):
    """A tensor that has a guard block at each end, and a function that gives its views of keys and values."""
    pad = random.choice([0, 0, 0, 1])
    storage = normal(blocks + 2, 2 * page * heads * (size + pad), dtype=dtype, device=device)
    order = random.choice(["hpkd", "phkd", "kphd", "khpd", "kdph"])
    sizes = {"k": 2, "p": page, "h": heads, "d": size + pad}

    def views(storage):
        both = storage[1:-1].unflatten(1, [sizes[axis] for axis in order])
        both = both.permute(0, *(1 + order.index(axis) for axis in "kphd"))
        return both[:, 0, ..., pad:], both[:, 1, ..., pad:]

    return storage, views


def random_tables(random, rows, width, dtype, device):
    if random.random() < 0.7:
        return normal(rows, 2 * width, dtype=dtype, device=device).tensor_split(2, -1)
    return [random_view(random, (rows, width), dtype, device) for _ in range(2)]


def rotated(heads, cos, sin, row, interleaved, by_steps=False):
    """One token's heads, with each step rounded to fp32, or to their own dtype. A row may be out of range."""
    result, size = heads.cpu().clone(), heads.shape[-1]
    if not 0 <= row < len(cos):
        return result
    dtype = heads.dtype if by_steps else FP32
    cos, sin = cos[row].cpu().to(dtype), sin[row].cpu().to(dtype)
    if len(cos) != size:
        cos, sin = (t.repeat_interleave(2) if interleaved else t.repeat(2) for t in (cos, sin))
    features, half = torch.arange(len(cos)), len(cos) // 2
    partners = features ^ 1 if interleaved else features.roll(half)
    x = result[:, : len(cos)].to(dtype)
    result[:, : len(cos)] = x * cos + x[:, partners] * sin * (features - partners).sign()
    return result


def stored(heads, dtype, scale=None):
    values = heads.cpu().float() * (1 if scale is None else 1 / scale.cpu().reshape(-1, 1))
    return (
        values.clamp(torch.finfo(dtype).min, torch.finfo(dtype).max) if dtype.itemsize == 1 else values
    ).to(dtype)
