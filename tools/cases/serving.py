"""Attention over a cache, whose pages are shuffled. FlashInfer plans on the host, outside the timing."""

import itertools
from collections.abc import Callable, Sequence
from functools import cache
from importlib import import_module, util
from typing import Any

import torch
from kernel_timing import Case
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

import jitops
from cases import Function, normal, over
from jitops.families.attention.paged import tables

_HEAD, _PAGE, _LATENT, _ROTATED = 128, 16, 512, 64
_FP8 = torch.float8_e4m3fn


def _integers(values: Sequence[int]) -> Tensor:
    return torch.tensor(values, dtype=torch.int32, device="cuda")


def _totals(counts: Sequence[int]) -> Tensor:
    return _integers([0, *itertools.accumulate(counts)])


def _describe(lengths: Sequence[int]) -> str:
    return " + ".join(f"{len(list(same))} x {length}" for length, same in itertools.groupby(lengths))


def _planned(name: str, plan: Callable[[Any, Tensor], Any], run: Function) -> dict[str, Function]:
    """plan(flashinfer, workspace) gives the wrapper that run() takes ahead of the inputs."""
    if not util.find_spec("flashinfer"):
        return {}
    wrapper = cache(
        lambda: plan(import_module("flashinfer"), torch.zeros(512 << 20, dtype=torch.uint8, device="cuda"))
    )
    return {name: lambda *inputs: run(wrapper(), *inputs)}


def _also_portable(function: Function) -> dict[str, Function]:
    def portable(*inputs: Tensor) -> Any:
        with tables.watching("portable"):
            return function(*inputs)

    return {"jitops": function, "jitops portable": portable}


class _Pages:
    """A cache in vLLM's layout, [blocks, Hk, page, 2 D], and where the sequences lie in it."""

    def __init__(self, lengths: Sequence[int], key_heads: int, dtype: torch.dtype, head: int) -> None:
        counts = [-(-length // _PAGE) for length in lengths]
        self.indices = torch.randperm(sum(counts), device="cuda").int()
        self.table = torch.nn.utils.rnn.pad_sequence(list(self.indices.split(counts)), batch_first=True)
        self.for_flashinfer = _totals(counts), self.indices, _integers([(n - 1) % _PAGE + 1 for n in lengths])
        self.shape, self.dtype = (sum(counts), key_heads, _PAGE, 2 * head), dtype
        self.bytes = sum(lengths) * key_heads * 2 * head * dtype.itemsize

    def new_cache(self) -> tuple[Tensor, ...]:
        return normal(*self.shape).to(self.dtype).transpose(1, 2).chunk(2, -1)


def _unified(queries: Sequence[int], lengths: Sequence[int], pages: _Pages) -> Function:
    offsets, used = _totals(queries), _integers(lengths)
    scale = torch.ones(1, device="cuda") if pages.dtype is _FP8 else None
    return lambda q, k, v: jitops.unified_attention(
        q, k, v, torch.empty_like(q), offsets, max(queries), used, max(lengths), q.shape[-1] ** -0.5, True,
        (-1, -1), pages.table, 0.0, None, scale, scale,
    )  # fmt: skip


def _decode(lengths: list[int], heads: int, key_heads: int, dtype: torch.dtype, head: int = _HEAD) -> Case:
    pages = _Pages(lengths, key_heads, dtype, head)

    def plan(flashinfer: Any, workspace: Tensor) -> Any:
        wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(workspace, "NHD", use_tensor_cores=True)
        wrapper.plan(
            *pages.for_flashinfer,
            heads,
            key_heads,
            head,
            _PAGE,
            q_data_type=torch.bfloat16,
            kv_data_type=dtype,
        )
        return wrapper

    # It compiles for most of a minute for each head size.
    peer = (
        _planned("FlashInfer", plan, lambda wrapper, q, k, v: wrapper.run(q, (k, v))) if head == _HEAD else {}
    )
    return Case(
        f"{'fp8' if dtype is _FP8 else 'bf16'} {_describe(lengths)} ({heads}/{key_heads} of {head})",
        pages.bytes,
        lambda: (normal(len(lengths), heads, head), *pages.new_cache()),
        {"jitops": _unified([1] * len(lengths), lengths, pages), **peer},
    )


def _cudnn(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        return torch.nn.functional.scaled_dot_product_attention(
            q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), enable_gqa=True
        )


def _dense(batch: int, keys: int, heads: int, key_heads: int, queries: int = 1) -> Case:
    shape = (batch, keys, key_heads, _HEAD)
    return Case(
        f"dense {batch} x {queries} over {keys} ({heads}/{key_heads})",
        batch * keys * key_heads * _HEAD * 4,
        lambda: (normal(batch, queries, heads, _HEAD), normal(*shape), normal(*shape)),
        {
            "jitops": jitops.flash_attn_func,
            "jitops unsplit": lambda *qkv: jitops.flash_attn_func(*qkv, num_splits=1),
            "cuDNN": _cudnn,
        },
    )


def _prefill(
    batch: int, length: int, heads: int, key_heads: int, dtype: torch.dtype, head: int = _HEAD
) -> Case:
    pages = _Pages([length] * batch, key_heads, dtype, head)
    paged = _unified([length] * batch, [length] * batch, pages)

    def make_inputs() -> tuple[Tensor, ...]:
        dense = (normal(batch, length, key_heads, head) for _ in "kv")
        return normal(batch, length, heads, head), *pages.new_cache(), *dense

    return Case(
        f"{'fp8' if dtype is _FP8 else 'bf16'} prefill {batch} x {length} ({heads}/{key_heads} of {head})",
        pages.bytes + batch * length * heads * head * 4,
        make_inputs,
        {
            **_also_portable(lambda q, k, v, *_: paged(q.flatten(0, 1), k, v)),
            "our dense": lambda q, _k, _v, k, v: jitops.flash_attn_func(q, k, v, causal=True),
        },
        least_calls=12,
    )


def _mixed(queries: list[int], lengths: list[int], heads: int, key_heads: int) -> Case:
    pages = _Pages(lengths, key_heads, torch.bfloat16, _HEAD)

    def plan(flashinfer: Any, workspace: Tensor) -> Any:
        wrapper = flashinfer.BatchPrefillWithPagedKVCacheWrapper(workspace, "NHD", backend="fa2")
        wrapper.plan(
            _totals(queries),
            *pages.for_flashinfer,
            heads,
            key_heads,
            _HEAD,
            _PAGE,
            causal=True,
            q_data_type=torch.bfloat16,
        )
        return wrapper

    return Case(
        f"{_describe(queries)} over {_describe(lengths)}",
        pages.bytes,
        lambda: (normal(sum(queries), heads, _HEAD), *pages.new_cache()),
        {
            "jitops": _unified(queries, lengths, pages),
            # The backend of its decode. Its other one takes minutes more to compile.
            **_planned("FlashInfer's fa2", plan, lambda wrapper, q, k, v: wrapper.run(q, (k, v))),
        },
    )


def _latent(lengths: list[int], heads: int, run: int = 64, dtype: torch.dtype = torch.bfloat16) -> Case:
    """The tokens are shuffled in runs, which are FlashInfer's pages."""
    batch, width, scale = len(lengths), _LATENT + _ROTATED, 192**-0.5
    pages = torch.randperm(sum(lengths) // run, device="cuda").int()
    tokens = (pages[:, None] * run + _integers(range(run))).flatten()
    queries, keys, ones = _totals([1] * batch), _totals(lengths), _integers([1] * batch)

    def ours(q: Tensor, kv: Tensor) -> Tensor:
        out = q.new_empty(batch, heads, _LATENT)
        jitops.mla.mla_decode_fwd(q, kv, out, queries, keys, tokens, ones, 1, sm_scale=scale)
        return out

    def plan(flashinfer: Any, workspace: Tensor) -> Any:
        wrapper = flashinfer.mla.BatchMLAPagedAttentionWrapper(workspace)
        sizes = heads, _LATENT, _ROTATED, run
        wrapper.plan(queries, keys // run, pages, _integers(lengths), *sizes, False, scale, dtype, dtype)
        return wrapper

    def theirs(wrapper: Any, q: Tensor, kv: Tensor) -> Any:
        return wrapper.run(*q.split(_LATENT, -1), *kv.view(-1, run, width).split(_LATENT, -1))

    return Case(
        f"{'fp8' if dtype is _FP8 else 'bf16'} MLA {_describe(lengths)} ({heads}), runs of {run}",
        sum(lengths) * width * dtype.itemsize,
        lambda: (normal(batch, heads, width), normal(sum(lengths), 1, 1, width).to(dtype)),
        {**_also_portable(ours), **({} if dtype is _FP8 else _planned("FlashInfer", plan, theirs))},
    )


_DECODES = [(1, 32768, 32, 8), (8, 8192, 32, 8), (64, 4096, 32, 8), (256, 1024, 64, 8)]


def _decodes(dtype: torch.dtype) -> list[Any]:
    return [
        *(([keys] * batch, heads, key_heads, dtype) for batch, keys, heads, key_heads in _DECODES),
        ([65536] + [200] * 255, 32, 8, dtype),
        ([1024], 32, 8, dtype),
        ([32768], 8, 1, dtype),
        ([2048] * 32, 32, 32, dtype),
        ([4096] * 32, 64, 8, dtype, 64),
        ([4096] * 32, 16, 8, dtype, 256),
    ]


GROUPS = {
    "decode": over(_decodes(torch.bfloat16), _decode),
    "decode_fp8": over(_decodes(_FP8), _decode),
    "decode_dense": over(
        [
            *_DECODES,
            (1, 1024, 32, 8),
            (32, 257, 32, 8),
            (32, 4096, 32, 8, 4),
            (1, 32768, 8, 1, 512),
            (1, 32768, 32, 8, 2048),
        ],
        _dense,
    ),
    "prefill": over(
        [
            (1, 4096, 32, 8, torch.bfloat16),
            (4, 4096, 16, 16, torch.bfloat16),
            (4, 4096, 32, 8, torch.bfloat16),
            (4, 4096, 32, 8, _FP8),
            (4, 4096, 32, 8, torch.bfloat16, 64),
            (4, 4096, 16, 8, torch.bfloat16, 256),
        ],
        _prefill,
    ),
    "mixed": over(
        [
            ([1] * 63 + [1024], [2048] * 64, 32, 8),
            ([4] * 32, [4096] * 32, 32, 8),
            ([16] * 32, [4096] * 32, 32, 8),
            ([64], [32768], 32, 8),
        ],
        _mixed,
    ),
    "mla": over(
        [
            *(([32768], 16), ([4096] * 64, 16), ([4096] * 64, 128)),
            *(([4096] * 64, 16, 1), ([4096] * 64, 128, 1), ([4096] * 50, 128)),
            *(([4096] * 64, 16, 64, _FP8), ([4096] * 64, 128, 64, _FP8)),
        ],
        _latent,
    ),
}
