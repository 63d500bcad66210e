"""The three torch ops of version 0.1, which saved graphs hold. Each only calls one of today's ops.

They are composite, so autograd and tracers see through them, and they take little time to register.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from jitops.families.attention.backward import attention_backward_into
from jitops.families.attention.call import Call, batch_of, for_ops, new_lse
from jitops.families.attention.forward import attention_into, attention_with_lse
from jitops.families.attention.modules import padded_sizes

_LIBRARY = torch.library.Library("jitops", "FRAGMENT")
_CALL = (
    "Tensor q, Tensor k, Tensor v, Tensor? query_offsets, Tensor? key_offsets, Tensor? query_starts, "
    "Tensor? key_starts, Tensor? bias, Tensor? slopes, Tensor? seed, float scale, SymInt left, SymInt right, "
    "bool top_left, float soft_cap, float dropout, bool deterministic"
)
_TILE_ROWS = 128


def _registered(leading: str, results: str) -> Callable[[Callable[..., Any]], Any]:
    def register(kernel: Callable[..., Any]) -> Any:
        name = kernel.__name__
        _LIBRARY.define(f"{name}({leading}{_CALL}) -> ({results})", tags=(torch.Tag.pt2_compliant_tag,))
        _LIBRARY.impl(name, kernel, "CompositeImplicitAutograd")
        vars(kernel)["overload"] = getattr(torch.ops.jitops, name).default
        return kernel

    return register


def _offset_words(q: Tensor, query_offsets: Tensor | None, bias: Tensor | None) -> int:
    return 2 * (batch_of(q, query_offsets) + 1) if bias is not None and q.ndim == 3 else 0


def new_lse_and_scratch(
    q: Tensor, query_offsets: Tensor | None, bias: Tensor | None
) -> tuple[Tensor, Tensor]:
    return new_lse(q), _forward_scratch(q, query_offsets, bias)


def _forward_scratch(q: Tensor, query_offsets: Tensor | None, bias: Tensor | None) -> Tensor:
    return q.new_empty(1 + _offset_words(q, query_offsets, bias), dtype=torch.int32)


@_registered("", "Tensor, Tensor, Tensor")
def attention_forward(*arguments: Any, **keywords: Any) -> tuple[Tensor, Tensor, Tensor]:
    """The output and the LSE of a Call, and scratch memory that nothing uses."""
    call = Call(*arguments, **keywords)
    return *attention_with_lse(*for_ops(call)), _forward_scratch(call.q, call.query_offsets, call.bias)


@_registered("Tensor(a0!) out, Tensor(a1!) lse, Tensor(a2!) scratch, ", "")
def attention_forward_out(
    out: Tensor, lse: Tensor, scratch: Tensor, *arguments: Any, **keywords: Any
) -> None:
    call = Call(*arguments, **keywords)
    if scratch.numel() < (words := 1 + _offset_words(call.q, call.query_offsets, call.bias)):
        raise ValueError(f"scratch must be a vector of {words} elements or more")
    attention_into(out, lse, *for_ops(call))


@_registered(
    "Tensor(a0!) grad_q, Tensor(a1!) grad_k, Tensor(a2!) grad_v, Tensor(a3!)? grad_bias, Tensor grad_out, "
    "Tensor? grad_lse, Tensor out, Tensor lse, ",
    "Tensor",
)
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
    **keywords: Any,
) -> Tensor:
    """Writes the gradients of a Call, and returns scratch memory that nothing uses.

    grad_k and grad_v may have several heads for each of k's: the parts from equal shares of its query heads.
    """
    call = Call(*arguments, **keywords)
    q, k, v, *others = for_ops(call)
    if grad_k.ndim == k.ndim == v.ndim > 2 and 0 < k.shape[-2] < grad_k.shape[-2]:
        parts = grad_k.shape[-2] // k.shape[-2]
        if q.shape[-2] % (parts * k.shape[-2]) == 0:
            k, v = k.repeat_interleave(parts, -2), v.repeat_interleave(parts, -2)
    attention_backward_into(
        grad_q, grad_k, grad_v, grad_bias, None, grad_out, grad_lse, out, lse, q, k, v, *others
    )
    batch, rows = batch_of(q, call.query_offsets), q.shape[-3]
    tiles = rows // _TILE_ROWS + batch if q.ndim == 3 else (rows + _TILE_ROWS - 1) // _TILE_ROWS * batch
    floats = (padded_sizes(q.shape[-1], v.shape[-1])[0] + 3) * _TILE_ROWS * tiles * q.shape[-2]
    return grad_q.new_empty(4 + floats + _offset_words(q, call.query_offsets, call.bias), dtype=torch.float32)
