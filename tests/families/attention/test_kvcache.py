"""What flash_attn_with_kvcache adds to the paged kernels: batches, appending, rotary, indices and padding."""

import inspect
import random
from dataclasses import dataclass
from unittest import mock

import pytest
import torch

from jitops.flash_attn import flash_attn_with_kvcache
from jitops.pytorch.choosing import ByTable

from support.attention import NAN, each_kind, each_kind_and_the_fallback, each_kind_on_gpu, offsets_of
from support.numerics import replay_in_graph
from support.paged import FP8, Case, Problem, integers, running_on

HEADS, KEY_HEADS, CAPACITY = 4, 2, 96


@dataclass
class Step:
    old: list  # each sequence's cache_seqlens
    queries: int = 1
    new: int = 0
    leftpad: list | None = None
    entries: list | None = None
    page: int | None = None
    rotary: int = 0  # how many features turn
    interleaved: bool = True
    causal: bool = True
    window: tuple = (-1, -1)
    fp8: bool = False


class Serving:
    """A step's call, and the same as a Problem whose keys were rotated and appended by torch."""

    def __init__(self, step, device):
        self.step, self.device, batch, width = step, device, len(step.old), 128 if step.fp8 else 64
        self.entries, self.firsts = step.entries or range(batch), step.leftpad or [0] * batch
        self.stored, self.descale = (FP8, 0.25) if step.fp8 else (torch.bfloat16, 1.0)
        # Quarter turns and powers of two, so that any correct rotation is exact.
        turns = torch.randint(4, (CAPACITY, step.rotary // 2), device=device) * (torch.pi / 2)
        self.cos, self.sin = turns.cos().round().bfloat16(), turns.sin().round().bfloat16()
        self.q = torch.randn(batch, step.queries, HEADS, width, device=device).bfloat16()
        self.new = torch.randn(batch, step.new, KEY_HEADS, 2 * width, device=device).bfloat16()
        self.rows = torch.full((max(self.entries) + 2, CAPACITY, KEY_HEADS, 2 * width), NAN, device=device)
        for entry, first, old in zip(self.entries, self.firsts, step.old, strict=True):
            self.rows[entry, first:old] = (
                torch.randn_like(self.rows[entry, first:old]).to(self.stored).float()
            )
        self.blocks = torch.randperm(len(self.rows) * CAPACITY // (step.page or CAPACITY), device=device)
        self.cache = self._as_stored(self.rows)

    def _as_stored(self, rows):
        if self.step.page:
            rows = rows.view(-1, self.step.page, *rows.shape[2:])[self.blocks.argsort()]
        return rows.transpose(1, 2).contiguous().to(self.stored)

    def arguments(self):
        step, device = self.step, self.device
        k_cache, v_cache = self.cache.transpose(1, 2).chunk(2, -1)
        k, v = self.new.chunk(2, -1) if step.new else (None, None)
        descale = torch.tensor([self.descale], device=device) if step.fp8 else None
        return {
            "q": self.q, "k_cache": k_cache, "v_cache": v_cache, "k": k, "v": v,
            "rotary_cos": self.cos if step.rotary else None, "rotary_sin": self.sin if step.rotary else None,
            "cache_seqlens": integers(step.old, device),
            "cache_batch_idx": step.entries and integers(step.entries, device),
            "cache_leftpad": step.leftpad and integers(step.leftpad, device),
            "page_table": step.page and self.blocks.int().view(len(self.rows), -1), "causal": step.causal,
            "window_size": step.window, "rotary_interleaved": step.interleaved, "k_descale": descale,
            "v_descale": descale, "return_softmax_lse": True,
        }  # fmt: skip

    def _rotated(self, rows, first, advances):
        half, rows = self.step.rotary // 2, rows.float()
        positions = first + torch.arange(len(rows), device=self.device) * advances
        cos, sin = self.cos[positions, None], self.sin[positions, None]
        pairs = torch.arange(2 * half, device=self.device)
        x, y = pairs.view(half, 2).T if self.step.interleaved else pairs.view(2, half)
        rows[..., x], rows[..., y] = (
            rows[..., x] * cos - rows[..., y] * sin,
            rows[..., x] * sin + rows[..., y] * cos,
        )
        return rows

    def verify(self, out, lse):
        step, rows, queries, used = self.step, self.rows.clone(), [], []
        for b, (entry, first, old) in enumerate(zip(self.entries, self.firsts, step.old, strict=True)):
            new = self._rotated(self.new[b], old, True) / self.descale
            rows[entry, old : old + step.new] = new.to(self.stored).float()
            queries.append(self._rotated(self.q[b], old, step.causal or step.window != (-1, -1)))
            used.append(rows[entry, first : old + step.new] * self.descale)
        torch.testing.assert_close(
            self.cache.float(), self._as_stored(rows).float(), rtol=0, atol=0, equal_nan=True
        )

        width = self.q.shape[-1]
        case = Case(
            [(step.queries, len(x)) for x in used],
            sizes=(width, width),
            causal=step.causal,
            window=step.window,
        )
        problem = Problem(case, self.device, torch.cat(queries), *torch.cat(used).chunk(2, -1))
        assert lse.shape == (len(used), HEADS, step.queries) and out.shape == self.q.shape
        out = torch.cat([out.flatten(0, 1), out.new_zeros(2, HEADS, width)])
        problem.verify(
            "kvcache", out, torch.cat([lse.mT.flatten(0, 1), lse.new_full((2, HEADS), -torch.inf)])
        )

    def check(self, kind, **overrides):
        arguments = self.arguments() | overrides
        with running_on(kind):
            self.verify(*flash_attn_with_kvcache(**arguments))
        return arguments


STEPS = {
    "decode": Step([50, 0, 96]),
    "prefill": Step([50, 20], queries=20),
    "append": Step([50, 0, 95], new=1),
    "append more than the queries": Step([50, 3], queries=2, new=19),
    "batch indices": Step([50, 7], new=1, entries=[3, 1]),
    "left padding": Step([50, 20, 9], new=1, leftpad=[13, 0, 9]),
    "left padding under many queries": Step([70, 20], queries=18, new=18, leftpad=[37, 1], window=(20, 0)),
    "pages": Step([47, 15], queries=3, new=3, page=16),
    "pages of 3, by index, padded": Step([47, 15], queries=3, new=3, page=3, entries=[2, 0], leftpad=[4, 11]),
    "rotary": Step([50, 3], queries=3, new=3, rotary=64),
    "rotary of halves, in part": Step(
        [50, 3], queries=3, new=3, rotary=32, interleaved=False, leftpad=[5, 1]
    ),
    "rotary at one position": Step([50, 3], queries=3, new=3, rotary=32, causal=False),
    "rotary in a window": Step([50, 3], queries=3, new=3, rotary=32, causal=False, window=(9, -1)),
    "fp8": Step([50, 3], queries=2, new=2, rotary=64, page=16, fp8=True),
}


@each_kind_and_the_fallback
@pytest.mark.parametrize("step", STEPS.values(), ids=STEPS)
def test_step(device, kind, step):
    assert Serving(step, device).check(kind)["cache_seqlens"].tolist() == step.old


@each_kind
def test_random_steps(device, kind):
    for seed in range(4 if device == "cpu" else 60):
        draw = random.Random(seed)
        pick, old = draw.choice, [draw.randrange(70) for _ in range(draw.randrange(1, 4))]
        step = Step(
            old, pick([1, 2, 9, 20]), pick([1, 2, 20]), pick([None, [draw.randint(0, n) for n in old]]),
            pick([None, draw.sample(range(5), len(old))]), pick([None, 1, 12, 32]), pick([0, 16, 64]),
            pick([False, True]), pick([False, True]), pick([(-1, -1), (30, 2)]), pick([False, False, True]),
        )  # fmt: skip
        Serving(step, device).check(kind)


@each_kind_and_the_fallback
def test_cache_seqlens_may_be_an_integer_or_absent(device, kind):
    Serving(Step([40, 40], new=2, rotary=16), device).check(kind, cache_seqlens=40)
    Serving(Step([0, 0]), device).check(kind, cache_seqlens=0)
    Serving(Step([CAPACITY] * 2), device).check(kind, cache_seqlens=None)
    Serving(Step([CAPACITY] * 2, page=16), device).check(kind, cache_seqlens=None)


@each_kind_and_the_fallback
def test_packed_queries_and_new_keys(device, kind):
    serving = Serving(Step([50, 3], queries=3, new=3, rotary=32, page=16), device)
    arguments, offsets = serving.arguments(), offsets_of([3, 3], device)
    arguments |= {name: arguments[name].flatten(0, 1) for name in "qkv"}
    with running_on(kind):
        out, lse = flash_attn_with_kvcache(**arguments, cu_seqlens_q=offsets, cu_seqlens_k_new=offsets)
    serving.verify(out.unflatten(0, (2, 3)), lse.unflatten(1, (2, 3)).transpose(0, 1))


@each_kind
def test_the_largest_length_is_cut_at_the_caches_end(device, kind):
    cache = torch.ones(2, 1, 16, 1, 64, dtype=torch.bfloat16, device=device)
    new = cache.new_zeros(1, 1, 1, 64)
    with running_on(kind):
        out = flash_attn_with_kvcache(new, *cache, new, new, cache_seqlens=integers([2**31 - 1], device))
    assert (out == 1).all()


@each_kind
def test_a_key_with_no_slot_is_not_written(device, kind):
    """Only slot 0 changes: the second sequence's page is -1, and the third's cache is full."""
    cache = torch.zeros(2, 3, 16, 1, 64, dtype=torch.bfloat16, device=device)
    ones, table = cache.new_ones(3, 1, 1, 64), integers([[0], [-1], [2]], device)
    with running_on(kind):
        out = flash_attn_with_kvcache(
            ones, *cache, ones, ones, cache_seqlens=integers([0, 15, 16], device), block_table=table
        )
    assert (cache[:, 0, 0] == 1).all() and cache.sum() == 2 * 64
    assert out[:, 0, 0, 0].tolist() == [1, 0, 0]


def test_the_positional_order_is_flash_attention_2s():
    parameters = inspect.signature(flash_attn_with_kvcache).parameters.values()
    assert " ".join(each.name for each in parameters if each.kind is not each.KEYWORD_ONLY) == (
        "q k_cache v_cache k v rotary_cos rotary_sin cache_seqlens cache_batch_idx cache_leftpad block_table "
        "softmax_scale causal window_size softcap rotary_interleaved alibi_slopes num_splits "
        "return_softmax_lse"
    )


@pytest.mark.parametrize("new", [0, 1])
def test_errors(new):
    arguments = Serving(Step([5, 9], new=new, page=16), "cpu").arguments()
    table, pair = arguments["page_table"], integers([0, 1], "cpu")
    for error, name, overrides in [
        (ValueError, "block_table and page_table", {"block_table": table}),
        (TypeError, "page_table", {"page_table": table.long()}),
        (
            ValueError,
            "k_cache",
            {"page_table": None, **{n: arguments[n][:1] for n in ("k_cache", "v_cache")}},
        ),
        (ValueError, "cache_seqlens", {"cache_seqlens": -1}),
        (TypeError, "cache_seqlens", {"cache_seqlens": [5, 9]}),
        (ValueError, "cache_seqlens", {"cache_seqlens": None, "k": arguments["q"], "v": arguments["q"]}),
        (ValueError, "cache_seqlens", {"cache_seqlens": pair[:1]}),
        (ValueError, "cache_batch_idx", {"cache_batch_idx": pair[:1]}),
        (TypeError, "cache_leftpad", {"cache_leftpad": pair.long()}),
        (TypeError, "attention_chunk", {"attention_chunk": None, "causal": False}),
        (TypeError, "window_size", {"window_size": (None, None)}),
        (ValueError, "cu_seqlens_q", {"cu_seqlens_q": pair}),
    ]:
        with pytest.raises(error, match=name):
            flash_attn_with_kvcache(**arguments | overrides)
            pytest.fail(f"a wrong {name} was accepted")


@pytest.mark.slow
@pytest.mark.parametrize("dynamic", [False, True])
def test_a_compiled_append_does_not_copy_the_cache(device, dynamic):
    def step(cache, arguments):
        k_cache, v_cache = cache.transpose(1, 2).chunk(2, -1)
        return flash_attn_with_kvcache(**arguments, k_cache=k_cache, v_cache=v_cache)

    torch.compiler.reset()
    serving = Serving(Step([47, 15, 3], new=1, page=16, rotary=32), device)
    arguments = {name: x for name, x in serving.arguments().items() if not name.endswith("_cache")}
    spying = mock.patch.object(
        ByTable, "_run_first_willing", autospec=True, side_effect=ByTable._run_first_willing
    )
    with running_on("portable"), spying as spy:
        results = torch.compile(step, fullgraph=True, dynamic=dynamic)(serving.cache, arguments)
    serving.verify(*results)
    assert serving.cache.data_ptr() in [
        x.data_ptr() for x in spy.call_args.args if isinstance(x, torch.Tensor)
    ]


@each_kind_on_gpu
def test_a_graph_appends_where_cache_seqlens_then_says(device, kind):
    serving = Serving(Step([47, 15], new=1, page=16, rotary=32), device)
    arguments, before = serving.arguments(), serving.cache.clone()
    arguments["cache_seqlens"].zero_()
    with running_on(kind):
        results, graph = replay_in_graph(lambda: flash_attn_with_kvcache(**arguments))
    serving.cache.copy_(before)
    arguments["cache_seqlens"].copy_(integers(serving.step.old, device))
    graph.replay()
    serving.verify(*results)


@each_kind_on_gpu
def test_huge_cache_with_no_table(device, kind):
    serving = Serving(Step([47, 15], queries=9, new=9), device)
    skipped = (1 << 32) // serving.cache[0].numel()
    huge = serving.cache.new_empty(skipped + len(serving.cache), *serving.cache.shape[1:])
    serving.cache = huge[skipped:].copy_(serving.cache)
    k_cache, v_cache = huge.transpose(1, 2).chunk(2, -1)
    serving.check(
        kind, k_cache=k_cache, v_cache=v_cache, cache_batch_idx=integers([skipped, skipped + 1], device)
    )


@pytest.mark.slow
def test_one_compiled_graph_takes_any_integer_as_cache_seqlens(device):
    torch.compiler.reset()
    backend = "aot_eager" if device == "cpu" else "inductor"
    compiled = torch.compile(flash_attn_with_kvcache, fullgraph=True, dynamic=True, backend=backend)
    for length in (40, 41, 77):
        serving = Serving(Step([length] * 3, new=1, rotary=32), device)
        arguments = serving.arguments() | {"cache_seqlens": length}
        caches = {name: arguments[name].clone() for name in ("k_cache", "v_cache")}
        with torch.compiler.set_stance("default" if length == 40 else "fail_on_recompile"):
            results = compiled(**arguments | caches)
        for name, cache in caches.items():
            arguments[name].copy_(cache)
        serving.verify(*results)
