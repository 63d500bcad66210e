import itertools
from random import Random

import pytest
import torch

from jitops.families.kv_cache import append, reference
from jitops.families.kv_cache.append import append_to_cache

from support.kv_cache import (
    BF16,
    FP8,
    FP32,
    assert_bits,
    random_caches,
    random_tables,
    rotated,
    stored,
    vllm_views,
)
from support.numerics import normal, random_view, replay_in_graph


def tokens_of(tensor, bounds):
    """Each token's index, its sequence, and its place in that."""
    if bounds is None:
        return [((b, i), b, i) for b, i in itertools.product(*map(range, tensor.shape[:2]))]
    pairs = enumerate(itertools.pairwise(bounds.tolist()))
    return [(t, b, t - begin) for b, (begin, end) in pairs for t in range(begin, end)]


def check_a_random_append(random, device):
    def integers(values):
        return torch.tensor(values, dtype=torch.int32, device=device)

    def maybe(value):
        return random.choice([None, value])

    def new_tokens(heads):
        if random.random() < 0.5:
            return random_view(random, (batch, random.choice([0, 1, 1, 4]), heads, size), BF16, device), None
        bounds = [0, *itertools.accumulate(random.randint(0, 4) for _ in range(batch))]
        return random_view(random, (bounds[-1] + random.randint(0, 1), heads, size), BF16, device), integers(
            bounds
        )

    batch, heads, size = random.randint(1, 4), random.choice([1, 3]), random.choice([6, 32, 64, 80])
    (q, q_bounds), (kv, k_bounds) = new_tokens(2 * heads), new_tokens(2 * heads)
    k, v = kv.chunk(2, -2)
    page, width = random.choice([1, 3, 16]), random.choice([None, None, 0, 1, 3])
    blocks, cache_dtype = 5 * (width or 1), random.choice([BF16, BF16, FP8])
    storage, views = random_caches(random, blocks, page, heads, size, cache_dtype, device)
    table = (
        None if width is None else integers(random.sample(range(-1, blocks + 1), 5 * width)).view(width, 5).T
    )
    cache_rows = maybe(integers(random.sample(range(-1, 6), batch)))
    lengths = [random.randint(-1, page * (width or 1)) for _ in range(batch)]
    is_common = random.random() < 0.3
    lengths = [abs(lengths[0])] * batch if is_common else lengths
    rotary_lengths = maybe(integers([random.randint(-1, 20) for _ in range(batch)]))
    tables = maybe(
        random_tables(random, 20, random.choice([size // 2, size // 4]), random.choice([BF16, FP32]), device)
    )
    interleaved, advance = random.random() < 0.5, random.random() < 0.5
    descales = [maybe(torch.rand(batch, heads, device=device) + 0.1) for _ in range(2)]

    def turned(heads, b, i):
        first = lengths[b] if rotary_lengths is None else int(rotary_lengths[b])
        return heads.cpu() if tables is None else rotated(heads, *tables, first + i, interleaved)

    want_q, expected = q.cpu().clone(), storage.cpu().clone()
    for index, b, i in tokens_of(q, q_bounds):
        want_q[index] = turned(q[index], b, i * advance)
    for index, b, i in tokens_of(k, k_bounds):
        block, row = b if cache_rows is None else int(cache_rows[b]), lengths[b] + i
        if table is not None:
            block = int(table[block, row // page]) if 0 <= block < 5 and 0 <= row < width * page else -1
            row %= page
        if 0 <= block < blocks and 0 <= row < page:
            for values, cache, scale in zip(
                (turned(k[index], b, i), v[index]), views(expected), descales, strict=True
            ):
                cache[block, row] = stored(
                    values, cache_dtype, scale[b] if scale is not None and cache_dtype == FP8 else None
                )

    places = (
        lengths[0] if is_common else integers(lengths),
        cache_rows,
        maybe(integers([1] * batch)),
        table,
        q_bounds,
        k_bounds,
        rotary_lengths,
    )
    result = append_to_cache(
        q, *views(storage), k, v, *(tables or (None, None)), *places, interleaved, advance, *descales
    )
    assert (result is q) == (tables is None)
    assert_bits(result, want_q)
    assert_bits(storage, expected)


@pytest.mark.parametrize("in_torch", [False, True])
def test_random_appends(device, in_torch, monkeypatch):
    if in_torch:
        monkeypatch.setattr(append, "append_kv", reference.append_kv)
    random = Random(3)
    for _ in range(200):
        check_a_random_append(random, device)


def step(q, cache, kv, table, lengths, **changes):
    given = {"k": kv[0], "v": kv[1], "rotary_cos": table[0], "rotary_sin": table[1], "cache_seqlens": lengths}
    absent = (
        "cache_batch_idx",
        "cache_leftpad",
        "block_table",
        "cu_seqlens_q",
        "cu_seqlens_k_new",
        "rotary_seqlens",
    )
    given = {**given, **dict.fromkeys(absent), "rotary_interleaved": True, "queries_advance": True, **changes}
    return append_to_cache(q, *vllm_views(cache), **given)


def inputs(device, dtype=BF16):
    shapes = (2, 3, 4, 32), (2, 2, 16, 64), (2, 2, 3, 2, 32), (2, 16, 16)
    return *(normal(*shape, dtype=dtype, device=device) for shape in shapes), torch.tensor(
        [5, 0], device=device
    ).int()


def test_fp8_inputs_are_codes_already(device):
    q, cache, kv, table, lengths = inputs(device, FP8)
    descale = torch.full((1,), 3.0, device=device)
    result = step(q, cache, kv, table, lengths, k_descale=descale, v_descale=descale)
    assert_bits(vllm_views(cache)[1][0, 5:8], kv[1, 0])
    for actual, given in ((result[0, 1], q[0, 1]), (vllm_views(cache)[0][0, 6], kv[0, 0, 1])):
        assert_bits(actual, rotated(given.to(BF16), *table, 6, True).to(FP8))


def test_compiled(device):
    q, cache, *rest = inputs(device)
    expected = cache.clone()
    assert_bits(
        torch.compile(step, fullgraph=True, backend="aot_eager")(q, cache, *rest), step(q, expected, *rest)
    )
    assert_bits(cache, expected)


@pytest.mark.gpu
def test_a_graph_follows_the_lengths():
    q, cache, kv, table, lengths = inputs("cuda")
    result, graph = replay_in_graph(lambda: step(q, cache, kv, table, lengths))
    lengths += 9
    expected = cache.clone()
    graph.replay()
    assert_bits(result, step(q, expected, kv, table, lengths))
    assert_bits(cache, expected)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("k", torch.zeros(3, 3, 2, 32, dtype=BF16)),
        ("k", torch.zeros(2, 3, 2, 32)),
        ("v", None),
        ("v", torch.zeros(2, 1, 2, 32, dtype=BF16)),
        ("rotary_sin", None),
        ("rotary_sin", torch.zeros(16, 8, dtype=BF16)),
        ("cache_seqlens", -1),
        ("cache_seqlens", None),
        ("cache_seqlens", torch.zeros(3, dtype=torch.int32)),
        ("cache_batch_idx", torch.zeros(2)),
        ("block_table", torch.zeros(1, 4, dtype=torch.int32)),
        ("rotary_seqlens", torch.zeros(2, 1, dtype=torch.int32)),
    ],
)
def test_a_bad_argument_is_named(name, value):
    with pytest.raises((ValueError, TypeError), match=rf"\b{name}\b"):
        step(*inputs("cpu"), **{name: value})
