"""torch's scaled_dot_product_attention, on these kernels where they serve and on torch's own elsewhere."""

import math

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.nn.functional import scaled_dot_product_attention as torchs  # now, since users may replace it

from jitops.base import settings, torch_private
from jitops.families.attention import forward, inputs
from jitops.families.attention.api import flash_attn_func
from jitops.families.attention.call import with_adjacent_features
from jitops.families.attention.table import FORWARD
from jitops.pytorch.op import op

__all__ = ["scaled_dot_product_attention"]

_is_autocasting = torch_private.autocast_probe()
_said: set[str] = set()


@op(FORWARD, export="forward", fallback=forward.in_torch)
def attention_heads_first(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor | None,
    cu_seqlens_k: Tensor | None,
    cu_seqlens_kv: Tensor | None,
    cu_seqlens_q_padded: Tensor | None,
    cu_seqlens_k_padded: Tensor | None,
    bias: Tensor | None,
    alibi_slopes: Tensor | None,
    dropout_seed: Tensor | None,
    sink_ptr: Tensor | None,
    softmax_scale: float,
    window_size_left: int,
    window_size_right: int,
    top_left: bool,
    logits_soft_cap: float,
    dropout_p: float,
    deterministic: bool,
    num_splits: int,
) -> tuple[Tensor, Tensor]:
    """attention_with_lse of a batch, whose output lies in memory as [B, H, S, D]."""
    batch, rows, heads, _ = q.shape
    width = v.shape[-1]
    out = q.new_empty_strided((batch, rows, heads, width), (heads * rows * width, width, rows * width, 1))
    return out, q.new_empty(batch, heads, rows, dtype=torch.float32)


forward.make_differentiable(attention_heads_first)


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """As torch.nn.functional's: query is [..., H, L, E], key [..., Hk, S, E] and value [..., Hk, S, Ev].

    torch's own takes any call that the kernels do not serve, which includes every wrong one.
    """
    q, k, v, mask = query, key, value, attn_mask
    obstacle = _unusual_kind(q, k, v, mask)
    if not obstacle:
        if is_dynamo_compiling() or _is_autocasting():
            q, k, v = inputs.autocast(q), inputs.autocast(k), inputs.autocast(v)
            mask = None if mask is None else inputs.autocast(mask)
        obstacle = inputs.obstacle(q, k, v) or _unusual_options(q, mask, dropout_p, is_causal, scale)
    if not obstacle:
        leading = _leading_sizes(q, k, v, enable_gqa)
        if leading is not None and (mask is None or _broadcasts(mask, (*leading, q.shape[-2], k.shape[-2]))):
            return _attend(q, k, v, mask, leading, dropout_p, is_causal, scale)
    say_torch_serves(obstacle or "these shapes")
    return torchs(query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa)


@torch_private.constant_when_compiled
def say_torch_serves(obstacle: str) -> None:
    if settings.verbose() and obstacle not in _said:
        from jitops.build import messages

        _said.add(obstacle)
        messages.say(f"torch's own scaled_dot_product_attention takes a call with {obstacle}")


def _unusual_kind(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> str | None:
    for tensor in (q, k, v) if mask is None else (q, k, v, mask):
        # A CausalBias has no values: torch's function looks at its type.
        is_dense = (
            isinstance(tensor, Tensor) and type(tensor).__name__ != "CausalBias" and not tensor.is_nested
        )
        if not is_dense or tensor.layout != torch.strided or tensor.ndim < 2:
            return "an argument that is no dense tensor of two dimensions or more"
    if not is_dynamo_compiling() and torch_private.is_under_torch_func():
        return "a transform of torch.func"
    return None


def _unusual_options(
    q: Tensor, mask: Tensor | None, dropout_p: float, is_causal: bool, scale: float | None
) -> str | None:
    if isinstance(scale, Tensor) or isinstance(dropout_p, Tensor):
        return "a scale or dropout_p that is a tensor"
    if dropout_p and hasattr(q, "device_mesh"):
        return "dropout on DTensors"
    if not 0 <= dropout_p < 1:
        return "a dropout_p that is not from 0 to below 1"
    if mask is not None and is_causal:
        return "both attn_mask and is_causal"
    if mask is not None and mask.dtype not in (torch.bool, torch.float32, q.dtype):
        return f"an attn_mask of {mask.dtype}"
    return None


def _leading_sizes(q: Tensor, k: Tensor, v: Tensor, enable_gqa: bool) -> tuple[int, ...] | None:
    """The result's sizes before its last two, or None if the shapes do not suit."""
    shapes = list(q.shape), list(k.shape), list(v.shape)
    of_q, of_k, of_v = shapes[0][:-2], shapes[1][:-2], shapes[2][:-2]
    (rows, width), (keys, key_width) = shapes[0][-2:], shapes[1][-2:]
    if width != key_width or keys != shapes[2][-2] or rows == 0 or keys == 0:
        return None
    if enable_gqa:
        if not (of_q and of_k and of_v) or of_k[-1] != of_v[-1] or of_k[-1] == 0 or of_q[-1] % of_k[-1] != 0:
            return None
        of_k[-1] = of_v[-1] = of_q[-1]
    if not of_q == of_k == of_v:
        count = max(len(of_q), len(of_k), len(of_v))
        of_q, of_k, of_v = ([1] * (count - len(sizes)) + sizes for sizes in (of_q, of_k, of_v))
        for i in range(count):
            of_q[i] = of_q[i] if of_q[i] != 1 else of_k[i] if of_k[i] != 1 else of_v[i]
            if (of_k[i] != 1 and of_k[i] != of_q[i]) or (of_v[i] != 1 and of_v[i] != of_q[i]):
                return None
    return None if math.prod(of_q) == 0 or (of_q and of_q[-1] >= inputs.HEAD_LIMIT) else tuple(of_q)


def _broadcasts(mask: Tensor, shape: tuple[int, ...]) -> bool:
    dims = range(-mask.ndim, 0)
    return mask.ndim <= len(shape) and all(mask.shape[i] == 1 or mask.shape[i] == shape[i] for i in dims)


def _as_batch(tensor: Tensor, batch: tuple[int, ...], heads: int) -> Tensor:
    """[B, heads, ., .], from any dimensions that broadcast to that."""
    shape = (*batch, heads, *tensor.shape[-2:])
    if tensor.shape != shape:
        tensor = tensor.expand(shape)
    return tensor if len(batch) == 1 else tensor.reshape(math.prod(batch), *shape[-3:])


def _heads(tensor: Tensor) -> int:
    return tensor.shape[-3] if tensor.ndim > 2 else 1


def _bias(mask: Tensor, batch: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    if mask.dtype == torch.bool:
        mask = inputs.bias_of(mask, dtype)
    if math.prod(mask.shape[:-3]) == 1:
        return mask.reshape(1, _heads(mask), *mask.shape[-2:])
    return _as_batch(mask, batch, _heads(mask))


def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    leading: tuple[int, ...],
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
) -> Tensor:
    # Programs view torch's result, which is contiguous unless the query lies as [B, L, H, E].
    is_contiguous, batch = q.is_contiguous() or q.ndim != 4 or q.stride(1) > q.stride(2), leading[:-1]
    if not (
        q.ndim == k.ndim == v.ndim == 4
        and q.shape[:2] == leading
        and k.shape[:2] == v.shape[:2]
        and k.shape[0] == q.shape[0]
    ):
        key_heads = max(_heads(k), _heads(v))
        q = _as_batch(q, batch, leading[-1] if leading else 1)
        k, v = _as_batch(k, batch, key_heads), _as_batch(v, batch, key_heads)
    bias = None if mask is None else _bias(mask, batch, q.dtype)
    q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    if is_contiguous and type(q) is Tensor and q.shape[-1] % 8 == v.shape[-1] % 8 == 0:
        out = attention_heads_first(
            with_adjacent_features(q), with_adjacent_features(k), with_adjacent_features(v), None, None, None,
            None, None, bias, None, inputs.seed(q, dropout_p, None), None,
            q.shape[-1] ** -0.5 if scale is None else scale, -1, 0 if is_causal else -1, True, 0.0, dropout_p,
            False, 0,
        )[0].transpose(1, 2)  # fmt: skip
    else:
        out = flash_attn_func(
            q, k, v, dropout_p, scale, is_causal, bias=bias, deterministic=False, causal_align="top_left"
        ).transpose(1, 2)
        if is_contiguous:
            out = out.contiguous()
    return out if len(leading) == 2 else out.view(*leading, *out.shape[-2:])
