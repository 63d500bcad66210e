"""Random attention problems, and their check against float64 and against torch in the same dtype."""

import contextlib
import copy
import functools
import itertools
from dataclasses import dataclass, field
from unittest import mock

import pytest
import torch

import jitops
from jitops.base.paths import CSRC
from jitops.families.attention import backward as attention_bwd
from jitops.families.attention import table as attention_table
from jitops.families.attention.reference_dropout import keeps
from jitops.loader.library import GivenUp
from jitops.pytorch.choosing import ByTable

NAN = float("nan")
GPU_KINDS = attention_table.kinds_on("cuda") if torch.cuda.is_available() else None


def _on_gpu(kind):
    # Without a GPU, the gpu mark gives the reason.
    absent = pytest.mark.skipif(
        bool(GPU_KINDS) and kind not in GPU_KINDS, reason=f"this GPU has no {kind} kernels"
    )
    return pytest.param("cuda", kind, marks=[pytest.mark.gpu, absent], id=f"gpu-{kind}")


ON_GPU = [_on_gpu("hopper"), _on_gpu("portable")]
each_kind_on_gpu = pytest.mark.parametrize(("device", "kind"), ON_GPU)
each_kind = pytest.mark.parametrize(
    ("device", "kind"), [pytest.param("cpu", "portable", id="cpu-portable"), *ON_GPU]
)
each_kind_and_the_fallback = pytest.mark.parametrize(
    ("device", "kind"),
    [pytest.param("cpu", kind, id=f"cpu-{kind}") for kind in ("portable", "fallback")] + ON_GPU,
)
portable_only = pytest.mark.parametrize("kind", ["portable"])


@contextlib.contextmanager
def poisoned_allocations():
    """torch.empty and its like give NaN, or the largest integer."""
    torch._C._set_deterministic_algorithms(True, warn_only=True)
    try:
        # The switch that poisons would also keep deterministic=False from being tested.
        with mock.patch.object(attention_bwd, "are_deterministic_algorithms_enabled", lambda: False):
            yield
    finally:
        torch._C._set_deterministic_algorithms(False)


@contextlib.contextmanager
def falling_back():
    with (
        mock.patch.object(ByTable, "_run_first_willing", side_effect=GivenUp),
        mock.patch.object(attention_table.FORWARD, "fallen_back", set()),
        attention_table.watching() as taken,
        poisoned_allocations(),
    ):
        yield
    assert not taken


@contextlib.contextmanager
def running_on(kind, forward_kind=None, backward_kind=None):
    with attention_table.watching(kind) as taken, poisoned_allocations():
        yield
    assert taken and set(taken) <= {("forward", forward_kind or kind), ("backward", backward_kind or kind)}, (
        taken
    )


@functools.cache
def _parts_export():
    source = """#include <jitops/op.h>
#include "ops/attention/kind.h"
int parts(jitops::Tensor q, jitops::Tensor k) {
  attention::Problem p{};
  p.batch = k.ndim() == 4 ? k.size(0) : 1, p.keys.rows = k.size(-3);
  p.heads = q.size(-2), p.key_heads = k.size(-2);
  return parts_to_fill_a_gpu(p);
}
JITOPS_EXPORT(parts);
"""
    defines = {"DTYPE": "bfloat16", "HEAD_QK": 64, "HEAD_V": 64}
    return jitops.load_inline("parts", source, language="cpp", include_dirs=[CSRC], defines=defines).parts


def parts_per_key_head(q, k):
    """Among how many blocks the backward shares out the query heads of a key head."""
    return _parts_export()(q.detach().cpu(), k.detach().cpu())


def offsets_of(lengths, device):
    return torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, device=device)


def laid_out(values, layout):
    """The same values with other strides. What lies between them is NaN."""
    if layout in ("sbhd", "bhsd"):
        swapped = (0, 1) if layout == "sbhd" else (-3, -2)
        return values.transpose(*swapped).contiguous().transpose(*swapped)
    if layout == "dense":
        return values
    margin = {"gaps": 8, "unaligned": 3}[layout]
    *leading, width = values.shape
    storage = values.new_full((*(size + 2 for size in leading), width + 2 * margin), NAN)
    return storage[(*(slice(1, -1) for _ in leading), slice(margin, -margin))].copy_(values)


@dataclass
class Case:
    lengths: list  # (queries, keys) of each sequence
    mode: str = "batch"  # or "lengths" (a batch with cu_seqlens), "packed" or "padded"
    heads: tuple = (2, 1)
    sizes: tuple = (64, 64)
    dtype: torch.dtype = torch.bfloat16
    layout: str = "dense"
    options: dict = field(default_factory=dict)  # flash_attn_func's
    bias: tuple | None = None  # its shape
    bias_dtype: torch.dtype | None = None
    slopes: tuple | None = None  # their shape
    steepest: float = 0.25  # of the slopes
    sinks: torch.Tensor | None = None
    through_lse: bool = False
    spread: float = 1.0  # of q


class Problem:
    """A case's tensors, with NaN in every row of padding."""

    def __init__(self, case, device):
        self.case, self.device, self.packed = case, device, case.mode in ("packed", "padded")
        self.options = dict(case.options)
        (heads, key_heads), (head_qk, head_v) = case.heads, case.sizes
        query_shape, self.queries = self._place("q", [queries for queries, _ in case.lengths])
        key_shape, self.keys = self._place("k", [keys for _, keys in case.lengths])
        self.q = self._random(query_shape, self.queries, heads, head_qk, case.spread)
        self.k = self._random(key_shape, self.keys, key_heads, head_qk)
        self.v = self._random(key_shape, self.keys, key_heads, head_v)
        self.grad_out = self._random(query_shape, self.queries, heads, head_v)
        self.grad_lse = torch.randn(*query_shape, heads, device=device).mT if case.through_lse else None
        self.bias = None
        if case.bias is not None:
            self.bias = self.options["bias"] = torch.randn(case.bias, device=device).to(
                case.bias_dtype or case.dtype
            )
        self.sinks = None
        if case.sinks is not None:
            self.sinks = self.options["sink_ptr"] = case.sinks.to(device)
        if case.slopes:
            self.options["alibi_slopes"] = torch.rand(case.slopes, device=device) * case.steepest
        if self.options.get("dropout_p"):
            self.options["dropout_seed"] = torch.randint(-(2**63), 2**63 - 1, (1,), device=device)

    def _place(self, side, lengths):
        """The leading sizes of one side's tensors, and each sequence's index into them."""
        mode, longest = self.case.mode, max(lengths, default=0)
        if mode != "batch":
            name = "kv" if side == "k" and mode == "lengths" else side
            self.options[f"cu_seqlens_{name}"] = offsets_of(lengths, self.device)
        if not self.packed:
            rows = longest + 3 * (mode == "lengths")
            return (len(lengths), rows), [(b, slice(0, length)) for b, length in enumerate(lengths)]
        self.options[f"max_seqlen_{side}"] = longest
        gaps = itertools.cycle([5, 0, 70] if mode == "padded" else [0])
        starts = offsets_of([length + gap for length, gap in zip(lengths, gaps, strict=False)], self.device)
        if mode == "padded":
            self.options[f"cu_seqlens_{side}_padded"] = starts = starts + 2
        *firsts, end = starts.tolist()
        places = [(slice(first, first + length),) for first, length in zip(firsts, lengths, strict=True)]
        return (end + 3 * (mode == "padded"),), places

    def _random(self, shape, places, heads, width, spread=1.0):
        values = torch.randn(*shape, heads, width, device=self.device) * spread
        used = torch.zeros(shape, dtype=torch.bool)
        for place in places:
            used[place] = True
        values.masked_fill_(~used.to(self.device)[..., None, None], NAN)
        return laid_out(values.to(self.case.dtype), self.case.layout)

    def forward(self, *qkv, **overrides):
        function = jitops.flash_attn_varlen_func if self.packed else jitops.flash_attn_func
        return function(
            *(qkv or (self.q, self.k, self.v)), **{"return_lse": True, **self.options, **overrides}
        )

    def backward(self, out, lse, **overrides):
        function = jitops.flash_attn_varlen_backward if self.packed else jitops.flash_attn_backward
        options = {"dlse": self.grad_lse, **self.options, **overrides}
        return function(self.grad_out, self.q, self.k, self.v, out, lse, **options)

    def differentiate(self, attend, dtype=None):
        """The output, the LSE and the gradients, by name, from a function of q, k, v, bias and any sinks."""
        inputs = {"dq": self.q, "dk": self.k, "dv": self.v, "dbias": self.bias}
        if self.sinks is not None:
            inputs["dsink"] = self.sinks
        leaves = {
            name: x.detach().to(dtype or x.dtype).requires_grad_()
            for name, x in inputs.items()
            if x is not None
        }
        out, lse = attend(*map(leaves.get, inputs))
        upstream = {out: self.grad_out.to(out.dtype)}
        if self.grad_lse is not None:
            upstream[lse] = self.grad_lse.to(lse.dtype)
        if upstream := {result: grad for result, grad in upstream.items() if result.requires_grad}:
            gradients = torch.autograd.grad(
                list(upstream), list(leaves.values()), list(upstream.values()), materialize_grads=True
            )
        else:
            gradients = map(torch.zeros_like, leaves.values())
        return {"out": out.detach(), "lse": lse.detach(), **dict(zip(leaves, gradients, strict=True))}

    def ours(self):
        return self.differentiate(
            lambda q, k, v, bias, sinks=None: self.forward(q, k, v, bias=bias, sink_ptr=sinks)
        )

    def ours_on(self, kind):
        """Hopper's kernels leave a few uses of a bias to the portable ones."""
        kinds = [kind, kind]
        if self.bias is not None:
            if self.bias.dtype == torch.float32 and self.bias.shape[-2] > 1:
                kinds[0] = kinds[1] = "portable"
            if self.sinks is not None or self.options.get("logits_soft_cap"):
                kinds[1] = "portable"
        with falling_back() if kind == "fallback" else running_on(kind, *kinds):
            return self.ours()

    def with_unused_rows(self, value):
        """A copy with this value in the queries that see no key, and in the keys that no query sees."""
        used_queries, used_keys = (torch.zeros_like(x[..., 0], dtype=torch.bool) for x in (self.q, self.k))
        for b, queries, keys, q_b, k_b, _ in self._sequences(self.q.double(), self.k.double(), self.v):
            visible = self._attend_once(b, q_b * 0, k_b, self.bias)[0] > 0
            used_queries[queries] = visible.any(2).T
            used_keys[keys] = visible.any(1).unflatten(0, (self.k.shape[-2], -1)).any(1).T
        spoilt = copy.copy(self)
        spoilt.q, spoilt.grad_out = (x.where(used_queries[..., None], value) for x in (self.q, self.grad_out))
        spoilt.k, spoilt.v = (x.where(used_keys[..., None], value) for x in (self.k, self.v))
        return spoilt

    def _bias_of(self, bias, b, queries, keys):
        if self.packed and bias.ndim == 2:
            return bias[self.queries[b]][:, :keys]
        extent = (-1, -1) if self.packed else (self.q.shape[1], self.k.shape[1])
        return bias.expand(len(self.queries), self.case.heads[0], *extent)[b, :, :queries, :keys]

    def _attend_once(self, b, q, k, bias, sinks=None):
        """One sequence's probabilities, dropout factors and LSE, with heads first."""
        option = self.options.get
        (heads, queries, width), keys = q.shape, k.shape[1]
        i, j = torch.arange(queries, device=self.device), torch.arange(keys, device=self.device)
        position = i[:, None] + (0 if option("causal_align") == "top_left" else keys - queries)
        scores = q @ k.mT * option("softmax_scale", width**-0.5)
        if cap := option("logits_soft_cap"):
            scores = cap * torch.tanh(scores / cap)
        if bias is not None:
            scores = scores + self._bias_of(bias, b, queries, keys).to(q.dtype)
        if (slopes := option("alibi_slopes")) is not None:
            slopes = slopes.double().expand(len(self.queries), heads)[b, :, None, None]
            scores = scores - (slopes * (position - j).abs()).to(q.dtype)
        left, right = option("window_size", (-1, -1))[:2]
        right = 0 if option("causal") else right
        seen = (
            ((j >= position - left) | (left < 0))
            & ((j <= position + right) | (right < 0))
            & ~scores.isneginf()
        )
        if sinks is not None:  # as one more key
            column = sinks.to(q.dtype)[:, None, None].expand(-1, queries, 1)
            scores, seen = torch.cat([scores, column], -1), torch.cat([seen, ~column.isneginf()], -1)
        blind = ~seen.any(-1, keepdim=True)
        scores = scores.masked_fill(~seen, -torch.inf).masked_fill(blind, 0)
        kept = 1
        if chance := option("dropout_p"):
            kept = keeps(option("dropout_seed"), chance, b, heads, i, j).to(q.dtype) / (1 - chance)
        lse = scores.logsumexp(-1).masked_fill(blind[..., 0], -torch.inf)
        return scores.softmax(-1).masked_fill(blind, 0)[..., :keys], kept, lse

    def _sequences(self, q, k, v):
        group = q.shape[-2] // k.shape[-2]
        for b, (queries, keys) in enumerate(zip(self.queries, self.keys, strict=True)):
            if all(self.case.lengths[b]):
                repeated = (x[keys].transpose(0, 1).repeat_interleave(group, 0) for x in (k, v))
                yield b, queries, keys, q[queries].transpose(0, 1), *repeated

    def in_torch(self, q, k, v, bias, sinks=None):
        """Textbook attention, all in the dtype of q."""
        out, lse = q.new_zeros(*q.shape[:-1], v.shape[-1]), q.new_full(q.shape[:-1], -torch.inf)
        if sinks is not None:
            for queries in self.queries:  # also of the sequences with no keys
                lse[queries] = sinks.to(q.dtype).masked_fill(sinks.isneginf(), -torch.inf)
        for b, queries, _, q_b, k_b, v_b in self._sequences(q, k, v):
            probabilities, kept, lse_b = self._attend_once(b, q_b, k_b, bias, sinks)
            out[queries], lse[queries] = ((probabilities * kept) @ v_b).transpose(0, 1), lse_b.T
        return out, lse.mT

    def worst_errors(self):
        """For each element, the most that fused attention may err by.

        It rounds probabilities, the output, the scores' gradients, partial sums and results to the dtype:
        four roundings at most on any path, each of a sum whose terms here are all positive. Only padding and
        masked rows have a bound of 0.
        """
        info = torch.finfo(self.case.dtype)
        q, k, v = (x.double().abs() for x in (self.q, self.k, self.v))
        scale = abs(self.options.get("softmax_scale", q.shape[-1] ** -0.5))
        sums = {"out": self.grad_out, "dq": q, "dk": k, "dv": v}
        sums = {name: torch.zeros_like(x, dtype=torch.float64) for name, x in sums.items()}
        if self.sinks is not None:
            sums["dsink"] = torch.zeros_like(self.sinks, dtype=torch.float64)
            if self.grad_lse is not None:
                sums["dsink"] += sum(self.grad_lse.mT[queries].abs().sum(0) for queries in self.queries)
        for b, queries, keys, q_b, k_b, v_b in self._sequences(
            self.q.double(), self.k.double(), self.v.double()
        ):
            probabilities, kept, lse = self._attend_once(b, q_b, k_b, self.bias, self.sinks)
            upstream = self.grad_out[queries].double().transpose(0, 1)
            subnormal = info.tiny * (probabilities > 0).double() * max(scale, 1)
            weights = probabilities * kept + subnormal * kept
            out = weights @ v_b.abs()
            terms = (upstream @ v_b.mT).abs() * kept + (upstream.abs() * out).sum(-1, keepdim=True)
            if self.grad_lse is not None:
                terms += self.grad_lse.mT[queries].T.abs()[..., None]
            grad_scores = probabilities * terms * scale + subnormal
            if self.sinks is not None:
                shares = (self.sinks.double()[:, None] - lse).exp().nan_to_num(0)
                sums["dsink"] += (shares * (upstream.abs() * (out + info.tiny)).sum(-1)).sum(-1)
            sums["out"][queries] = out.transpose(0, 1)
            sums["dq"][queries] = (grad_scores @ k_b.abs()).transpose(0, 1)
            for name, total in (("dk", grad_scores.mT @ q_b.abs()), ("dv", weights.mT @ upstream.abs())):
                sums[name][keys] = total.unflatten(0, (k.shape[-2], -1)).sum(1).transpose(0, 1)
        return {name: 4 * info.eps / 2 * (total + info.tiny * (total > 0)) for name, total in sums.items()}

    def _typical_places(self, name):
        """Where torch's largest error is a fair measure: with few terms it is luck, and with one key 0."""
        if name == "dbias":
            return [...]
        if name == "dsink":
            return []
        left, right = self.options.get("window_size", (-1, -1))[:2]
        width = left + (0 if self.options.get("causal") else right)
        wide = left < 0 or (right < 0 and not self.options.get("causal")) or width >= 7
        places = zip(self.keys if name in ("dk", "dv") else self.queries, self.case.lengths, strict=True)
        return [place for place, lengths in places if wide and min(lengths) >= 16]

    def verify(self, actual):
        exact, rounded = self.differentiate(self.in_torch, torch.float64), self.differentiate(self.in_torch)
        worst = self.worst_errors()
        for name, values in actual.items():
            like = {"dbias": self.bias, "dsink": self.sinks}.get(name, self.case)
            dtype = torch.float32 if name == "lse" else like.dtype
            assert (values.shape, values.dtype) == (exact[name].shape, dtype), name
            if not values.numel():
                continue
            if name == "lse":
                largest = exact[name].nan_to_num(neginf=0).abs().max().item()
                torch.testing.assert_close(values.double(), exact[name], rtol=0, atol=2**-17 * (1 + largest))
                continue
            error = (values.double() - exact[name]).abs()
            if name in worst:
                wrong = (~(error <= worst[name])).nonzero()
                assert not len(wrong), (
                    f"{name} is wrong at {len(wrong)} of {error.numel()}: {wrong[[0, -1]].tolist()}"
                )
            if places := self._typical_places(name):
                ours, torchs = (
                    torch.stack([errors[place].max() for place in places]).max().item()
                    for errors in (error, (rounded[name].double() - exact[name]).abs())
                )
                assert ours <= 2 * torchs, f"{name} errs by {ours:.3g}, and torch's by {torchs:.3g}"


def check(case, device, kind):
    """Runs a case, forward and backward, on one kind of kernels."""
    problem = Problem(case, device)
    actual = problem.ours_on(kind)
    problem.verify(actual)
    return problem, actual
