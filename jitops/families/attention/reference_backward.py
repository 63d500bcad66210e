"""Attention's backward in plain torch, in float32."""

from typing import Any

import torch
from torch import Tensor

from jitops.families.attention.call import Call, sink_probabilities
from jitops.families.attention.reference import blocks, heads_first


def attention_backward(
    grad_q: Tensor,
    grad_k: Tensor,
    grad_v: Tensor,
    grad_bias: Tensor | None,
    grad_out: Tensor,
    grad_lse: Tensor | None,
    out: Tensor,
    lse: Tensor,
    *arguments: Any,
) -> None:
    """Writes the gradients of a Call. grad_k and grad_v may have more heads than k, as parts to be summed."""
    sums = [torch.zeros_like(gradient, dtype=torch.float32) for gradient in (grad_k, grad_v)]
    grad_q.zero_()
    with torch.autocast(out.device.type, enabled=False):
        for block in blocks(Call(*arguments)):
            probabilities = block.probabilities(lse.mT[block.queries].T)
            upstream = heads_first(grad_out[block.queries]).masked_fill(block.blind, 0)
            grad_probabilities = upstream @ block.v.mT * block.kept
            # Under an LSE too large to count the keys, the probabilities sum to more than 1.
            shares = probabilities / probabilities.sum(-1, keepdim=True).clamp(min=1)
            grad_probabilities -= (shares * grad_probabilities).sum(-1, keepdim=True)
            if grad_lse is not None:
                grad_probabilities += grad_lse.mT[block.queries].T[..., None]
            grad_scores = (probabilities * grad_probabilities).masked_fill(probabilities == 0, 0)
            if grad_bias is not None:
                grad_bias[block.pairs] = grad_scores
            grad_products = (grad_scores * block.slope).masked_fill(probabilities == 0, 0)
            grad_q[block.queries] = (grad_products @ block.k).transpose(0, 1)
            terms = (grad_products.mT @ block.q, (probabilities * block.kept).mT @ upstream)
            for total, term in zip(sums, terms, strict=True):
                total[block.keys] += term.unflatten(0, (total.shape[-2], -1)).sum(1).transpose(0, 1)
    grad_k.copy_(sums[0])
    grad_v.copy_(sums[1])


def grad_sinks_by_row(sinks: Tensor, grad_out: Tensor, out: Tensor, lse: Tensor) -> Tensor:
    delta = (out.float() * grad_out.float().masked_fill(out == 0, 0)).sum(-1).mT
    return -sink_probabilities(sinks, lse) * delta
