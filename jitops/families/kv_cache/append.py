"""The first half of flash_attn_with_kvcache: appending to each sequence's cache."""

import torch
from torch import Tensor

from jitops.families.arguments import given, integer
from jitops.families.kv_cache import reference
from jitops.families.kv_cache.modules import kernels
from jitops.loader.table import Dtype, Table
from jitops.pytorch.op import op

_FP8 = (torch.float8_e4m3fn, torch.float8_e4m3fnuz)


@op(
    Table({"DTYPE": Dtype("q")}, [kernels]),
    mutates=["q_out", "k_cache", "v_cache"],
    fallback=reference.append_kv,
)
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
    """The op behind append_to_cache. The tables apply only with q_out."""


def _widened(tensor: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    """The kernels read no fp8, and either 16-bit type holds each code exactly."""
    return tensor.to(dtype) if isinstance(tensor, Tensor) and tensor.dtype in _FP8 else tensor


def append_to_cache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None,
    v: Tensor | None,
    rotary_cos: Tensor | None,
    rotary_sin: Tensor | None,
    cache_seqlens: Tensor | int,
    cache_batch_idx: Tensor | None,
    cache_leftpad: Tensor | None,
    block_table: Tensor | None,
    cu_seqlens_q: Tensor | None,
    cu_seqlens_k_new: Tensor | None,
    rotary_seqlens: Tensor | None,
    rotary_interleaved: bool,
    queries_advance: bool,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
) -> Tensor:
    """Stores the rotated k, and v, from each sequence's cache_seqlens on. Returns the rotated q, or q itself.

    cache_seqlens counts the left padding, so cache_leftpad moves neither a key's place nor its rotation.
    Without queries_advance, all of a sequence's queries take its first new position.
    An fp8 cache gets value * (1 / descale), except that keys and values in fp8 are codes already.
    """
    if (k is None) != (v is None):
        raise ValueError("k and v must be given together")
    if (rotary_cos is None) != (rotary_sin is None):
        raise ValueError("rotary_cos and rotary_sin must be given together")
    if k is None and rotary_cos is None:
        return q
    lengths = cache_seqlens if isinstance(cache_seqlens, Tensor) else None
    common_length = 0 if isinstance(cache_seqlens, Tensor) else integer("cache_seqlens", cache_seqlens)
    wide_q, dtype = q, given("q", q).dtype
    if dtype in _FP8:
        dtype = torch.bfloat16 if k is None or given("k", k).dtype in _FP8 else k.dtype
        # Without tables, only its shape is used.
        wide_q = q.new_empty(q.shape, dtype=dtype) if rotary_cos is None else q.to(dtype)
    q_out = None if rotary_cos is None else wide_q.new_empty(q.shape)
    wide_k, wide_v = _widened(k, dtype), _widened(v, dtype)
    append_kv(
        q_out,
        wide_q,
        k_cache,
        v_cache,
        wide_k,
        wide_v,
        _widened(rotary_cos, dtype),
        _widened(rotary_sin, dtype),
        lengths,
        common_length,
        cache_batch_idx,
        block_table,
        cu_seqlens_q,
        cu_seqlens_k_new,
        rotary_seqlens,
        rotary_interleaved,
        queries_advance,
        k_descale if wide_k is k else None,
        v_descale if wide_v is v else None,
    )
    if q_out is None:
        return q
    return q_out if wide_q is q else reference.narrowed(q_out, q.dtype)
