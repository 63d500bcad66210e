"""Random problems over a paged cache, the entry points that take them, and their check against float64."""

import contextlib
import math
from dataclasses import dataclass, replace
from unittest import mock

import pytest
import torch

import jitops
from jitops.families.attention.paged import tables
from jitops.flash_attn import flash_attn_with_kvcache
from jitops.loader.library import GivenUp
from jitops.pytorch.choosing import ByTable

from support.attention import NAN, laid_out, offsets_of, poisoned_allocations

FP8, FNUZ = torch.float8_e4m3fn, torch.float8_e4m3fnuz
PADDING_ROWS, UNTOUCHED = 2, 7.0
PAGED_ENTRIES = ("unified", "varlen", "kvcache")
each_paged_entry = pytest.mark.parametrize("entry", PAGED_ENTRIES)
each_entry = pytest.mark.parametrize("entry", [*PAGED_ENTRIES, "mla"])


@dataclass
class Case:
    lengths: list  # (queries, keys) of each sequence
    heads: tuple = (4, 2)
    sizes: tuple = (64, 64)
    dtype: torch.dtype = torch.bfloat16
    cache: torch.dtype | None = None  # an fp8 dtype
    coded_query: bool = False
    page: int = 16
    layout: str = "vllm"  # of the cache, or one of laid_out's
    query_layout: str = "dense"  # and out's
    causal: bool = True
    window: tuple = (-1, -1)
    top_left: bool = False
    chunk: int = 0
    scale: float | None = None
    soft_cap: float = 0.0
    slopes: str | None = None  # "shared", or "each" sequence's own
    sinks: torch.Tensor | None = None
    descales: str | None = None  # "one" number for each tensor, or one for "each" sequence and key head
    splits: int = 0
    spread: float = 1.0  # of q

    @property
    def is_latent(self):
        return self.sizes == (576, 512)

    def latent(self):
        return replace(self, heads=(self.heads[0], 1), sizes=(576, 512), layout="dense")

    def for_entry(self, entry):
        return self.latent() if entry == "mla" else self

    def entries(self):
        """Those that have all of its options."""
        if self.is_latent:
            return ["mla"]
        lacks = {
            "unified": self.top_left or self.chunk or self.splits,
            "varlen": self.descales or self.chunk,
            "kvcache": self.top_left or (self.coded_query and self.dtype != torch.bfloat16),
        }
        return [entry for entry in PAGED_ENTRIES if not lacks[entry]]


def integers(values, device):
    return torch.tensor(values, dtype=torch.int32, device=device)


@contextlib.contextmanager
def running_on(kind):
    """`kind` may also be "fallback"."""
    gives_up = mock.patch.object(ByTable, "_run_first_willing", side_effect=GivenUp)
    with (
        gives_up if kind == "fallback" else contextlib.nullcontext(),
        tables.watching(kind) as taken,
        poisoned_allocations(),
    ):
        yield taken


class Problem:
    """A case's tensors. Pages are shuffled, and every row that no query sees is NaN, as is all of block 0.

    `keys` and `values` are what the cache stands for, packed. They may be given, as anything that broadcasts.
    """

    def __init__(self, case, device, queries=None, keys=None, values=None):
        self.case, self.device = case, device
        (heads, key_heads), (head_qk, head_v) = case.heads, case.sizes
        self.query_counts, self.key_counts = [n for n, _ in case.lengths], [n for _, n in case.lengths]
        self.query_offsets = offsets_of(self.query_counts, device)
        self.key_offsets = offsets_of(self.key_counts, device)
        self.seqused = integers(self.key_counts, device)
        self.rows, total_keys = sum(self.query_counts), sum(self.key_counts)
        self.stored, self.scale = (
            case.cache or case.dtype,
            head_qk**-0.5 if case.scale is None else case.scale,
        )

        q = torch.full((self.rows + PADDING_ROWS, heads, head_qk), NAN, device=device)
        q[: self.rows] = self._filled(queries, self.rows, heads, head_qk) * case.spread
        self.q = laid_out(q.to(self.stored if case.coded_query else case.dtype), case.query_layout)
        self.keys = self._filled(keys, total_keys, key_heads, head_qk).to(self.stored).float()
        self.values = self._filled(values, total_keys, key_heads, head_v).to(self.stored).float()
        if case.is_latent:
            self.keys[..., :head_v] = self.keys[..., :head_v] if values is None else self.values
            self.values = self.keys[..., :head_v]
        self._fill_cache()

        batch = len(case.lengths)
        shape = {None: None, "shared": (heads,), "each": (batch, heads)}[case.slopes]
        self.slopes = shape and torch.rand(shape, device=device) / 4
        self.sinks = None if case.sinks is None else case.sinks.to(device)
        self.descales = [None] * 3
        if case.descales:
            shape = (3, 1) if case.descales == "one" else (3, key_heads, batch)
            q_descale, k_descale, v_descale = (x.t() for x in torch.rand(shape, device=device) + 0.5)
            v_descale = k_descale if case.is_latent else v_descale
            self.descales = [q_descale if case.coded_query else None, k_descale, v_descale]

    def _filled(self, given, *shape):
        random = torch.randn(shape, device=self.device)
        return random if given is None else random.copy_(torch.as_tensor(given))

    def _visible(self, queries, keys, device):
        case = self.case
        place = torch.arange(queries, device=device)[:, None] + (0 if case.top_left else keys - queries)
        j = torch.arange(keys, device=device)
        left, right = case.window[0], 0 if case.causal else case.window[1]
        seen = ((j >= place - left) | (left < 0)) & ((j <= place + right) | (right < 0))
        return seen & (j // case.chunk == place // case.chunk) if case.chunk else seen, place - j

    def _fill_cache(self):
        case, page = self.case, self.case.page
        counts = [math.ceil(keys / page) for keys in self.key_counts]
        blocks = torch.randperm(sum(counts) + 1) + 1  # one to spare
        table = torch.zeros(len(counts), max(counts, default=0) + 3, dtype=torch.int32)
        table[:, 1::2] = 1 << 30  # stale
        slots, seen = [torch.zeros(0, dtype=torch.long)], [torch.zeros(0, dtype=torch.bool)]
        for b, own in enumerate(blocks[:-1].split(counts) if counts else []):
            table[b, : len(own)] = own
            slots.append((own[:, None] * page + torch.arange(page)).flatten()[: self.key_counts[b]])
            seen.append(self._visible(*case.lengths[b], "cpu")[0].any(0))
        slots, seen = torch.cat(slots).to(self.device), torch.cat(seen).to(self.device)
        self.table = table.to(self.device)[:, :-1]
        self.pages = torch.cat([blocks[:-1], torch.tensor([-1, 0, -1])]).int().to(self.device)
        self.page_offsets = offsets_of(counts, self.device)
        self.tails = integers([(keys - 1) % page + 1 for keys in self.key_counts], self.device)

        rows = self.keys if case.is_latent else torch.cat([self.keys, self.values], -1)
        cache = rows.new_full(((len(blocks) + 1) * page, *rows.shape[1:]), NAN)
        cache[slots[seen]] = rows[seen]
        cache = cache.unflatten(0, (-1, page)).to(self.stored)
        if case.is_latent:
            self.k = self.v = laid_out(cache, case.layout)
        elif case.layout == "vllm":
            self.cache = cache.transpose(1, 2).contiguous()
            self.k, self.v = self.cache.transpose(1, 2).split(case.sizes, -1)
        else:
            self.k, self.v = (laid_out(x.contiguous(), case.layout) for x in cache.split(case.sizes, -1))

    def new_out(self):
        out = torch.full((*self.q.shape[:2], self.case.sizes[1]), NAN, device=self.device)
        out[self.rows :] = UNTOUCHED
        return laid_out(out.to(self.case.dtype), self.case.query_layout)

    def arguments(self, entry):
        """By the names that the entry point has for them."""
        case, most_queries = self.case, max(self.query_counts, default=0)
        if entry == "mla":
            return {
                "q": self.q, "kv_buffer": self.k, "o": self.new_out(), "qo_indptr": self.query_offsets,
                "kv_indptr": self.page_offsets, "kv_indices": self.pages, "kv_last_page_lens": self.tails,
                "max_seqlen_q": most_queries, "page_size": case.page, "sm_scale": case.scale,
                "num_kv_splits": case.splits or None, "q_scale": self.descales[0],
                "kv_scale": self.descales[1], "causal": case.causal, "return_lse": True,
            }  # fmt: skip
        common = {
            "q": self.q, "cu_seqlens_q": self.query_offsets, "max_seqlen_q": most_queries,
            "causal": case.causal, "window_size": case.window, "block_table": self.table,
            "alibi_slopes": self.slopes, "softmax_scale": case.scale,
        }  # fmt: skip
        descales = dict(zip(("q_descale", "k_descale", "v_descale"), self.descales, strict=True))
        if entry == "kvcache":
            return common | descales | {
                "k_cache": self.k, "v_cache": self.v, "cache_seqlens": self.seqused, "softcap": case.soft_cap,
                "s_aux": self.sinks, "attention_chunk": case.chunk, "num_splits": case.splits,
                "return_softmax_lse": True,
            }  # fmt: skip
        common |= {
            "k": self.k,
            "v": self.v,
            "out": self.new_out(),
            "max_seqlen_k": max(self.key_counts, default=0),
        }
        if entry == "unified":
            return common | descales | {
                "seqused_k": self.seqused, "softmax_scale": self.scale, "softcap": case.soft_cap,
                "sinks": self.sinks,
            }  # fmt: skip
        return common | {
            "cu_seqlens_k": self.key_offsets, "logits_soft_cap": case.soft_cap, "sink_ptr": self.sinks,
            "causal_align": "top_left" if case.top_left else "bottom_right", "num_splits": case.splits,
            "return_lse": True,
        }  # fmt: skip

    def run(self, entry, kind, **overrides):
        """The output, and the [T, H] LSE or None."""
        with running_on(kind) as taken:
            results = call(entry, self.arguments(entry) | overrides)
        is_aligned = self.case.layout != "unaligned" and not any(size % 8 for size in self.case.sizes)
        assert taken == ([] if kind == "fallback" else [kind if is_aligned else "portable"])
        return results

    def _attend_once(self, b, q, k, v, is_unified):
        """Textbook attention, all in the dtype of q: the output, the LSE, and the sum of the terms' sizes."""
        case, (queries, heads, _), (keys, key_heads, _) = self.case, q.shape, k.shape
        descales = self.descales if case.cache or is_unified else [None] * 3
        q_scale, k_scale, v_scale = (
            1.0 if x is None else x.double().expand(len(case.lengths), key_heads)[b, :, None, None]
            for x in descales
        )
        q, k, v = q.transpose(0, 1).reshape(key_heads, -1, q.shape[-1]), k.transpose(0, 1), v.transpose(0, 1)
        scores = (
            ((q @ k.mT).double() * (self.scale * q_scale * k_scale)).to(q.dtype).view(heads, queries, keys)
        )
        if case.soft_cap:
            scores = case.soft_cap * torch.tanh(scores / case.soft_cap)
        seen, behind = self._visible(queries, keys, self.device)
        if self.slopes is not None:
            slopes = self.slopes.double().expand(len(case.lengths), heads)[b, :, None, None]
            gain = torch.arange(queries, device=self.device)[:, None] if is_unified else 0
            scores = scores + (slopes * (gain - behind.abs())).to(q.dtype)
        sinks = q.new_full((heads,), -torch.inf) if self.sinks is None else self.sinks.to(q.dtype)
        scores = torch.cat(
            [scores.masked_fill(~seen, -torch.inf), sinks[:, None, None].expand(-1, queries, 1)], -1
        )
        weights = scores.softmax(-1)[..., :keys].masked_fill(~seen, 0).view(*q.shape[:2], keys)
        sizes = (weights + torch.finfo(case.dtype).tiny * (weights > 0).to(q.dtype)) @ v.abs()
        out, sizes = (
            (x.double() * v_scale).to(q.dtype).view(heads, queries, -1) for x in (weights @ v, sizes)
        )
        return out.transpose(0, 1), scores.logsumexp(-1).T, sizes.transpose(0, 1)

    def in_torch(self, dtype, is_unified=False):
        sides = (
            self.q[: self.rows].float().to(dtype).split(self.query_counts),
            *(x.to(dtype).split(self.key_counts) for x in (self.keys, self.values)),
        )
        parts = [
            self._attend_once(b, q, k, v, is_unified)
            for b, (q, k, v) in enumerate(zip(*sides, strict=True))
            if len(q)
        ]
        return [torch.cat(tensors).double() for tensors in zip(*parts, strict=True)]

    def _where(self, wrong):
        """For a failure's message."""
        row, *rest = wrong.nonzero()[0].tolist()
        b = int(torch.searchsorted(self.query_offsets, row, right=True)) - 1
        place = [row - int(self.query_offsets[b]), *rest]
        return (
            f"{int(wrong.sum())} of {wrong.numel()}, first at {place} of sequence {b} {self.case.lengths[b]}"
        )

    def verify(self, entry, out, lse):
        """The bounds of support.attention, and one that a long sequence cannot hide under."""
        case, info = self.case, torch.finfo(self.case.dtype)
        assert (out.shape, out.dtype) == ((*self.q.shape[:2], case.sizes[1]), case.dtype)
        assert (out[self.rows :] == (UNTOUCHED if lse is None else 0)).all(), "the padding of out"
        if lse is not None:
            assert (lse.shape, lse.dtype) == (self.q.shape[:2], torch.float32)
            assert lse[self.rows :].isneginf().all(), "the padding of the LSE"
        if not self.rows:
            return
        exact, exact_lse, sizes = self.in_torch(torch.float64, entry == "unified")
        if lse is not None:
            tolerance = 2**-17 * (1 + exact_lse.nan_to_num(neginf=0).abs().max().item())
            wrong = ~lse[: self.rows].double().isclose(exact_lse, rtol=0, atol=tolerance)
            assert not wrong.any(), f"{entry}: the LSE is wrong at {self._where(wrong)}"
        error = (out[: self.rows].double() - exact).abs()
        wrong = ~(error <= 4 * info.eps / 2 * (sizes + info.tiny * (sizes > 0)))
        assert not wrong.any(), f"{entry}: out is wrong at {self._where(wrong)}"
        self._compare(error, (self.in_torch(case.dtype, entry == "unified")[0] - exact).abs())

    def _compare(self, ours, torchs):
        """Only where torch's error is a fair measure: with few terms it is luck, and with one key 0."""
        case = self.case
        left, right = case.window[0], 0 if case.causal else case.window[1]
        if (min(left, right) >= 0 and left + right < 7) or 0 < case.chunk < 32:
            return
        by_sequence = zip(case.lengths, *(x.split(self.query_counts) for x in (ours, torchs)), strict=True)
        typical = [
            (lengths, our, their)
            for lengths, our, their in by_sequence
            if lengths[1] >= 16
            and our.numel() >= 256
            and (lengths[0] >= 16 or not (case.top_left or case.chunk))
        ]
        for lengths, our, their in typical:
            assert our.norm() <= 2 * their.norm(), (
                f"{lengths} errs by {our.norm() / their.norm():.3g} times torch"
            )
        if sum(our.numel() for _, our, _ in typical) >= 2048:
            our, their = (torch.stack([each[side].max() for each in typical]).max() for side in (1, 2))
            assert our <= 2 * their, f"out errs by {our:.3g}, and torch's by {their:.3g}"


def call(entry, arguments):
    """The output, and the [T, H] LSE or None."""
    if entry == "mla":
        return jitops.mla.mla_decode_fwd(**arguments)
    if entry == "unified":
        return jitops.unified_attention(**arguments), None
    out, lse = (jitops.flash_attn_varlen_func if entry == "varlen" else flash_attn_with_kvcache)(**arguments)
    return out, lse.mT


def check(case, device, kind, entry=None, **given):
    """Runs a case through one entry point, or through the last that takes it, which has an LSE if any has."""
    entry = entry or case.entries()[-1]
    problem = Problem(case.for_entry(entry), device, **given)
    out, lse = problem.run(entry, kind)
    problem.verify(entry, out, lse)
    return out[: problem.rows].float(), None if lse is None else lse[: problem.rows]
