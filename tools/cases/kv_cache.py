"""Llama 3 8B's heads, with shuffled slots in pages of 16."""

import torch
from kernel_timing import Case
from torch import Tensor

import jitops
from cases import Function, activations, compiled, from_flashinfer, normal, over

TOKENS = [1, 128, 16384]
HEADS, KEY_HEADS, SIZE, PAGE = 32, 8, 128, 16


def step(tokens: int, dtype: torch.dtype, size: int = SIZE) -> tuple[Tensor, ...]:
    """The packed q, k and v, both caches, and each token's slot, which is also its position."""
    blocks = -(-tokens // PAGE)
    caches = (torch.empty(blocks, PAGE, KEY_HEADS, size, dtype=dtype, device="cuda") for _ in range(2))
    return (
        normal(tokens, HEADS + 2 * KEY_HEADS, size),
        *caches,
        torch.randperm(blocks * PAGE, device="cuda")[:tokens],
    )


def split(packed: Tensor) -> list[Tensor]:
    return packed.split([HEADS, KEY_HEADS, KEY_HEADS], 1)


def store(cache: Tensor, slots: Tensor, values: Tensor, scale: Tensor | None = None) -> None:
    if cache.itemsize == 1:
        largest = torch.finfo(cache.dtype).max
        values = (values.float() / scale).clamp(-largest, largest).to(cache.dtype)
    cache[slots // PAGE, slots % PAGE] = values


def write(tokens: int, quantised: bool, size: int = SIZE) -> Case:
    dtype, scale = jitops.fp8_dtype() if quantised else torch.bfloat16, torch.ones(1, device="cuda")

    def ours(packed: Tensor, *places: Tensor) -> None:
        jitops.reshape_and_cache_flash(
            *split(packed)[1:], *places, "fp8" if quantised else "auto", scale, scale
        )

    def in_torch(packed: Tensor, keys: Tensor, values: Tensor, slots: Tensor) -> None:
        for cache, new in zip((keys, values), split(packed)[1:], strict=True):
            store(cache, slots, new, scale)

    # FlashInfer takes a page table. These are of one sequence that has every page.
    pages = torch.arange(-(-tokens // PAGE), dtype=torch.int32, device="cuda")
    table = pages, pages.new_tensor([0, len(pages)]), pages.new_tensor([PAGE])
    sequences, positions = pages.new_zeros(tokens), step(tokens, dtype)[-1].int()

    def appending(function: Function, packed: Tensor, keys: Tensor, values: Tensor, slots: Tensor) -> None:
        function(*split(packed)[1:], sequences, positions, (keys, values), *table)

    contenders = {"jitops": ours, "torch.compile": compiled(in_torch)}
    if not quantised:
        contenders |= from_flashinfer("append_paged_kv_cache", appending, size)
    name = f"cache write {tokens}x{KEY_HEADS}x{size}{' to fp8' * quantised}"
    return Case(
        name,
        tokens * KEY_HEADS * size * 2 * (2 + dtype.itemsize),
        lambda: step(tokens, dtype, size),
        contenders,
    )


def rotate_and_write(tokens: int, size: int = SIZE) -> Case:
    table = normal(max(TOKENS), size)

    def ours(packed: Tensor, keys: Tensor, values: Tensor, slots: Tensor) -> tuple[Tensor, ...]:
        return jitops.fused_qk_rope_reshape_and_cache(
            *split(packed),
            keys,
            values,
            slots,
            slots,
            *table.chunk(2, -1),
            None,
            None,
            True,
            True,
            output_zeros=False,
        )[:2]

    def in_torch(packed: Tensor, keys: Tensor, values: Tensor, slots: Tensor) -> tuple[Tensor, ...]:
        (cos, sin), (q, k, v) = table[slots, None].chunk(2, -1), split(packed)
        q, k = (
            torch.cat([a * cos - b * sin, b * cos + a * sin], -1) for a, b in (q.chunk(2, -1), k.chunk(2, -1))
        )
        store(keys, slots, k)
        store(values, slots, v)
        return q, k

    name = f"RoPE + cache write {tokens}x({HEADS}+{KEY_HEADS})x{size}"
    moved = tokens * size * 2 * (2 * HEADS + 5 * KEY_HEADS + 1)
    return Case(
        name,
        moved,
        lambda: step(tokens, torch.bfloat16, size),
        {"jitops": ours, "torch.compile": compiled(in_torch)},
    )


def merge(tokens: int, size: int = SIZE) -> Case:
    def make_inputs() -> tuple[Tensor, ...]:
        return *activations(2, tokens, HEADS, size), *normal(2, HEADS, tokens, dtype=torch.float32)

    def ours(a: Tensor, b: Tensor, a_lse: Tensor, b_lse: Tensor) -> tuple[Tensor, Tensor]:
        jitops.merge_attn_states(
            out := torch.empty_like(a), a, a_lse, b, b_lse, lse := torch.empty_like(a_lse)
        )
        return out, lse

    def in_torch(a: Tensor, b: Tensor, a_lse: Tensor, b_lse: Tensor) -> tuple[Tensor, Tensor]:
        weight = (a_lse - b_lse).sigmoid().T[..., None]
        return (a * weight + b * (1 - weight)).to(a.dtype), a_lse.logaddexp(b_lse)

    contenders = {
        "jitops": ours,
        "torch.compile": compiled(in_torch),
        # Its LSE is [tokens, heads].
        **from_flashinfer(
            "merge_state",
            lambda function, a, b, s, t: function(a, s.view(tokens, -1), b, t.view(tokens, -1)),
            size,
        ),
    }
    return Case(
        f"merge_attn_states {tokens}x{HEADS}x{size}",
        tokens * HEADS * (size * 6 + 12),
        make_inputs,
        contenders,
    )


GROUPS = {
    "cache_write": over([(tokens, False) for tokens in TOKENS] + [(max(TOKENS), True)], write),
    "rope_and_cache": over([(tokens,) for tokens in TOKENS], rotate_and_write),
    "merge": over([(tokens,) for tokens in TOKENS], merge),
    "odd_cache_write": over([(8192, False, 100), (8192, False, 99)], write),
    "odd_rope_and_cache": over([(4096, 100), (4096, 126)], rotate_and_write),
    "odd_merge": over([(4096, 100), (4096, 99)], merge),
}
