"""These kernels as torch's flash attention: torch.nn.attention.activate_flash_attention_impl("jitops").

The functions stand in for aten's ops, so they run below autograd, and their results lie as those ops' do.
"""

from typing import Any

import torch
from torch import Tensor

from jitops.families.attention import api, inputs


class Installation:
    def __init__(self, dispatch_key: str = "CUDA") -> None:
        self._library: torch.library.Library | None = torch.library.Library("aten", "IMPL")
        for name, kernel in _KERNELS.items():
            if hasattr(torch.ops.aten, name):
                self._library.impl(name, kernel, dispatch_key)

    def remove(self) -> None:
        self._library = None  # which gives the ops back


def _window(left: int | None, right: int | None) -> tuple[int, int]:
    return -1 if left is None else max(left, -1), -1 if right is None else max(right, -1)


def _random_state(q: Tensor, seed: Tensor | None) -> tuple[Tensor, Tensor]:
    """In the shapes and dtypes that torch expects. The first begins with the seed."""
    state = q.new_empty(() if torch.version.hip else 2, dtype=torch.int64)
    if seed is not None:
        state.copy_(seed[0])
    dtype = torch.int64 if torch.version.hip else torch.uint64
    return state.view(dtype), q.new_empty((), dtype=dtype)


def _forward_into(
    out: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    query_offsets: Tensor | None,
    key_offsets: Tensor | None,
    max_q: int,
    max_k: int,
    dropout_p: float,
    is_causal: bool,
    return_debug_mask: bool,
    *,
    scale: float | None = None,
    window_size_left: int | None = None,
    window_size_right: int | None = None,
    seqused_k: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    block_table: Tensor | None = None,
    num_splits: int | None = None,
    seed: Tensor | None = None,
) -> Any:
    """Returns the LSE."""
    if return_debug_mask:
        raise NotImplementedError("jitops has no debug mask: return_debug_mask must be False")
    options: dict[str, Any] = {
        "dropout_p": dropout_p,
        "softmax_scale": scale,
        "causal": is_causal,
        "window_size": _window(window_size_left, window_size_right),
        "alibi_slopes": alibi_slopes,
        "num_splits": num_splits or 0,
        "dropout_seed": seed,
        "out": out,
        "return_lse": True,
    }
    used = None if seqused_k is None else inputs.offsets_of(seqused_k)
    if query_offsets is None:
        if block_table is not None:
            raise ValueError("block_table needs cum_seq_q")
        _, lse = api.flash_attn_func(q, k, v, cu_seqlens_kv=used, **options)
        return lse
    starts = None if used is None or block_table is not None else key_offsets
    if used is None and (used := key_offsets) is None:
        raise ValueError("cum_seq_q needs cum_seq_k or seqused_k")
    _, lse = api.flash_attn_varlen_func(
        q,
        k,
        v,
        query_offsets,
        used,
        max_q,
        max_k,
        block_table=block_table,
        cu_seqlens_k_padded=starts,
        **options,
    )
    return lse


def _forward(q: Tensor, *arguments: Any, **options: Any) -> tuple[Tensor, ...]:
    out, seed = torch.empty_like(q), inputs.seed(q, arguments[6], None)
    lse = _forward_into(out, q, *arguments, seed=seed, **options)
    return out, lse, *_random_state(q, seed), q.new_empty(0)


def _backward(
    grad_out: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    query_offsets: Tensor | None,
    key_offsets: Tensor | None,
    max_q: int,
    max_k: int,
    dropout_p: float,
    is_causal: bool,
    random_state: Tensor,
    _: Tensor,
    *,
    scale: float | None = None,
    window_size_left: int | None = None,
    window_size_right: int | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    options: dict[str, Any] = {
        **{name: torch.empty_like(x) for name, x in (("dq", q), ("dk", k), ("dv", v))},
        "dropout_p": dropout_p,
        "softmax_scale": scale,
        "causal": is_causal,
        "window_size": _window(window_size_left, window_size_right),
        "deterministic": False,
        "dropout_seed": random_state.view(torch.int64).flatten()[:1] if dropout_p else None,
    }
    if query_offsets is None or key_offsets is None:
        return api.flash_attn_backward(grad_out, q, k, v, out, lse, **options)
    return api.flash_attn_varlen_backward(
        grad_out, q, k, v, out, lse, query_offsets, key_offsets, max_q, max_k, **options
    )


def _swapped(*tensors: Tensor) -> list[Tensor]:
    """Between [B, H, S, D] and [B, S, H, D]."""
    return [tensor.transpose(1, 2) for tensor in tensors]


def _heads_first_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    return_debug_mask: bool = False,
    *,
    scale: float | None = None,
) -> tuple[Any, ...]:
    lengths = (None, None, q.shape[2], k.shape[2])
    q, k, v = _swapped(q, k, v)
    out, lse, *others = _forward(q, k, v, *lengths, dropout_p, is_causal, return_debug_mask, scale=scale)
    return *_swapped(out), lse, *lengths, *others


def _heads_first_backward(*arguments: Any, scale: float | None = None) -> tuple[Tensor, ...]:
    others: Any = (*_swapped(*arguments[:5]), *arguments[5:])
    return tuple(_swapped(*_backward(*others, scale=scale)))


_KERNELS: dict[str, Any] = {
    "_flash_attention_forward": _forward,
    "_flash_attention_forward_no_dropout_inplace": _forward_into,
    "_flash_attention_backward": _backward,
    "_scaled_dot_product_flash_attention": _heads_first_forward,
    "_scaled_dot_product_flash_attention_backward": _heads_first_backward,
}
