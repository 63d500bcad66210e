import itertools
from random import Random

import pytest
import torch

import jitops
from jitops.families.kv_cache import api, reference

from support.kv_cache import (
    BF16,
    FNUZ,
    FP8,
    FP16,
    FP32,
    assert_bits,
    every_dtype,
    random_caches,
    random_tables,
    rotated,
    stored,
    vllm_views,
)
from support.numerics import normal, poisoned, random_view, replay_in_graph

SIZES = [2, 6, 16, 24, 64, 80, 128, 576]


@pytest.fixture(params=["kernel", "fallback"])
def ops(request, monkeypatch):
    if request.param == "fallback":
        monkeypatch.setattr(api, "rope_and_cache", reference.rope_and_cache)
        monkeypatch.setattr(api, "reshape_and_cache_flash", reference.reshape_and_cache_flash)
    return api


def random_slots(random, count, capacity, device):
    wild = [-1, -1, -7, capacity, 2**31 - 1]
    slots = random.sample([*range(capacity), *wild], min(count, capacity))
    dtype = random.choice([torch.int64, torch.int32])
    if dtype == torch.int64:
        slots = [2**32 + 1 if slot == -7 else slot for slot in slots]
    return torch.tensor(slots, dtype=dtype, device=device).repeat_interleave(2)[::2]


def random_scales(random, heads, device):
    return [torch.rand(random.choice([(), (1,), (heads,)]), device=device) * 0.05 + 0.002 for _ in range(2)]


@every_dtype
def test_random_writes(ops, device, dtype):
    random = Random(1)
    for _ in range(60):
        tokens, heads, size = (
            random.choice([0, 1, 3, 19]),
            random.choice([1, 3, 8, 37]),
            random.choice([1, 7, *SIZES]),
        )
        blocks, page = random.randint(1, 4), random.choice([1, 5, 16])
        cache_dtype = random.choice([dtype, dtype, FP8, FNUZ, FP16])
        storage, views = random_caches(random, blocks, page, heads, size, cache_dtype, device)
        new = [random_view(random, (tokens, heads, size), dtype, device) for _ in range(2)]
        slots = random_slots(random, max(tokens + random.randint(-2, 1), 0), blocks * page, device)
        scales, quantises = random_scales(random, heads, device), cache_dtype.itemsize == 1
        expected = storage.cpu().clone()
        for values, cache, scale in zip(new, views(expected), scales, strict=True):
            for token, slot in zip(values, slots.tolist(), strict=False):
                if 0 <= slot < blocks * page:
                    cache[slot // page, slot % page] = stored(
                        token, cache_dtype, scale if quantises else None
                    )
        ops.reshape_and_cache_flash(*new, *views(storage), slots, "fp8" if quantises else "auto", *scales)
        assert_bits(storage, expected)


@pytest.mark.parametrize("cache_dtype", [BF16, FP8, FP32])
@pytest.mark.parametrize(("heads", "size"), [(8, 99), (4, 6), (2, 7), (3, 7)])
def test_adjacent_heads_of_odd_sizes_go_as_one_row(heads, size, cache_dtype, device):
    quantises = cache_dtype == FP8
    for scale in (torch.full([1], 0.03, device=device), torch.rand(heads, device=device) * 0.05 + 0.002):
        new = normal(5, 2, heads, size, dtype=BF16, device=device).unbind(1)
        storage = normal(2, 3, 4, heads, size, dtype=FP32, device=device).to(cache_dtype)
        slots, expected = torch.tensor([7, -1, 0, 11, 4], device=device), storage.cpu().clone()
        for values, cache in zip(new, expected, strict=True):
            for token, slot in zip(values, slots.tolist(), strict=True):
                if slot >= 0:
                    cache[slot // 4, slot % 4] = stored(token, cache_dtype, scale if quantises else None)
        jitops.reshape_and_cache_flash(*new, *storage, slots, "fp8" if quantises else "auto", scale, scale)
        assert_bits(storage, expected)


@every_dtype
def test_random_rotations_and_writes(ops, device, dtype):
    random = Random(2)
    for _ in range(80):
        tokens, heads, size = random.choice([0, 1, 3, 11]), random.choice([1, 3, 8]), random.choice(SIZES)
        query_heads, blocks, page = heads * random.choice([1, 3, 4]), 3, random.choice([1, 5, 16])
        cache_dtype = random.choice([dtype, dtype, FP8, FNUZ, BF16])
        storage, views = random_caches(random, blocks, page, heads, size, cache_dtype, device)
        packed = random_view(random, (tokens, query_heads + 2 * heads, size), dtype, device)
        q, k, v = packed.split([query_heads, heads, heads], 1)
        width = random.choice([size // 2, size // 2, size, size // 4])
        cos, sin = random_tables(random, 9, width, random.choice([dtype, dtype, FP32, FP16]), device)
        pos = torch.randint(-1, 10, (tokens,), device=device)
        offs = random.choice([None, torch.randint(3, (tokens,), device=device, dtype=torch.int32)])
        slots = random_slots(random, max(tokens + random.randint(-1, 1), 0), blocks * page, device)
        scales = random_scales(random, heads, device)
        neox, applies, in_place, zeros, upcast = (random.random() < 0.5 for _ in range(5))

        expected, want_q, want_k = storage.cpu().clone(), q.cpu().clone(), k.cpu().clone()
        for t, row in enumerate((pos if offs is None else pos + offs).tolist()):
            how = cos, sin, row, not neox, cos.dtype == dtype and not upcast
            want_q[t], key, slot = (
                rotated(q[t], *how),
                rotated(k[t], *how),
                int(slots[t]) if t < len(slots) else -1,
            )
            if 0 <= slot < blocks * page or not in_place:
                want_k[t] = key
            if 0 <= slot < blocks * page:
                for values, cache, scale in zip((key, v[t]), views(expected), scales, strict=True):
                    cache[slot // page, slot % page] = stored(values, cache_dtype, scale if applies else None)

        caches, outputs = views(storage), {"q_out": q, "k_out": k} if in_place else {}
        if zeros and in_place:
            outputs["zeros_out"] = poisoned(*q.shape, dtype=dtype, device=device)
        results = ops.fused_qk_rope_reshape_and_cache(
            q,
            k,
            v,
            *caches,
            slots,
            pos,
            cos,
            sin,
            *scales,
            neox,
            True,
            applies,
            offs,
            output_zeros=zeros,
            upcast_operand=upcast,
            **outputs,
        )
        assert len(results) == 4 + zeros and results[2] is caches[0] and results[3] is caches[1]
        assert (results[0] is q and results[1] is k) == in_place
        assert not zeros or (results[4].shape == q.shape and not results[4].any())
        for actual, wanted in ((results[0], want_q), (results[1], want_k), (storage, expected)):
            assert_bits(actual, wanted)


@pytest.mark.parametrize(("cache_dtype", "x"), [(BF16, 8), (BF16, 4), (FP8, 16)])
@pytest.mark.parametrize("shuffled_values", [False, True])
def test_the_layouts_that_are_not_flash(ops, device, cache_dtype, x, shuffled_values):
    q, k, v = normal(5, 8, 64, dtype=BF16, device=device).split([4, 2, 2], 1)
    cos, sin = normal(2, 5, 1, 1, 32, dtype=BF16, device=device)
    slots, scale = torch.tensor([95, -1, 0, 33, 50], device=device), torch.full((1,), 0.3, device=device)
    rest = slots, torch.arange(5, device=device), cos, sin, scale, scale, True
    flash = normal(2, 3, 32, 2, 64, dtype=cache_dtype, device=device)

    def laid_out(keys, values):
        values = (
            values.unflatten(1, (-1, x)).permute(0, 3, 1, 4, 2)
            if shuffled_values
            else values.permute(0, 2, 3, 1)
        )
        return keys.unflatten(3, (-1, x)).permute(0, 2, 3, 1, 4).contiguous(), values.contiguous()

    actual = ops.fused_qk_rope_reshape_and_cache(q, k, v, *laid_out(*flash), *rest, False)
    q_out, k_out, *_ = ops.fused_qk_rope_reshape_and_cache(q, k, v, *flash, *rest, True)
    for got, wanted in zip(actual[:4], (q_out, k_out, *laid_out(*flash)), strict=True):
        assert_bits(got, wanted)


def test_of_slots_0_and_minus_1_only_slot_0_changes(ops, device):
    cache = torch.zeros(2, 1, 16, 32, dtype=BF16, device=device)
    new = torch.tensor([1.0, 2.0], dtype=BF16, device=device).view(2, 1, 1).repeat(1, 1, 16)
    ops.reshape_and_cache_flash(new, new, *vllm_views(cache), torch.tensor([0, -1], device=device))
    assert cache[0, 0, 0].eq(1).all() and cache.count_nonzero() == 32


def test_a_cache_of_bytes_holds_the_devices_fp8(device, request):
    key, value = normal(2, 16, 1, 32, dtype=BF16, device=device)
    cache, scales = (
        torch.zeros(1, 1, 16, 64, dtype=torch.uint8, device=device),
        torch.tensor([0.5, 0.125], device=device),
    )
    jitops.reshape_and_cache_flash(
        key, value, *vllm_views(cache), torch.arange(16, device=device), "fp8_e4m3", *scales
    )
    emulated = device == "cpu" and request.config.getoption("--host-arch") == "gfx942"
    dtype = FNUZ if emulated else jitops.fp8_dtype(device)
    assert_bits(cache.view(dtype)[0, 0], torch.cat([key * 2, value * 8], -1)[:, 0].to(dtype))


def decode_step(device, tokens=3):
    packed, table = (
        normal(tokens, 8, 64, dtype=BF16, device=device),
        normal(40, 64, dtype=BF16, device=device),
    )
    return (
        packed,
        normal(4, 2, 16, 128, dtype=BF16, device=device),
        torch.arange(tokens, device=device) * 7 - 1,
        table,
    )


def write_plainly(packed, keys, values, slots, table):
    jitops.reshape_and_cache_flash(packed[:, 4:6], packed[:, 6:], keys, values, slots, "auto", None, None)
    return packed + keys[0, 6, 0] + values[0, 6, 1]


def write_fused(packed, keys, values, slots, table):
    q, k, v = packed.split([4, 2, 2], 1)
    jitops.fused_qk_rope_reshape_and_cache(
        q,
        k,
        v,
        keys,
        values,
        slots,
        slots + 1,
        *table.chunk(2, -1),
        None,
        None,
        True,
        True,
        q_out=q,
        k_out=k,
        output_zeros=False,
    )
    return packed * 2


@pytest.mark.slow
@pytest.mark.parametrize("write", [write_plainly, write_fused])
@pytest.mark.parametrize("views_are_inputs", [False, True])
def test_compiled_writes_do_not_copy_the_cache(device, write, views_are_inputs):
    def whole(packed, cache, *rest):
        return write(packed, *vllm_views(cache), *rest)

    torch.compiler.reset()
    # With symbolic sizes, torch itself can fail on written inputs that share memory.
    compiled = torch.compile(
        write if views_are_inputs else whole, fullgraph=True, dynamic=not views_are_inputs
    )
    for tokens in (3, 5):
        packed, cache, *rest = decode_step(device, tokens)
        cache = torch.cat([cache] * 256)
        eager = packed.clone(), cache.clone()
        caches = vllm_views(cache) if views_are_inputs else [cache]
        compiled(packed.clone(), *caches, *rest)
        with torch.profiler.profile(
            activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True
        ) as profile:
            result = compiled(packed, *caches, *rest)
        assert (
            0
            < max(event.cpu_memory_usage + event.device_memory_usage for event in profile.events())
            < cache.nbytes / 4
        )
        torch.testing.assert_close(result, whole(*eager, *rest), atol=0.04, rtol=0.02)
        assert_bits(cache, eager[1])
        assert_bits(packed, eager[0])


@pytest.mark.gpu
@pytest.mark.parametrize("write", [write_plainly, write_fused])
def test_a_graph_follows_its_slots(write):
    packed, cache, slots, table = decode_step("cuda")
    _, graph = replay_in_graph(lambda: write(packed, *vllm_views(cache), slots, table))
    slots.copy_(torch.tensor([33, 2, -1]))
    expected = packed.normal_().clone(), cache.clone()
    graph.replay()
    write(expected[0], *vllm_views(expected[1]), slots, table)
    assert_bits(cache, expected[1])


@pytest.mark.gpu
@pytest.mark.parametrize("heads_outermost", [False, True])
def test_a_huge_cache(heads_outermost):
    from jitops.families.kv_cache.append import append_to_cache

    blocks = 2**17 + 3  # over 2^32 elements
    cache = torch.zeros(blocks * 8 * 16 * 256, dtype=BF16, device="cuda")
    cache = (
        cache.view(8, blocks, 16, 256).transpose(0, 1) if heads_outermost else cache.view(blocks, 8, 16, 256)
    )
    keys, values = vllm_views(cache)
    q, k, v = normal(3, 3, 8, 128, dtype=BF16, device="cuda")
    used = torch.tensor([blocks - 1, blocks // 2 + 1, 5], device="cuda")
    cos, sin, zeros = torch.ones_like(q[0, :, :64]), torch.zeros_like(q[0, :, :64]), torch.zeros_like(used)
    jitops.reshape_and_cache_flash(k, v, keys, values, used * 16)
    jitops.fused_qk_rope_reshape_and_cache(
        q, k, v, keys, values, used * 16 + 1, zeros, cos, sin, None, None, True, True
    )
    append_to_cache(
        q[:, None],
        keys,
        values,
        k[:, None],
        v[:, None],
        None,
        None,
        2,
        None,
        None,
        used.int()[:, None],
        None,
        None,
        None,
        False,
        True,
    )
    for (i, block), row in itertools.product(enumerate(used.tolist()), range(3)):
        assert torch.equal(keys[block, row], k[i]) and torch.equal(values[block, row], v[i])
        cache[block, :, row] = 0
    assert not cache.any()


def arguments(**changes):
    packed, cache, slots, table = decode_step("cpu")
    names = "q", "k", "v", "key_cache", "value_cache", "slot_mapping", "pos", "cos", "sin"
    given = dict(
        zip(
            names,
            (*packed.split([4, 2, 2], 1), *vllm_views(cache), slots, slots, *table.chunk(2, -1)),
            strict=True,
        )
    )
    given |= {"k_scale": None, "v_scale": None, "is_neox": True, "flash_layout": True}
    return given | {name: change(given) for name, change in changes.items()}


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("q", lambda a: a["q"][0]),
        ("k", lambda a: a["k"][:2]),
        ("k", lambda a: a["k"][..., :32]),
        ("v", lambda a: a["v"].float()),
        ("v", lambda a: a["v"][:, :1]),
        ("key_cache", lambda a: a["key_cache"][0]),
        ("key_cache", lambda a: a["key_cache"].to(torch.uint8)),
        ("key_cache", lambda a: a["key_cache"][:1].expand(4, -1, -1, -1)),
        ("value_cache", lambda a: a["value_cache"][:3]),
        ("value_cache", lambda a: a["key_cache"]),
        ("slot_mapping", lambda a: a["slot_mapping"].float()),
        ("slot_mapping", lambda a: a["slot_mapping"][None]),
        ("pos", lambda a: a["pos"][:2]),
        ("offs", lambda a: a["pos"].float()),
        ("sin", lambda a: a["sin"][:3]),
        ("k_scale", lambda a: torch.ones(3)),
        ("v_scale", lambda a: torch.ones(1).double()),
        ("q_out", lambda a: a["q"][:2]),
        ("k_out", lambda a: a["k"].float()),
        ("zeros_out", lambda a: a["q"]),
    ],
)
def test_a_bad_argument_is_named_and_nothing_is_written(name, change):
    given = arguments(**{name: change})
    before = given["value_cache"].clone()
    with pytest.raises((ValueError, TypeError), match=rf"\b{name}\b"):
        jitops.fused_qk_rope_reshape_and_cache(**given)
    assert_bits(given["value_cache"], before)


@pytest.mark.parametrize(
    ("dtype", "kv_cache_dtype"), [(BF16, "fp8"), (FP8, "auto"), (torch.uint8, "auto"), (FP8, "fp8_e5m2")]
)
def test_kv_cache_dtype_must_fit_the_cache(dtype, kv_cache_dtype):
    packed, cache, slots, _ = decode_step("cpu")
    with pytest.raises((ValueError, TypeError), match="kv_cache_dtype"):
        jitops.reshape_and_cache_flash(
            packed[:, :2], packed[:, :2], *vllm_views(cache.to(dtype)), slots, kv_cache_dtype
        )
