"""FlashAttention's flash_attn_with_kvcache."""

from collections.abc import Sequence

from torch import Tensor

from jitops.families.arguments import given, integer
from jitops.families.attention.call import new_lse
from jitops.families.attention.paged import arguments
from jitops.families.attention.paged.tables import KVCACHE
from jitops.pytorch.op import op

__all__ = ["flash_attn_with_kvcache"]

_WHOLE_CACHE = -1


@op(KVCACHE, mutates=["out", "softmax_lse"], fallback=arguments.in_torch("kvcache_attention_into"))
def kvcache_attention_into(
    out: Tensor,
    softmax_lse: Tensor | None,
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    cache_seqlens: Tensor | None,
    cache_batch_idx: Tensor | None,
    cache_leftpad: Tensor | None,
    block_table: Tensor | None,
    page_table: Tensor | None,
    cu_seqlens_q: Tensor | None,
    cu_seqlens_k_new: Tensor | None,
    q_descale: Tensor | None,
    k_descale: Tensor | None,
    v_descale: Tensor | None,
    alibi_slopes: Tensor | None,
    s_aux: Tensor | None,
    more_keys: int,
    max_seqlen_q: int,
    softmax_scale: float,
    window_size_left: int,
    window_size_right: int,
    attention_chunk: int,
    softcap: float,
    num_splits: int,
) -> None:
    """The attention of flash_attn_with_kvcache, after any append. Its export explains more_keys."""


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: Tensor | int | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
    *,
    qv: Tensor | None = None,
    page_table: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    max_seqlen_q: int | None = None,
    rotary_seqlens: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    attention_chunk: int = 0,
    scheduler_metadata: Tensor | None = None,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
    s_aux: Tensor | None = None,
    cp_world_size: int = 1,
    cp_rank: int = 0,
    cp_tot_seqused_k: Tensor | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """Appends k and v to the caches after cache_seqlens, and then attends over the old keys and the new.

    q is [B, Sq, H, D]. The caches are [entries, S, Hk, D], or [blocks, page, Hk, D] with a table. Returns the
    output, or with return_softmax_lse a tuple of that and the float32 [B, H, Sq] LSE.
    """
    if qv is not None or cp_world_size != 1 or cp_tot_seqused_k is not None:
        _refuse(qv)
    if not isinstance(q, Tensor) or q.ndim != (4 if cu_seqlens_q is None else 3):
        layout = "[B, Sq, H, D]" if cu_seqlens_q is None else "[total, H, D] with cu_seqlens_q"
        raise ValueError(f"q must be {layout}, but has shape {list(given('q', q).shape)}")
    left, right = arguments.window_sides(window_size, causal)
    lengths, more_keys = (
        (cache_seqlens, 0) if isinstance(cache_seqlens, Tensor) else (None, _count(cache_seqlens))
    )
    if k is None:
        cu_seqlens_k_new = (
            None  # as in FlashAttention-3, to which SGLang passes all of the keys' offsets there
        )
    try:
        if k is not None or v is not None or rotary_cos is not None or rotary_sin is not None:
            from jitops.families.kv_cache.append import append_to_cache

            if cache_seqlens is None:
                raise ValueError("to append or to rotate, cache_seqlens must be given")
            is_masked = left >= 0 or right >= 0 or integer("attention_chunk", attention_chunk) > 0
            q = append_to_cache(
                q, k_cache, v_cache, k, v, rotary_cos, rotary_sin, cache_seqlens, cache_batch_idx,
                cache_leftpad, _one_table(block_table, page_table), cu_seqlens_q, cu_seqlens_k_new,
                rotary_seqlens, rotary_interleaved, is_masked, k_descale, v_descale,
            )  # fmt: skip
            if k is not None and cu_seqlens_k_new is None:
                more_keys += k.shape[1]
        out, lse = arguments.new_out(q, given("v_cache", v_cache)), new_lse(q) if return_softmax_lse else None
        kvcache_attention_into(
            out, lse, q, k_cache, v_cache, lengths, cache_batch_idx, cache_leftpad, block_table, page_table,
            cu_seqlens_q, cu_seqlens_k_new, q_descale, k_descale, v_descale, alibi_slopes, s_aux, more_keys,
            arguments.most_queries(max_seqlen_q),
            arguments.default_scale(q) if softmax_scale is None else softmax_scale,
            left, right, attention_chunk, softcap, num_splits,
        )  # fmt: skip
    except arguments.REFUSALS as error:
        arguments.blame(q, None, k_cache=k_cache, v_cache=v_cache)
        if block_table is None and page_table is not None:  # the append knows it by its other name
            error.args = (str(error).replace("block_table", "page_table"),)
        raise
    return out if lse is None else (out, lse)


def _refuse(qv: Tensor | None) -> None:
    if qv is not None:
        raise NotImplementedError("qv must be None: for latent attention, call jitops.mla.mla_decode_fwd")
    raise NotImplementedError(
        "attention has no context parallelism: cp_world_size must be 1, and cp_tot_seqused_k None"
    )


def _count(cache_seqlens: int | None) -> int:
    if cache_seqlens is None:
        return _WHOLE_CACHE
    if (count := integer("cache_seqlens", cache_seqlens)) < 0:
        raise ValueError(f"cache_seqlens must be 0 or more, not {count}")
    return count


def _one_table(block_table: Tensor | None, page_table: Tensor | None) -> Tensor | None:
    if block_table is not None and page_table is not None:
        raise ValueError("block_table and page_table are one argument: pass only one")
    return page_table if block_table is None else block_table
