"""The steps of masks.py that autograd or torch.compile must take as a whole."""

from typing import Any

import torch
from torch import Tensor

from jitops import flash_attn
from jitops.families.attention.api import flash_attn_varlen_backward, flash_attn_varlen_func
from jitops.families.attention.call import new_lse, new_rows

# For the ops that read a number on the host. An older torch captures no graph that has a host tensor.
_UNCAPTURABLE: Any = {"tags": (torch.Tag.cudagraph_unsafe,)} if hasattr(torch.Tag, "cudagraph_unsafe") else {}


def order_of(kept: Tensor) -> Tensor:
    """[2, B * S]: the rows in an order with each batch entry's kept ones first, and the way back from it."""
    rows = torch.arange(kept.numel(), device=kept.device)
    own, before = rows.view(kept.shape), kept.cumsum(1)
    places = torch.where(kept, own[:, :1] + before - 1, own + before[:, -1:] - before).flatten()
    return torch.stack([rows.scatter(0, places, rows), places])


def _take(tensor: Tensor, rows: Tensor) -> Tensor:
    return tensor.flatten(0, 1).index_select(0, rows).view(tensor.shape)


class _Permutation(torch.autograd.Function):
    """torch's own backward of index_select would add with atomics."""

    @staticmethod
    def forward(context: Any, tensor: Tensor, there: Tensor, back: Tensor) -> Tensor:
        context.save_for_backward(back)
        return _take(tensor, there)

    @staticmethod
    def backward(context: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return _take(grad, *context.saved_tensors), None, None


def reordered(tensor: Tensor, order: Tensor | None, back: bool = False) -> Tensor:
    if order is None:
        return tensor
    if not tensor.requires_grad:
        return _take(tensor, order[int(back)])
    result: Tensor = _Permutation.apply(tensor, order[int(back)], order[1 - back])  # type: ignore[no-untyped-call]
    return result


def page_table(positions: Tensor, key_heads: int) -> Tensor:
    """For _as_pages, from each sequence's [B, S] positions."""
    batch, rows = positions.shape
    entries = torch.arange(batch, dtype=torch.int32, device=positions.device)
    return positions.add(entries[:, None], alpha=key_heads * rows)


def _as_pages(cache: Tensor) -> Tensor:
    """[pages, 1, Hk, D] of a [B, S, Hk, D] that lies heads first. Only a first head's rows are true pages."""
    batch, rows, heads, width = cache.shape
    if cache.stride() != (heads * rows * width, width, rows * width, 1):
        cache = cache.transpose(1, 2).contiguous()
    return cache.as_strided(
        (((batch - 1) * heads + 1) * rows, 1, heads, width), (width, width, rows * width, 1)
    )


def attend_one_query(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    lengths: Tensor,
    table: Tensor | None,
    sinks: Tensor | None,
    scale: float | None,
    soft_cap: float,
) -> Tensor:
    if table is not None:
        k, v = _as_pages(k), _as_pages(v)
    out: Any = flash_attn.flash_attn_with_kvcache(
        q, k, v, cache_seqlens=lengths, block_table=table, softmax_scale=scale, softcap=soft_cap, s_aux=sinks
    )
    return out.contiguous()  # type: ignore[no-any-return]


# A compiler may lay the cache out anew, which as_strided would not follow.
attention_step = torch.library.custom_op("jitops::attention_step", attend_one_query, mutates_args=())
attention_step.register_fake(lambda q, k, v, *_: new_rows(q, v.shape[-1]))


@torch.library.custom_op("jitops::packed_offsets", mutates_args=(), **_UNCAPTURABLE)
def packed_offsets(starts: Tensor, looks_ahead: Tensor) -> tuple[Tensor, Tensor]:
    """The sequences' offsets, in a tensor whose size does not depend on their number, and that number.

    The kernels' grids and scratch memory grow with the number, so this waits for it.
    """
    counts = starts.flatten().cumsum(0)
    count, is_unknown = torch.stack([counts[-1], looks_ahead.long()]).tolist()
    if is_unknown:
        raise NotImplementedError(
            "some tokens attend to later ones: give this compiled model an attention_mask, even of all ones"
        )
    ranks = torch.arange(counts.numel() + 1, device=counts.device)
    return torch.searchsorted(counts, ranks, right=True, out_int32=True), torch.tensor(count, device="cpu")


@packed_offsets.register_fake
def _(starts: Tensor, looks_ahead: Tensor) -> tuple[Tensor, Tensor]:
    offsets = starts.new_empty(starts.numel() + 1, dtype=torch.int32)
    return offsets, torch.empty((), dtype=torch.int64, device="cpu")


def _varlen_options(
    sinks: Tensor | None,
    offsets: Tensor,
    count: Tensor,
    seed: Tensor | None,
    scale: float | None,
    left: int,
    right: int,
    soft_cap: float,
    dropout: float,
) -> dict[str, Any]:
    return {
        **dict.fromkeys(("cu_seqlens_q", "cu_seqlens_k"), offsets[: int(count) + 1]),
        **dict.fromkeys(("max_seqlen_q", "max_seqlen_k"), offsets.numel() - 1),
        "sink_ptr": sinks,
        "dropout_seed": seed,
        "softmax_scale": scale,
        "window_size": (left, right),
        "logits_soft_cap": soft_cap,
        "dropout_p": dropout,
    }


_PACKED = (
    "Tensor q, Tensor k, Tensor v, Tensor? sinks, Tensor offsets, Tensor count, Tensor? seed, float? scale, "
    "SymInt left, SymInt right, float soft_cap, float dropout"
)


@torch.library.custom_op(
    "jitops::packed_attention", mutates_args=(), schema=f"({_PACKED}) -> (Tensor, Tensor)", **_UNCAPTURABLE
)
def packed_attention(q: Tensor, k: Tensor, v: Tensor, *others: Any) -> Any:
    return flash_attn_varlen_func(q, k, v, return_lse=True, **_varlen_options(*others))


packed_attention.register_fake(lambda q, k, v, *_: (new_rows(q, v.shape[-1]), new_lse(q)))


@torch.library.custom_op(
    "jitops::packed_attention_backward",
    mutates_args=(),
    schema=f"(Tensor grad_out, Tensor out, Tensor lse, {_PACKED}) -> Tensor[]",
    **_UNCAPTURABLE,
)
def packed_attention_backward(
    grad_out: Tensor, out: Tensor, lse: Tensor, q: Tensor, k: Tensor, v: Tensor, *others: Any
) -> list[Tensor]:
    """The gradients of q, k, v and any sinks."""
    gradients = _new_gradients(q, k, v, others[0])
    into = dict(zip(("dq", "dk", "dv", "dsink"), gradients, strict=False))
    flash_attn_varlen_backward(grad_out, q, k, v, out, lse, **into, **_varlen_options(*others))  # type: ignore[arg-type]
    return gradients


def _new_gradients(*tensors: Tensor | None) -> list[Tensor]:
    return [tensor.new_empty(tensor.shape) for tensor in tensors if tensor is not None]


packed_attention_backward.register_fake(lambda grad_out, out, lse, *others: _new_gradients(*others[:4]))


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*output, *inputs[:7])
    ctx.numbers = inputs[7:]
    ctx.mark_non_differentiable(output[1])


def _differentiate(ctx: Any, grad_out: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    gradients = packed_attention_backward(grad_out, *ctx.saved_tensors, *ctx.numbers)
    return *gradients, *[None] * (len(ctx.needs_input_grad) - len(gradients))


packed_attention.register_autograd(_differentiate, setup_context=_save)
