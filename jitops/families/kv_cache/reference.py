"""Writing a cache, and merging partial results, in plain torch. Nothing here waits for the GPU."""

import math

import torch
from torch import Tensor

from jitops.families.rope.reference import rotate
from jitops.pytorch.dtypes import fp8_dtype


def narrowed(values: Tensor, dtype: torch.dtype, scale: Tensor | None = None) -> Tensor:
    """values * (1 / scale), saturated if the dtype is an fp8."""
    if scale is not None:
        values = values.float() * (1 / scale)
    largest = torch.finfo(dtype).max
    return (values.clamp(-largest, largest) if dtype.itemsize == 1 else values).to(dtype)


def _scatter(cache: Tensor, indices: list[Tensor], is_valid: Tensor, values: Tensor) -> None:
    """cache[indices] = values, for the tokens that are valid and whose indices are within the cache."""
    if not values.numel() or not cache.numel():
        return
    for index, size in zip(indices, cache.shape, strict=False):
        is_valid = is_valid & (index >= 0) & (index < size)
    if cache.itemsize == 1:
        cache, values = cache.view(torch.uint8), values.view(torch.uint8)
    # The others repeat a valid token's write, or if there is none, write the first slot's own contents.
    stand_ins = torch.arange(len(is_valid), device=cache.device).where(is_valid, is_valid.byte().argmax())
    places = tuple(index[stand_ins] * is_valid.any() for index in indices)
    old = cache[places]
    cache[places] = values[stand_ins].reshape(old.shape).where(is_valid.any(), old)


def _store_at_slots(
    cache: Tensor, values: Tensor, slots: Tensor, scale: Tensor | None, page_dims: int = 1
) -> Tensor:
    """The cache is [blocks, ...a page's dimensions, ...a token's]. Returns which tokens have a slot."""
    slots = torch.nn.functional.pad(slots.long(), (0, len(values) - len(slots)), value=-1)
    sizes = cache.shape[: 1 + page_dims]
    has_slot = (slots >= 0) & (slots < math.prod(sizes))
    if cache.numel():
        indices = [slots // math.prod(sizes[dim + 1 :]) % size for dim, size in enumerate(sizes)]
        per_head = None if scale is None else scale.reshape(-1, 1)
        _scatter(cache, indices, has_slot, narrowed(values, cache.dtype, per_head))
    return has_slot


def reshape_and_cache_flash(
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slot_mapping: Tensor,
    kv_cache_dtype: str = "auto",
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
) -> None:
    if kv_cache_dtype not in ("auto", "fp8", "fp8_e4m3"):
        raise ValueError(f"kv_cache_dtype must be 'auto', 'fp8' or 'fp8_e4m3', not {kv_cache_dtype!r}")
    for values, cache, scale in ((key, key_cache, k_scale), (value, value_cache, v_scale)):
        if cache.dtype == torch.uint8:
            cache = cache.view(fp8_dtype(cache.device))
        _store_at_slots(cache, values, slot_mapping, None if kv_cache_dtype == "auto" else scale)


def rope_and_cache(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slot_mapping: Tensor,
    pos: Tensor,
    cos: Tensor,
    sin: Tensor,
    k_scale: Tensor | None,
    v_scale: Tensor | None,
    is_neox: bool,
    flash_layout: bool,
    offs: Tensor | None,
    q_out: Tensor,
    k_out: Tensor,
    zeros_out: Tensor | None,
    upcast_operand: bool,
    writes_all_keys: bool,
) -> None:
    rows = pos.long() if offs is None else pos.long() + offs
    rounding = "native" if cos.dtype == q.dtype and not upcast_operand else "fp32"
    options = int(not is_neox), cos.shape[-1] != q.shape[-1], False, False, rounding
    q, k = (rotate(x, cos, sin, rows, *options) for x in (q, k))
    page_dims = 1
    if not flash_layout:
        key_cache, page_dims = key_cache.permute(0, 3, 1, 2, 4), value_cache.ndim - 3
        value_cache = value_cache.permute((0, 3, 1, 2) if page_dims == 1 else (0, 2, 4, 1, 3))
    has_slot = _store_at_slots(key_cache, k, slot_mapping, k_scale)
    _store_at_slots(value_cache, v, slot_mapping, v_scale, page_dims)
    q_out.copy_(q)
    k_out.copy_(k if writes_all_keys else k.where(has_slot[:, None, None], k_out))
    if zeros_out is not None:
        zeros_out.zero_()


def _sequences(tokens: Tensor, cu_seqlens: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    """Each token's sequence, its place in that, and whether it is in any. A batch's tokens are flattened."""
    flat = torch.arange(math.prod(tokens.shape[:-2]), device=tokens.device)
    if cu_seqlens is None:
        steps = max(tokens.shape[1], 1)
        return flat // steps, flat % steps, flat >= 0
    bounds = cu_seqlens.long().contiguous()
    sequence = torch.searchsorted(bounds[1:-1], flat, right=True)
    return sequence, flat - bounds[sequence], (flat >= bounds[sequence]) & (flat < bounds[sequence + 1])


def append_kv(
    q_out: Tensor | None,
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None,
    v: Tensor | None,
    rotary_cos: Tensor | None,
    rotary_sin: Tensor | None,
    cache_seqlens: Tensor | None,
    common_length: int,
    cache_batch_idx: Tensor | None,
    block_table: Tensor | None,
    cu_seqlens_q: Tensor | None,
    cu_seqlens_k_new: Tensor | None,
    rotary_seqlens: Tensor | None,
    rotary_interleaved: bool,
    queries_advance: bool,
    k_descale: Tensor | None,
    v_descale: Tensor | None,
) -> None:
    count = len(q) if cu_seqlens_q is None else len(cu_seqlens_q) - 1
    lengths = torch.full((count,), common_length, device=q.device) if cache_seqlens is None else cache_seqlens

    def rotated(tokens: Tensor, cu_seqlens: Tensor | None, advances: bool) -> Tensor:
        flat = tokens.flatten(0, -3)
        if rotary_cos is None:
            return flat
        sequence, step, is_valid = _sequences(tokens, cu_seqlens)
        rows = (lengths if rotary_seqlens is None else rotary_seqlens)[sequence] + step * advances
        return rotate(
            flat, rotary_cos, rotary_sin, rows.where(is_valid, -1), int(rotary_interleaved), True, False
        )

    if q_out is not None:
        q_out.copy_(rotated(q, cu_seqlens_q, queries_advance).view(q.shape))
    if k is None or v is None or not k_cache.numel() or (block_table is not None and not block_table.numel()):
        return
    sequence, step, is_valid = _sequences(k, cu_seqlens_k_new)
    block = sequence if cache_batch_idx is None else cache_batch_idx[sequence].long()
    row = lengths[sequence] + step
    if block_table is not None:
        page, row = row // k_cache.shape[1], row % k_cache.shape[1]
        is_valid &= (block >= 0) & (block < len(block_table)) & (page >= 0) & (page < block_table.shape[1])
        block = block_table[block * is_valid, page * is_valid].long()
    for values, cache, scale in (
        (rotated(k, cu_seqlens_k_new, True), k_cache, k_descale),
        (v.flatten(0, -3), v_cache, v_descale),
    ):
        if scale is not None and scale.numel() != 1:
            scale = scale[sequence, :, None]
        _scatter(
            cache,
            [block, row],
            is_valid,
            narrowed(values, cache.dtype, scale if cache.itemsize == 1 else None),
        )


def merge_attn_states(
    output: Tensor,
    prefix_output: Tensor,
    prefix_lse: Tensor,
    suffix_output: Tensor,
    suffix_lse: Tensor,
    output_lse: Tensor | None = None,
    prefill_tokens_with_context: int | None = None,
    output_scale: Tensor | None = None,
) -> None:
    both = slice(prefill_tokens_with_context)
    merged, lse = suffix_output.to(torch.float32, copy=True), suffix_lse.where(~suffix_lse.isinf(), -math.inf)
    parts = torch.stack([prefix_output[both], suffix_output[both]]).float()
    part_lse = torch.stack([prefix_lse[:, both], suffix_lse[:, both]])
    is_empty = part_lse.isinf()
    part_lse = part_lse.where(~is_empty, -math.inf)
    terms = parts * part_lse.softmax(0).mT[..., None]
    merged[both], lse[:, both] = terms.where(~is_empty.mT[..., None], 0).sum(0), part_lse.logsumexp(0)
    output.copy_(narrowed(merged, output.dtype, output_scale))
    if output_lse is not None:
        output_lse.copy_(lse)
