"""AITER's mha_fwd, the forward under its flash_attn_func."""

import torch
from torch import Tensor

from jitops.families.arguments import given
from jitops.families.attention import api, inputs

__all__ = ["mha_fwd"]

_FP8 = (torch.float8_e4m3fn, torch.float8_e4m3fnuz)


def mha_fwd(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float,
    softmax_scale: float,
    is_causal: bool,
    window_size_left: int,
    window_size_right: int,
    sink_size: int,
    return_softmax_lse: bool,
    return_dropout_randval: bool,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_kv: Tensor | None = None,
    out: Tensor | None = None,
    bias: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    sink_ptr: Tensor | None = None,
    gen: torch.Generator | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The output, the LSE, dropout's bytes and two int64 whose first is the dropout_seed.

    The middle two are empty unless they are asked for.
    """
    if sink_size > 0 and window_size_left >= 0:
        raise NotImplementedError("a window keeps no first keys: sink_size must be 0")
    if return_dropout_randval and not dropout_p:
        raise ValueError("return_dropout_randval needs a dropout_p above 0")
    q, k, v = _descaled("q", q, q_descale), _descaled("k", k, k_descale), _descaled("v", v, v_descale)
    seed = inputs.seed(q, dropout_p, None, gen)
    out, lse, *dropped = api.flash_attn_func(
        q, k, v, dropout_p, softmax_scale, is_causal, (window_size_left, window_size_right), bias,
        alibi_slopes, return_lse=True, return_attn_probs=return_dropout_randval, cu_seqlens_q=cu_seqlens_q,
        cu_seqlens_kv=cu_seqlens_kv, sink_ptr=sink_ptr, out=out, dropout_seed=seed,
    )  # fmt: skip
    state = q.new_zeros(2, dtype=torch.int64) if seed is None else torch.nn.functional.pad(seed, (0, 1))
    return (
        out,
        lse if return_softmax_lse else lse.new_empty(0),
        dropped[0] if dropped else q.new_empty(0),
        state,
    )


def _descaled(name: str, tensor: Tensor, descale: Tensor | None) -> Tensor:
    dtype = torch.bfloat16 if given(name, tensor).dtype in _FP8 else tensor.dtype
    if descale is None:
        return tensor.to(dtype)
    if given(f"{name}_descale", descale).numel() != 1:
        raise ValueError(f"{name}_descale must have one element, but has shape {list(descale.shape)}")
    return (tensor.float() * descale.reshape(())).to(dtype)
