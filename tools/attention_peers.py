"""Each library's call for an attention problem, or None where it has none."""

from collections.abc import Callable
from functools import partial
from importlib import import_module, util

import torch
from attention_problems import Data
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

import jitops

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]
_LARGEST_MASK = 1 << 30  # in elements


def ours(data: Data, deterministic: bool = False) -> Attend:
    problem = data.problem
    options = {
        "causal": problem.causal,
        "window_size": data.window,
        "logits_soft_cap": problem.soft_cap,
        "dropout_p": problem.dropout,
        "alibi_slopes": data.slopes,
        "deterministic": deterministic,
    }
    if problem.packed:
        return lambda *qkv: jitops.flash_attn_varlen_func(*qkv, *data.offsets, *data.longest, **options)
    return partial(jitops.flash_attn_func, bias=data.bias, **options)


def flash_attention_3(data: Data) -> Attend | None:
    """The fa3-fwd wheel, which is a third party's build of its forward."""
    problem = data.problem
    if (
        problem.backward
        or problem.dropout
        or problem.alibi
        or data.bias is not None
        or not util.find_spec("fa3_fwd_interface")
    ):
        return None
    # With 0 it splits the keys where it finds that faster.
    options = {
        "causal": problem.causal,
        "window_size": data.window,
        "softcap": problem.soft_cap,
        "num_splits": 0,
    }

    def attend(*qkv: Tensor) -> Tensor:
        interface = import_module("fa3_fwd_interface")
        if problem.packed:
            return interface.flash_attn_varlen_func(*qkv, *data.offsets, *data.longest, **options)
        return interface.flash_attn_func(*qkv, **options)

    return attend


def flash_attention_2(data: Data) -> Attend | None:
    """torch's copy, by the op beneath SDPA, which also takes packed sequences and windows."""
    problem = data.problem
    if problem.soft_cap or problem.alibi or data.bias is not None:
        return None
    offsets = data.offsets if problem.packed else (None, None)
    window = (
        dict(zip(("window_size_left", "window_size_right"), data.window, strict=True))
        if problem.window
        else {}
    )
    return lambda *qkv: torch.ops.aten._flash_attention_forward(
        *qkv, *offsets, *data.longest, problem.dropout, problem.causal, False, **window
    )[0]


def sdpa(backend: SDPBackend, data: Data) -> Attend | None:
    problem, (queries, keys) = data.problem, data.longest
    # torch's own causal mask is aligned to the top left, and a single query needs none.
    is_masked = (
        problem.window or problem.alibi or (problem.causal and (1 < queries < keys or data.bias is not None))
    )
    is_too_large = (
        is_masked
        and queries * keys * (problem.heads if problem.alibi or problem.biased else 1) > _LARGEST_MASK
    )
    # In a graph, that backward takes the host's seed of an eager forward for a device's, and faults.
    faults = backend == SDPBackend.EFFICIENT_ATTENTION and problem.dropout and problem.backward
    if problem.packed or problem.soft_cap or is_too_large or faults:
        return None
    mask = _whole_mask(data) if is_masked else data.bias

    def attend(*qkv: Tensor) -> Tensor:
        with sdpa_kernel(backend):
            return torch.nn.functional.scaled_dot_product_attention(
                *(tensor.transpose(1, 2) for tensor in qkv),
                attn_mask=mask,
                dropout_p=problem.dropout,
                is_causal=problem.causal and not is_masked and queries > 1,
                enable_gqa=problem.key_heads < problem.heads,
            ).transpose(1, 2)

    return attend


def _whole_mask(data: Data) -> Tensor:
    problem, (queries, keys), device = data.problem, data.longest, data.qkv[0].device
    behind = torch.arange(keys - queries, keys, device=device)[:, None] - torch.arange(keys, device=device)
    mask = torch.zeros(1, 1, queries, keys, device=device)
    if data.slopes is not None:
        mask = mask - data.slopes[:, None, None] * behind.abs()
    if data.bias is not None:
        mask = mask + data.bias
    if problem.causal:
        mask = mask.masked_fill((behind < 0) | (behind >= (problem.window or keys)), -torch.inf)
    return mask.to(problem.dtype)


def flex_attention(data: Data, compiled: bool = True) -> Attend | None:
    """Only for changes to the scores that the others lack, since each problem is a long compilation."""
    from torch.nn.attention import flex_attention as flex

    problem, (queries, keys) = data.problem, data.longest
    if not (problem.soft_cap or problem.alibi) or problem.packed or problem.dropout:
        return None

    bias = None if data.bias is None else data.bias.expand(len(problem.keys), problem.heads, queries, keys)

    def changed(score: Tensor, batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        if problem.soft_cap:
            score = problem.soft_cap * torch.tanh(score / problem.soft_cap)
        if data.slopes is not None:
            score = score - data.slopes[head] * (query + keys - queries - key).abs()
        return score if bias is None else score + bias[batch, head, query, key]

    def is_seen(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        behind = query + keys - queries - key
        return (behind >= 0) & (behind < (problem.window or keys))

    device = data.qkv[0].device
    blocks = flex.create_block_mask(is_seen, None, None, queries, keys, device) if problem.causal else None
    torch.compiler.reset()
    attend = torch.compile(flex.flex_attention, dynamic=False) if compiled else flex.flex_attention
    return lambda *qkv: attend(
        *(tensor.transpose(1, 2) for tensor in qkv),
        changed,
        blocks,
        enable_gqa=problem.key_heads < problem.heads,
    ).transpose(1, 2)


PEERS: dict[str, Callable[[Data], Attend | None]] = {
    "cuDNN": partial(sdpa, SDPBackend.CUDNN_ATTENTION),
    "FlashAttention-3": flash_attention_3,
    "FlashAttention-2": flash_attention_2,
    "memory-efficient": partial(sdpa, SDPBackend.EFFICIENT_ATTENTION),
    "FlexAttention": flex_attention,
}
