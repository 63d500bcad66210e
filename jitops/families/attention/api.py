"""Fused attention with AITER's signatures, and its backward as a function of its own."""

import numbers
from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from jitops.families.arguments import check_integer, given
from jitops.families.attention import inputs
from jitops.families.attention.backward import gradients
from jitops.families.attention.call import Call, for_ops, new_lse
from jitops.families.attention.forward import attention, attention_into, attention_with_lse
from jitops.families.attention.inputs import NO_WINDOW, usual
from jitops.families.attention.released import attention_backward, attention_forward, attention_forward_out  # noqa: F401

__all__ = ["flash_attn_backward", "flash_attn_func", "flash_attn_varlen_backward", "flash_attn_varlen_func"]

Alignment = Literal["bottom_right", "top_left"]
Window = Sequence[int] | Tensor
QKV = tuple[Tensor, Tensor, Tensor]
Offsets = tuple[Tensor | None, Tensor | None, Tensor | None, Tensor | None]

_NUMBERS = (float, int, torch.SymFloat, numbers.Real)


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = NO_WINDOW,
    bias: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = True,
    return_lse: bool = False,
    return_attn_probs: bool = False,
    how_v3_bf16_cvt: int = 1,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_kv: Tensor | None = None,
    sink_ptr: Tensor | None = None,
    num_splits: int = 0,
    *,
    logits_soft_cap: float = 0.0,
    out: Tensor | None = None,
    causal_align: Alignment = "bottom_right",
    dropout_seed: Tensor | None = None,
) -> Any:
    """Attention of q [B, Sq, H, Dq] over k [B, Sk, Hk, Dq] and v [B, Sk, Hk, Dv].

    Returns the [B, Sq, H, Dv] output, or with return_lse a tuple of that and the float32 [B, H, Sq] LSE.
    cu_seqlens_q and cu_seqlens_kv are running totals of the lengths in use: later rows are padding.
    """
    if how_v3_bf16_cvt != 1 or num_splits != 0:
        _check_hints(how_v3_bf16_cvt, num_splits)
    if sink_ptr is not None:
        sink_ptr = inputs.sinks(sink_ptr)
    scoring = usual(q, k, v, 4, softmax_scale, causal, window_size, causal_align)
    # The usual call is spelled out, here and below, since a helper would add a twentieth to its time.
    if scoring and bias is None and out is None and dropout_p == logits_soft_cap == return_attn_probs == 0:
        scale, left, right, top_left = scoring
        records = (q.requires_grad or k.requires_grad or v.requires_grad) and torch.is_grad_enabled()
        results = (attention_with_lse if records or return_lse else attention)(
            q, k, v, cu_seqlens_q, None, cu_seqlens_kv, None, None, None, alibi_slopes, dropout_seed,
            sink_ptr, scale, left, right, top_left, 0.0, 0.0, deterministic, num_splits,
        )  # fmt: skip
        return results[0] if records and not return_lse else results
    call = _call(
        4,
        (q, k, v),
        (cu_seqlens_q, cu_seqlens_kv, None, None),
        _batch_bias(bias),
        alibi_slopes,
        inputs.seed(q, dropout_p, dropout_seed),
        softmax_scale,
        inputs.mask(causal, window_size, causal_align),
        logits_soft_cap,
        dropout_p,
        deterministic,
    )
    results = _forward(call, sink_ptr, num_splits, q, v, out)
    return _returned(*results, return_lse, _dropout_bytes(call, k.shape[1]) if return_attn_probs else None)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    min_seqlen_q: int = 0,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    logits_soft_cap: float = 0.0,
    causal: bool = False,
    window_size: Window = NO_WINDOW,
    bias: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_lse: bool = False,
    return_attn_probs: bool = False,
    how_v3_bf16_cvt: int = 1,
    block_table: Tensor | None = None,
    out: Tensor | None = None,
    cu_seqlens_q_padded: Tensor | None = None,
    cu_seqlens_k_padded: Tensor | None = None,
    sink_ptr: Tensor | None = None,
    *,
    num_splits: int = 0,
    causal_align: Alignment = "bottom_right",
    dropout_seed: Tensor | None = None,
) -> Any:
    """Attention within each of the sequences packed in q [total_q, H, Dq], k and v [total_k, Hk, D].

    Returns the [total_q, H, Dv] output, or with return_lse a tuple of that and the float32 [H, total_q] LSE.
    cu_seqlens_* are running totals of the lengths. The padded ones, if given, say where each sequence starts.
    With block_table, k and v are [blocks, page, Hk, D].
    """
    if how_v3_bf16_cvt != 1 or num_splits != 0:
        _check_hints(how_v3_bf16_cvt, num_splits)
    if sink_ptr is not None:
        sink_ptr = inputs.sinks(sink_ptr)
    if block_table is not None:
        out, lse = _paged(
            q, k, v, sink_ptr, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, block_table,
            softmax_scale=softmax_scale, mask=inputs.mask(causal, window_size, causal_align),
            logits_soft_cap=logits_soft_cap, alibi_slopes=alibi_slopes, num_splits=num_splits, out=out,
            return_lse=return_lse, dropout_p=dropout_p, bias=bias, cu_seqlens_q_padded=cu_seqlens_q_padded,
            cu_seqlens_k_padded=cu_seqlens_k_padded,
        )  # fmt: skip
        return _returned(out, lse, return_lse, q.new_empty(0) if return_attn_probs else None)
    scoring = usual(q, k, v, 3, softmax_scale, causal, window_size, causal_align)
    if scoring and bias is None and out is None and dropout_p == logits_soft_cap == return_attn_probs == 0:
        scale, left, right, top_left = scoring
        records = (q.requires_grad or k.requires_grad or v.requires_grad) and torch.is_grad_enabled()
        results = (attention_with_lse if records or return_lse else attention)(
            q, k, v, cu_seqlens_q, cu_seqlens_k, None, cu_seqlens_q_padded, cu_seqlens_k_padded, None,
            alibi_slopes, dropout_seed, sink_ptr, scale, left, right, top_left, 0.0, 0.0, deterministic,
            num_splits,
        )  # fmt: skip
        return results[0] if records and not return_lse else results
    offsets = (cu_seqlens_q, cu_seqlens_k, cu_seqlens_q_padded, cu_seqlens_k_padded)
    call = _call(
        3,
        (q, k, v),
        offsets,
        _packed_bias(bias, q, offsets, max_seqlen_q, max_seqlen_k)[0],
        alibi_slopes,
        inputs.seed(q, dropout_p, dropout_seed),
        softmax_scale,
        inputs.mask(causal, window_size, causal_align),
        logits_soft_cap,
        dropout_p,
        deterministic,
    )
    results = _forward(call, sink_ptr, num_splits, q, v, out)
    return _returned(*results, return_lse, _dropout_bytes(call, max_seqlen_k) if return_attn_probs else None)


def flash_attn_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    *,
    dq: Tensor | None = None,
    dk: Tensor | None = None,
    dv: Tensor | None = None,
    dbias: Tensor | None = None,
    dsink: Tensor | None = None,
    dlse: Tensor | None = None,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    logits_soft_cap: float = 0.0,
    causal: bool = False,
    window_size: Window = NO_WINDOW,
    bias: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = True,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_kv: Tensor | None = None,
    sink_ptr: Tensor | None = None,
    causal_align: Alignment = "bottom_right",
    dropout_seed: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients (dq, dk, dv) of a flash_attn_func with these options, which gave out and softmax_lse.

    It writes those of dq, dk, dv, dbias and dsink that are given. dlse is the gradient of softmax_lse.
    """
    call = _call(
        4,
        (q, k, v),
        (cu_seqlens_q, cu_seqlens_kv, None, None),
        _batch_bias(bias),
        alibi_slopes,
        dropout_seed,
        softmax_scale,
        inputs.mask(causal, window_size, causal_align),
        logits_soft_cap,
        dropout_p,
        deterministic,
    )
    return _backward(
        call, (q, k, v), out, softmax_lse, dout, dlse, (dq, dk, dv), dbias, bias, None, dsink, sink_ptr
    )


def flash_attn_varlen_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    *,
    dq: Tensor | None = None,
    dk: Tensor | None = None,
    dv: Tensor | None = None,
    dbias: Tensor | None = None,
    dsink: Tensor | None = None,
    dlse: Tensor | None = None,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    logits_soft_cap: float = 0.0,
    causal: bool = False,
    window_size: Window = NO_WINDOW,
    bias: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    cu_seqlens_q_padded: Tensor | None = None,
    cu_seqlens_k_padded: Tensor | None = None,
    sink_ptr: Tensor | None = None,
    causal_align: Alignment = "bottom_right",
    dropout_seed: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """As flash_attn_backward, for flash_attn_varlen_func."""
    offsets = (cu_seqlens_q, cu_seqlens_k, cu_seqlens_q_padded, cu_seqlens_k_padded)
    by_sequence, bias_rows = _packed_bias(bias, q, offsets, max_seqlen_q, max_seqlen_k)
    call = _call(
        3,
        (q, k, v),
        offsets,
        by_sequence,
        alibi_slopes,
        dropout_seed,
        softmax_scale,
        inputs.mask(causal, window_size, causal_align),
        logits_soft_cap,
        dropout_p,
        deterministic,
    )
    return _backward(
        call, (q, k, v), out, softmax_lse, dout, dlse, (dq, dk, dv), dbias, bias, bias_rows, dsink, sink_ptr
    )


class _WithoutGradient(torch.autograd.Function):
    """Passes on a result, and refuses the gradient that its inputs ask for only if a backward comes."""

    @staticmethod
    def forward(context: Any, result: Tensor, *_: Tensor) -> Tensor:
        return result.view_as(result)

    @staticmethod
    def backward(context: Any, *_: Tensor) -> None:
        raise NotImplementedError("attention with a block_table has no gradient")


def _paged(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, *others: Any, **options: Any) -> Any:
    from jitops.families.attention.paged.varlen import paged_varlen

    wanting = [x for x in (q, k, v, sinks) if isinstance(x, Tensor) and x.requires_grad]
    if (
        wanting and torch.is_grad_enabled() and not torch.compiler.is_compiling()
    ):  # as in flash-attention's tests
        with torch.no_grad():
            results = _paged(q, k, v, sinks, *others, **options)
        refusing: Any = _WithoutGradient.apply
        return [None if x is None else refusing(x, *wanting) for x in results]
    results = paged_varlen(q, k, v, *others, sink_ptr=sinks, **options)
    return results if options["return_lse"] else (results, None)


def _dropout_bytes(call: Call, longest_k: int) -> Tensor:
    from jitops.families.attention import probabilities

    return probabilities.dropout_bytes(call, longest_k)


def _returned(out: Tensor, lse: Tensor, return_lse: bool, dropped: Tensor | None) -> Any:
    if dropped is None:
        return (out, lse) if return_lse else out
    return (out, lse, dropped) if return_lse else (out, dropped)


def _check_hints(rounding: int, splits: int) -> None:
    if rounding not in (0, 1, 2):
        raise ValueError(f"how_v3_bf16_cvt must be 0, 1 or 2, not {rounding!r}")
    if type(splits) is not int:
        check_integer("num_splits", splits)
    if splits < 0:
        raise ValueError(f"num_splits must be 0 or more, not {splits}")


def _batch_bias(bias: Tensor | None) -> Tensor | None:
    if bias is None or isinstance(bias, inputs.NoBias):
        return None
    if given("bias", bias).ndim >= 4:
        return bias
    return bias.view(*[1] * (4 - bias.ndim), *bias.shape)


def _packed_bias(
    bias: Tensor | None, q: Tensor, offsets: Offsets, longest_q: int, longest_k: int
) -> tuple[Tensor | None, Tensor | None]:
    """The bias with a batch entry for each sequence, as the kernels take it, and the rows gathered."""
    if bias is None:
        return None, None
    for name, longest in (("max_seqlen_q", longest_q), ("max_seqlen_k", longest_k)):
        if not isinstance(longest, Tensor):
            check_integer(name, longest)
    shape, total = given("bias", bias).shape, given("q", q).shape[0]
    has_rows = (bias.ndim == 2 and shape[0] == total) or (bias.ndim == 4 and shape[2] >= longest_q)
    if not has_rows or shape[-1] < longest_k:
        raise ValueError(
            f"bias has shape {list(shape)}, but must be [total_q, max_seqlen_k] = [{total}, {longest_k}] or "
            f"[B or 1, H or 1, max_seqlen_q, max_seqlen_k] = [..., {longest_q}, {longest_k}]"
        )
    if bias.ndim == 4:
        return bias, None
    starts = given("cu_seqlens_q", offsets[0] if offsets[2] is None else offsets[2]).flatten()[:-1]
    steps = torch.arange(max(min(longest_q, total), 0), device=starts.device)
    rows = (starts[:, None, None].long() + steps).clamp(0, total - 1)
    return bias[rows], rows


def _call(
    ndim: int,
    qkv: QKV,
    offsets: Offsets,
    bias: Tensor | None,
    slopes: Tensor | None,
    seed: Tensor | None,
    scale: float | None,
    mask: tuple[int, int, bool],
    soft_cap: float,
    dropout: float,
    deterministic: bool,
) -> Call:
    q, k, v = inputs.rows("q", qkv[0], ndim), inputs.rows("k", qkv[1], ndim), inputs.rows("v", qkv[2], ndim)
    head_qk = q.shape[-1]
    if scale is None:
        scale = max(head_qk, 1) ** -0.5
    q, k, v = inputs.for_kernels(q, k, v, head_qk)
    if bias is not None and bias.dtype != q.dtype:
        bias = inputs.autocast(bias, torch.float32)
    # Before the table looks at these.
    for name, number in (("softmax_scale", scale), ("logits_soft_cap", soft_cap), ("dropout_p", dropout)):
        if not isinstance(number, _NUMBERS):
            raise TypeError(f"{name} must be a number, not {type(number)}")
    return Call(q, k, v, *offsets, bias, slopes, seed, scale, *mask, soft_cap, dropout, deterministic)


def _check_output(name: str, tensor: Tensor, like: Tensor, shape: Sequence[int], cast: Tensor) -> None:
    """For a tensor that torch may write, which would broadcast and convert where the exports refuse.

    It may have the dtype of `like`, an input, or that of `cast`, which autocast made of that.
    """
    inputs.check_shape(name, tensor, shape)
    if tensor.dtype not in (like.dtype, cast.dtype):
        raise TypeError(f"{name} must be {like.dtype}, not {tensor.dtype}")
    if tensor.device != like.device:
        raise ValueError(f"{name} is on {tensor.device}, but must be on {like.device}")


def _forward(
    call: Call, sinks: Tensor | None, splits: int, q: Tensor, v: Tensor, out: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The output and the LSE. q and v are as the caller gave them."""
    if out is not None:
        _check_output("out", out, q, (*q.shape[:-1], v.shape[-1]), call.q)
        if _can_write(out, call, sinks):
            attention_into(out, lse := new_lse(call.q), *for_ops(call, sinks, splits))
            return out, lse
    result, lse = attention_with_lse(*for_ops(call, sinks, splits))
    if call.v is not v:
        result = inputs.unpadded(result, v.shape[-1])
    return result if out is None else out.copy_(result), lse


def _can_write(out: Tensor, call: Call, sinks: Tensor | None) -> bool:
    """Whether the kernels can write the caller's own tensor."""
    tensors = (out, call.q, call.k, call.v, call.bias, call.slopes, sinks)
    recording = torch.is_grad_enabled() and any(getattr(tensor, "requires_grad", False) for tensor in tensors)
    return not recording and out.stride(-1) == 1 and _is_like(out, call.v)


def _is_like(tensor: Tensor, other: Tensor) -> bool:
    return tensor.dtype == other.dtype and tensor.shape[-1] == other.shape[-1]


def _upstream(name: str, tensor: Tensor, call: Call, v: Tensor) -> Tensor:
    """The output or its gradient, as the kernels take it."""
    tensor = inputs.rows(name, tensor, call.q.ndim)
    if tensor.dtype != call.q.dtype:
        tensor = inputs.autocast(tensor, call.q.dtype)
    if call.v is v:
        return tensor
    inputs.check_shape(name, tensor, (*call.q.shape[:-1], v.shape[-1]))
    return inputs.padded(tensor)


def _gradient(written: Tensor, like: Tensor, taken: Tensor, into: Tensor | None) -> Tensor:
    if into is None:
        return written if taken is like else inputs.unpadded(written, like.shape[-1]).to(like.dtype)
    return into if into is written else into.copy_(written[..., : like.shape[-1]])


def _backward(
    call: Call,
    qkv: QKV,
    out: Tensor,
    lse: Tensor,
    grad_out: Tensor,
    grad_lse: Tensor | None,
    into: tuple[Tensor | None, Tensor | None, Tensor | None],
    dbias: Tensor | None,
    bias: Tensor | None,
    bias_rows: Tensor | None,
    dsink: Tensor | None,
    sinks: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor]:
    if dsink is not None:
        if sinks is None:
            raise ValueError("dsink is given, but sink_ptr is not")
        _check_output("dsink", dsink, given("sink_ptr", sinks), sinks.shape, sinks)
    if dbias is not None and bias is None:
        raise ValueError("dbias is given, but bias is not")
    taken = (call.q, call.k, call.v)
    for name, tensor, like, cast in zip(("dq", "dk", "dv"), into, qkv, taken, strict=True):
        if tensor is not None:
            _check_output(name, tensor, like, like.shape, cast)
    if dbias is not None and bias is not None:
        _check_output("dbias", dbias, bias, bias.shape, bias)
        if call.query_offsets is not None:
            given("cu_seqlens_q", call.query_offsets)
    # The export does not see a dk and dv that are written by a copy.
    if into[1] is not None and into[1] is into[2] and into[1].numel():
        raise ValueError("dk overlaps dv")
    out, grad_out = _upstream("out", out, call, qkv[2]), _upstream("dout", grad_out, call, qkv[2])
    direct = [
        x if x is not None and _is_like(x, like) and x.stride(-1) == 1 else None
        for x, like in zip(into, taken, strict=True)
    ]
    *written, grad_bias, grad_sinks = gradients(
        for_ops(call, inputs.sinks(sinks)),
        out,
        lse,
        grad_out,
        grad_lse,
        dbias is not None,
        dsink is not None,
        direct,
    )
    if dsink is not None and grad_sinks is not None:
        dsink.copy_(grad_sinks)
    dq, dk, dv = map(_gradient, written, qkv, taken, into)
    if dbias is not None and grad_bias is not None:
        if bias_rows is not None:
            grad_bias = grad_bias.new_zeros(dbias.shape).index_add_(
                0, bias_rows.flatten(), grad_bias.flatten(0, 2)
            )
        dbias.copy_(grad_bias.view(dbias.shape))
    return dq, dk, dv
