"""The functions of the flash_attn package, with its arguments: `import jitops.flash_attn as flash_attn`."""

import math
from typing import Any

import torch
from torch import Tensor

from jitops.families.arguments import given
from jitops.families.attention import api, inputs
from jitops.families.attention.api import Window
from jitops.families.attention.paged.kvcache import flash_attn_with_kvcache

__all__ = [
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
]
__version__ = "2.8.4"  # of the package whose interface this is, since programs choose their arguments by it


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """Attention of q [B, Sq, H, D] over k and v [B, Sk, Hk, D].

    With return_attn_probs it returns the output, the LSE and the probabilities. Those are empty without
    dropout, and else [B, H, Sq, Sk] and negative where they were dropped.
    """
    if softcap:
        _check_softcap(softcap)
    seed = inputs.seed(q, dropout_p, None)
    results = api.flash_attn_func(
        q, k, v, dropout_p, softmax_scale, causal, window_size, None, alibi_slopes, deterministic,
        return_attn_probs, logits_soft_cap=softcap, dropout_seed=seed,
    )  # fmt: skip
    if not return_attn_probs:
        return results
    scoring = (alibi_slopes, seed, softmax_scale, causal, window_size, softcap, dropout_p)
    return *results, _probabilities(q, k, None, None, q.shape[1], k.shape[1], *scoring)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Any:
    """As flash_attn_func, for sequences packed in q [total_q, H, D], k and v [total_k, Hk, D].

    With block_table, k and v are [blocks, page, Hk, D].
    """
    if softcap:
        _check_softcap(softcap)
    seed, lengths = inputs.seed(q, dropout_p, None), (cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k)
    results = api.flash_attn_varlen_func(
        q, k, v, *lengths, 0, dropout_p, softmax_scale, softcap, causal, window_size, None, alibi_slopes,
        deterministic, return_attn_probs, block_table=block_table, dropout_seed=seed,
    )  # fmt: skip
    if not return_attn_probs:
        return results
    scoring = (alibi_slopes, seed, softmax_scale, causal, window_size, softcap, dropout_p)
    return *results, _probabilities(q, k, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, *scoring)


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """flash_attn_func of qkv [B, S, 3, H, D]."""
    q, k, v = _parts("qkv", qkv, "B", "S", 3, "H", "D")
    return flash_attn_func(
        q, k, v, dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic,
        return_attn_probs,
    )  # fmt: skip


def flash_attn_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """flash_attn_func of q and of kv [B, Sk, 2, Hk, D]."""
    k, v = _parts("kv", kv, "B", "Sk", 2, "Hk", "D")
    return flash_attn_func(
        q, k, v, dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic,
        return_attn_probs,
    )  # fmt: skip


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """flash_attn_varlen_func of qkv [total, 3, H, D]."""
    q, k, v = _parts("qkv", qkv, "total", 3, "H", "D")
    if given("cu_seqlens", cu_seqlens).dtype != torch.int32:
        raise TypeError(f"cu_seqlens must be int32, not {cu_seqlens.dtype}")
    return flash_attn_varlen_func(
        q, k, v, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen, dropout_p, softmax_scale, causal,
        window_size, softcap, alibi_slopes, deterministic, return_attn_probs,
    )  # fmt: skip


def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """flash_attn_varlen_func of q and of kv [total_k, 2, Hk, D]."""
    k, v = _parts("kv", kv, "total_k", 2, "Hk", "D")
    return flash_attn_varlen_func(
        q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, dropout_p, softmax_scale, causal,
        window_size, softcap, alibi_slopes, deterministic, return_attn_probs,
    )  # fmt: skip


def _check_softcap(softcap: float) -> None:
    if not 0 < softcap < math.inf:
        raise ValueError(f"softcap must be 0, or positive and finite, and is {softcap}")


def _parts(name: str, packed: Tensor, *layout: str | int) -> tuple[Tensor, ...]:
    if given(name, packed).ndim != len(layout) or packed.shape[-3] != layout[-3]:
        raise ValueError(
            f"{name} must be [{', '.join(map(str, layout))}], but has shape {list(packed.shape)}"
        )
    return packed.unbind(-3)


def _probabilities(
    q: Tensor,
    k: Tensor,
    query_offsets: Tensor | None,
    key_offsets: Tensor | None,
    longest_q: int,
    longest_k: int,
    slopes: Tensor | None,
    seed: Tensor | None,
    scale: float | None,
    causal: bool,
    window: Window,
    soft_cap: float,
    dropout: float,
) -> Tensor:
    if not dropout:  # programs ask for them to get the LSE, at lengths where they would not fit
        return q.new_empty(0)
    from jitops.families.attention import probabilities
    from jitops.families.attention.call import Call

    scale = q.shape[-1] ** -0.5 if scale is None else scale
    mask = inputs.mask(causal, window, "bottom_right")
    call = Call(
        q, k, k, query_offsets, key_offsets, None, None, None, slopes, seed, scale, *mask, soft_cap, dropout
    )
    return probabilities.signed(call, int(longest_q), int(longest_k))
