"""The function for transformers' attention registry."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.utils import logging

from jitops.families.attention import inputs, sdpa
from jitops.families.attention.api import flash_attn_varlen_func
from jitops.integrations.transformers import masks
from jitops.integrations.transformers.masks import Band, Mask, Packed, Padded, Scoring

# A few models' own attention takes these, and they would change the result.
_UNSERVED = ("block_indices", "sinks")
_logger: Any = logging.get_logger("transformers.jitops")


def attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Mask | Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    position_bias: Tensor | None = None,
    cu_seq_lens_q: Tensor | None = None,
    cu_seq_lens_k: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """From [B, H, S, D] to [B, S, H, D]. A window is in the mask, as it is for transformers' SDPA."""
    for name in _UNSERVED:
        if others.get(name) is not None:
            raise NotImplementedError(f"jitops does not serve the `{name}` of {type(module).__name__}")
    if others.get("output_attentions") and not torch.compiler.is_compiling():
        _logger.warning_once(
            'jitops gives no attention weights: for output_attentions, use "eager" attention'
        )
    q, k, v, mask = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2), attention_mask
    scoring = Scoring(dropout, scaling, softcap or 0.0, s_aux)
    is_causal = mask is None and (getattr(module, "is_causal", True) if is_causal is None else is_causal)
    window = (-1, 0 if is_causal else -1)
    if obstacle := inputs.obstacle(q, k, v):
        q, k, v = inputs.autocast(q), inputs.autocast(k), inputs.autocast(v)
        obstacle = inputs.obstacle(q, k, v)
    if cu_seq_lens_q is not None and isinstance(mask, Padded):
        mask = mask.beside_offsets()
    if cu_seq_lens_q is not None and (mask is None or isinstance(mask, (Band, Packed))):
        if mask is not None:
            window = (mask.pattern.left, mask.pattern.right)
        key_offsets = cu_seq_lens_q if cu_seq_lens_k is None else cu_seq_lens_k
        if not obstacle and position_bias is None:
            return _by_offsets(q, k, v, scoring, window, cu_seq_lens_q, key_offsets), None
        if not isinstance(mask, Packed):
            raise NotImplementedError(f"jitops takes no cu_seq_lens_q with {obstacle or 'a position_bias'}")
    if obstacle:
        sdpa.say_torch_serves(obstacle)
        return _in_torch(q, k, v, scoring, is_causal, _bias(mask, position_bias, q.dtype)), None
    if isinstance(mask, Mask) and position_bias is None:
        return mask.attend(q, k, v, scoring), None
    return masks.attend(q, k, v, scoring, window, bias=_bias(mask, position_bias, q.dtype)), None


def _bias(mask: Mask | Tensor | None, position_bias: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    bias = mask.pairs() if isinstance(mask, Mask) else mask
    if bias is not None and bias.dtype == torch.bool:
        bias = inputs.bias_of(bias, dtype)
    elif bias is not None:
        # A row of nothing but the lowest float would attend to all, and have wrong gradients.
        bias = bias.masked_fill(bias <= torch.finfo(bias.dtype).min, -torch.inf)
    if position_bias is not None:
        bias = position_bias if bias is None else bias + position_bias
    return bias if bias is None or bias.dtype in (dtype, torch.float32) else bias.float()


def _by_offsets(
    q: Tensor, k: Tensor, v: Tensor, scoring: Scoring, window: Any, query_offsets: Tensor, key_offsets: Tensor
) -> Tensor:
    """Sequences that a collator packed, and whose offsets it passed on."""
    dropout, scale, soft_cap, sinks = scoring
    out: Tensor = flash_attn_varlen_func(
        q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1), query_offsets.to(q.device, torch.int32),
        key_offsets.to(q.device, torch.int32), q.shape[1], k.shape[1], 0, dropout, scale, soft_cap, False,
        window, sink_ptr=sinks,
    )  # fmt: skip
    return out.view(*q.shape[:2], *out.shape[1:])


def _in_torch(
    q: Tensor, k: Tensor, v: Tensor, scoring: Scoring, is_causal: bool, bias: Tensor | None
) -> Tensor:
    dropout, scale, soft_cap, sinks = scoring
    (_, queries, heads, width), keys = q.shape, k.shape[1]
    q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    if k.shape[1] != heads:
        k, v = (x.repeat_interleave(heads // x.shape[1], 1) for x in (k, v))
    is_usual = not soft_cap and sinks is None
    if is_causal and not (is_usual and bias is None and queries == keys):
        later = inputs.bias_of(q.new_ones(queries, keys, dtype=torch.bool).tril(keys - queries), q.dtype)
        bias, is_causal = later if bias is None else bias + later, False
    if is_usual:
        return (
            nn.functional.scaled_dot_product_attention(q, k, v, bias, dropout, is_causal, scale=scale)
            .transpose(1, 2)
            .contiguous()
        )
    scores = q @ k.mT * (width**-0.5 if scale is None else scale)
    if soft_cap:
        scores = (scores / soft_cap).tanh() * soft_cap
    if bias is not None:
        scores = scores + bias
    # Without sinks, one that counts only in a row that sees no key, which is then zero and not NaN.
    last = q.new_full((heads,), torch.finfo(q.dtype).min) if sinks is None else sinks
    weights = torch.cat([scores, last[:, None, None].expand(*scores.shape[:-1], 1)], -1).softmax(-1)[..., :-1]
    return (nn.functional.dropout(weights.to(v.dtype), dropout) @ v).transpose(1, 2).contiguous()
