"""Which features RoPE pairs, and which table entries it gives them."""

import inspect
import itertools
import random

import pytest
import torch

from jitops.families.rope import api as rope
from jitops.families.rope.vllm import rope_cached_thd_positions_offsets_2c_fwd_inplace as vllm_rope

from support.numerics import FLOAT_DTYPES, assert_rounded, dtype_id, normal, poisoned, random_view

AITER_NAMES = [name for name in rope.__all__ if name.startswith("rope_")]
EVERY_FLAGS = list(itertools.product([0, 1, 2], [False, True], [False, True]))
BF16 = torch.bfloat16


def exact(input, cos, sin, rows, flags, backward=False):
    """The float64 result and the size of its terms. `rows` has an entry for each token."""
    style, reuse, nope_first = flags
    cos, sin = (cos.double().cos(), cos.double().sin()) if sin is None else (cos.double(), sin.double())
    pairs = cos.shape[-1] if reuse else cos.shape[-1] // 2
    i = torch.arange(pairs, device=input.device)
    halves, adjacent = torch.stack([i, i + pairs]), torch.stack([2 * i, 2 * i + 1])
    start = input.shape[-1] - 2 * pairs if nope_first else 0
    a_at, b_at = start + (halves if style == 0 else adjacent)
    lo_at, hi_at = start + (adjacent if style == 1 else halves)
    columns = (i, i) if reuse else adjacent if style == 1 else halves
    rows = torch.as_tensor(rows, device=input.device).long()
    valid = (rows >= 0) & (rows < len(cos))
    c0, c1, s0, s1 = (t.flatten(1)[rows[valid]][:, None, at] for t in (cos, sin) for at in columns)
    x = input.double()[valid]
    if backward:
        lo, hi = x[..., lo_at], x[..., hi_at]
        terms = [(a_at, lo * c0, hi * s1), (b_at, hi * c1, -lo * s0)]
    else:
        a, b = x[..., a_at], x[..., b_at]
        terms = [(lo_at, a * c0, -b * s0), (hi_at, b * c1, a * s1)]
    size = torch.zeros_like(x)
    for at, first, second in terms:
        x[..., at], size[..., at] = first + second, first.abs() + second.abs()
    result, magnitude = input.double().clone(), torch.zeros(input.shape, device=input.device).double()
    result[valid], magnitude[valid] = x, size
    return result, magnitude


def check(actual, *arguments, **options):
    assert_rounded(actual, *exact(*arguments, **options), fp32_ulps=6)


def step_rows(input):
    return torch.arange(input.shape[0])[:, None].expand(input.shape[:2])


@pytest.fixture(autouse=True)
def _poisoned_outputs(monkeypatch):
    for name in ("empty_like", "empty_permuted"):
        allocate = getattr(torch, name)
        monkeypatch.setattr(torch, name, lambda *a, _f=allocate, **k: _f(*a, **k).fill_(float("nan")))


def random_indices(rng, shape, low, high, device):
    spaced = torch.randint(low, high, (*shape[::-1], 2), dtype=rng.choice([torch.int32, torch.int64]))
    return spaced.to(device)[..., 0].permute(*reversed(range(len(shape))))


def random_call(rng, name, device):
    """Arguments by name for one of AITER's entry points, and each token's row."""
    parameters = list(inspect.signature(getattr(rope, name)).parameters)
    dtype, table_dtype = rng.choice(FLOAT_DTYPES), rng.choice(FLOAT_DTYPES)
    style, reuse, nope_first = rng.choice(EVERY_FLAGS)
    size, width = rng.choice(
        [(64, 64), (128, 128), (192, 64), (80, 32), (40, 16), (111, 22), (24, 24), (2, 2)]
    )
    lengths = [rng.randint(0, 4) for _ in range(rng.randint(0, 6))] + [3]
    rng.shuffle(lengths)
    tokens = [sum(lengths)] if "thd" in name else [rng.randint(1, 7), rng.randint(1, 3)]

    def data():
        shape = [*tokens, rng.choice([1, 2, 5, 9]), size]
        if rng.random() < 0.5:
            return random_view(rng, shape, dtype, device)
        return normal(*shape[:-2], 11, size, dtype=dtype, device=device)[..., 1 : 1 + shape[-2], :]

    def table():
        return random_view(rng, [9, 1, 1, width // 2 if reuse else width], table_dtype, device)

    arguments = {key: data() for key in parameters if key.startswith(("input", "output_grads"))}
    arguments |= {key: table() for key in parameters if key in ("freqs", "cos", "sin")}
    arguments |= {"rotate_style": style, "reuse_freqs_front_part": reuse, "nope_first": nope_first}
    if "transpose_output" in parameters:
        arguments["transpose_output"] = rng.random() < 0.5
    if "thd" in name:
        arguments["cu_seqlens"] = torch.tensor([0, *itertools.accumulate(lengths)], device=device).int()
        return arguments, [i for length in lengths for i in range(length)]
    if "positions" not in parameters:
        return arguments, step_rows(arguments[parameters[0]])
    rows = arguments["positions"] = random_indices(rng, tokens, -1, 10, device)
    if "offsets" in parameters:
        arguments["offsets"] = random_indices(rng, tokens, -2, 3, device)
        rows = rows + arguments["offsets"]
    return arguments, rows


def check_random_call(rng, name, device):
    arguments, rows = random_call(rng, name, device)
    inputs = [value for key, value in arguments.items() if key.startswith(("input", "output_grads"))]
    originals, surroundings = [x.clone() for x in inputs], [x._base.clone() for x in inputs]
    results = getattr(rope, name)(**arguments)
    if name.endswith("inplace"):
        assert results is None
        results = inputs
    else:
        results = results if len(inputs) == 2 else [results]
        for result in results:
            assert (result.transpose(0, 1) if arguments.get("transpose_output") else result).is_contiguous()
    tables = arguments.get("freqs", arguments.get("cos")), arguments.get("sin")
    flags = [arguments[key] for key in ("rotate_style", "reuse_freqs_front_part", "nope_first")]
    for result, input, original, around in zip(results, inputs, originals, surroundings, strict=True):
        assert result.dtype == original.dtype
        check(result, original, *tables, rows, flags, backward=name.endswith("bwd"))
        result.copy_(original)
        assert torch.equal(input._base, around)


@pytest.mark.parametrize("name", AITER_NAMES)
def test_random_calls_of_each_entry_point(device, name):
    for seed in range(20):
        check_random_call(random.Random(f"{name} {seed}"), name, device)


@pytest.mark.parametrize("flags", EVERY_FLAGS, ids=str)
@pytest.mark.parametrize(("size", "width"), [(128, 128), (192, 64), (56, 32), (111, 110)])
def test_every_layout(device, flags, size, width):
    input = normal(5, 2, 7, size, dtype=BF16, device=device)
    cos, sin = normal(2, 6, 1, 1, width // 2 if flags[1] else width, dtype=torch.float32, device=device)
    rows = step_rows(input)
    check(rope.rope_cached_bwd(input, cos, sin, *flags), input, cos, sin, rows, flags, backward=True)
    result = rope.rope_cached_fwd(input, cos, sin, *flags)
    check(result, input, cos, sin, rows, flags)
    rope.rope_cached_fwd_inplace(input, cos, sin, *flags)
    assert torch.equal(input, result)


@pytest.mark.parametrize("style", [0, 1, 2])
@pytest.mark.parametrize(
    ("heads", "size", "width"),
    [
        (1, 1, 0),
        (300, 64, 64),
        (3, 510, 510),
        (3, 512, 512),
        (2, 3584, 3584),
        (2, 1111, 600),
        (1, 65536, 8192),
    ],
)
def test_heads_that_outgrow_a_block(device, style, heads, size, width):
    input = normal(2, 1, heads, size, dtype=BF16, device=device)
    freqs, flags = normal(2, 1, 1, width, dtype=torch.float32, device=device), (style, False, True)
    result = rope.rope_fwd(input, freqs, *flags)
    check(result, input, freqs, None, step_rows(input), flags)
    rope.rope_fwd_inplace(input, freqs, *flags)
    assert torch.equal(input, result)


@pytest.mark.gpu
@pytest.mark.parametrize("style", [0, 1, 2])
@pytest.mark.parametrize("tokens", [1, 64, 300, 1500, 5001])
@pytest.mark.parametrize(("heads", "size"), [(1, 64), (33, 128), (128, 192)])
def test_token_counts_that_choose_other_kernels(style, tokens, heads, size):
    x, y = (normal(tokens, 1, count, size, dtype=BF16, device="cuda") for count in (heads, 2))
    cos, sin = normal(2, 99, 1, 1, 64, dtype=BF16, device="cuda")
    positions, flags = torch.randint(-1, 100, (tokens, 1), device="cuda"), (style, False, True)
    results = rope.rope_cached_positions_2c_fwd(x, y, cos, sin, positions, *flags)
    for result, input in zip(results, (x, y), strict=True):
        check(result, input, cos, sin, positions, flags)
    rope.rope_cached_positions_2c_fwd_inplace(x, y, cos, sin, positions, *flags)
    assert torch.equal(x, results[0]) and torch.equal(y, results[1])


@pytest.mark.parametrize("transpose_output", [False, True])
@pytest.mark.parametrize("heads", [1, 3])
def test_a_dense_batch_whose_rows_are_shared_or_not(device, heads, transpose_output):
    input = normal(5, 4, heads, 32, dtype=BF16, device=device)
    freqs, flags = normal(9, 1, 1, 32, dtype=torch.float32, device=device), (0, False, False)
    check(rope.rope_fwd(input, freqs, *flags, transpose_output), input, freqs, None, step_rows(input), flags)
    starts = torch.tensor([3, 0, 4, 1])
    result = rope.apply_rotary_pos_emb(input, freqs, start_positions=starts.to(device))
    check(result, input, freqs, None, step_rows(input) + starts, flags)


@pytest.mark.parametrize("largest", [1e3, 1e6, 1e9, 1e30])
def test_large_angles(device, largest):
    input = normal(32, 1, 2, 64, dtype=torch.float32, device=device)
    freqs = (torch.rand(32, 1, 1, 64, device=device) * 2 - 1) * largest
    check(
        rope.rope_fwd(input, freqs, 0, False, False), input, freqs, None, step_rows(input), (0, False, False)
    )


def test_empty_expanded_and_zero_inputs(device):
    freqs, flags = normal(4, 1, 1, 32, dtype=torch.float32, device=device), (0, False, False)
    for shape in [(0, 2, 3, 32), (4, 0, 3, 32), (4, 2, 0, 32)]:
        empty = poisoned(*shape, dtype=BF16, device=device)
        assert rope.rope_fwd(empty, freqs, *flags).shape == shape
        rope.rope_fwd_inplace(empty, freqs, *flags)
    no_sequences = torch.zeros(1, dtype=torch.int32, device=device)
    assert rope.rope_thd_fwd(freqs.new_empty(0, 3, 32), no_sequences, freqs, *flags).shape == (0, 3, 32)
    for shape in [(1, 1, 1, 32), (4, 1, 3, 1)]:
        input = normal(*shape, dtype=BF16, device=device).expand(4, 2, 3, 32)
        for result in (
            rope.rope_2c_fwd(input, empty, freqs, *flags)[0],
            rope.rope_2c_fwd(empty, input, freqs, *flags)[1],
        ):
            check(result, input, freqs, None, step_rows(input), flags)
    assert not rope.rope_fwd(input * 0, freqs, *flags).any()


@pytest.mark.parametrize("size", [32, 6])
def test_indices_far_out_of_range_copy_their_tokens(device, size):
    input, freqs = (normal(6, 1, heads, size, dtype=BF16, device=device) for heads in (3, 1))
    wild = torch.tensor([-(2**63), -(2**32), -1, 6, 2**32 + 1, 2**63 - 1], device=device)
    flags = 2, False, False
    assert torch.equal(rope.rope_cached_positions_fwd(input, freqs, freqs, wild[:, None], *flags), input)
    assert torch.equal(
        rope.rope_cached_positions_fwd(input, freqs[:0], freqs[:0], wild[:, None] * 0, *flags), input
    )
    batch = input.transpose(0, 1)
    assert torch.equal(rope.apply_rotary_pos_emb(batch, freqs, start_positions=wild), batch)

    packed = input[:, 0]
    for bounds, rows in [
        ([1, 5], [-1, 0, 1, 2, -1, -1]),
        ([5, 2], [-1] * 6),
        ([0, 99], [0, 1, 2, -1, -1, -1]),
    ]:
        result = rope.rope_thd_fwd(packed, torch.tensor(bounds, device=device), freqs[:3], *flags)
        check(result, packed, freqs[:3], None, rows, flags)
    for cu_seqlens in (wild, wild.flip(0), wild.int()):
        assert (
            rope.apply_rotary_pos_emb(packed, freqs, "thd", wild[1:], cu_seqlens=cu_seqlens).isfinite().all()
        )


def rank_positions(length, cp_size, cp_rank):
    """A rank's two chunks of a whole sequence."""
    if cp_size == 1:
        return list(range(length))
    chunks = torch.arange(length * cp_size).view(2 * cp_size, length // 2)
    return chunks[[cp_rank, -1 - cp_rank]].flatten().tolist()


@pytest.mark.parametrize("tensor_format", ["sbhd", "bshd", "thd"])
@pytest.mark.parametrize("seed", range(16))
def test_transformer_engine_forward_and_backward(device, tensor_format, seed):
    rng = random.Random(seed)
    dtype, interleaved, cp_size = rng.choice(FLOAT_DTYPES), rng.random() < 0.5, rng.choice([1, 1, 2, 3])
    options = {
        "interleaved": interleaved,
        "fused": seed % 2,
        "cp_size": cp_size,
        "cp_rank": rng.randrange(cp_size),
    }
    unit, batch = 1 if cp_size == 1 else 2, rng.randint(1, 5)
    lengths = [unit * rng.randint(1, 3)] * batch
    if tensor_format == "thd":
        lengths[1:] = [unit * rng.randint(0, 3) for _ in lengths[1:]]
        options["cu_seqlens"] = (
            cp_size * torch.tensor([0, *itertools.accumulate(lengths)], device=device).int()
        )
    starts = [0] * batch
    if rng.random() < 0.6:
        options["start_positions"] = random_indices(rng, [batch], 0, 6, device)
        starts = options["start_positions"].tolist()
    rows = torch.tensor(
        [
            start + position
            for start, length in zip(starts, lengths, strict=True)
            for position in rank_positions(length, cp_size, options["cp_rank"])
        ]
    )
    if tensor_format != "thd":
        rows = rows.view(batch, -1) if tensor_format == "bshd" else rows.view(batch, -1).T
    size, width = rng.choice([(64, 64), (96, 32), (15, 10)])
    t, gradient = (random_view(rng, [*rows.shape, 3, size], dtype, device) for _ in range(2))
    freqs = 10 * normal(24, 1, 1, width, dtype=torch.float32, device=device)
    flags = int(interleaved), False, False

    result = rope.apply_rotary_pos_emb(t.requires_grad_(), freqs, tensor_format, **options)
    assert result.is_contiguous()
    check(result.detach(), t.detach(), freqs, None, rows, flags)
    for given in (gradient, gradient.flatten()[0].expand(t.shape)):
        (actual,) = torch.autograd.grad(result, t, given, retain_graph=True)
        check(actual, given, freqs, None, rows, flags, backward=True)


@pytest.mark.parametrize("dtype", FLOAT_DTYPES, ids=dtype_id)
@pytest.mark.parametrize(("table_width", "pairs"), [(32, 32), (16, 16), (64, 32)])
@pytest.mark.parametrize("style", [0, 1])
def test_vllm_entry_on_views_of_one_projection(device, dtype, table_width, pairs, style):
    qkv = normal(8, 4 + 2 + 2, 64, dtype=dtype, device=device)
    original, (query, key, value) = qkv.clone(), qkv.split([4, 2, 2], 1)
    cos, sin = normal(50, 2 * table_width, dtype=dtype, device=device).chunk(2, -1)
    positions = torch.randint(40, (8,), device=device)
    offsets, flags = torch.randint(10, (8,), device=device) if style else None, (style, True, False)
    results = vllm_rope(query, key, cos, sin, positions, offsets, *flags, rounding="fp32")
    assert results[0] is query and results[1] is key and torch.equal(value, original[:, 6:])
    rows = positions + offsets if style else positions
    check(qkv[:, :6], original[:, :6], cos[:, :pairs], sin[:, :pairs], rows, flags)


@pytest.mark.parametrize("table_dtype", [BF16, torch.float32], ids=dtype_id)
def test_vllms_entry_in_fp32(device, table_dtype):
    query, key = (normal(8, 4, 64, dtype=BF16, device=device) for _ in range(2))
    angles, positions = 100 * torch.rand(32, 32, device=device), torch.randint(32, (8,), device=device)
    cos, sin = angles.cos().to(table_dtype), angles.sin().to(table_dtype)
    c, s, (a, b) = cos[positions, None].float(), sin[positions, None].float(), query.float().chunk(2, -1)
    expected = torch.cat([a * c - b * s, b * c + a * s], -1).to(BF16)
    vllm_rope(query, key, cos, sin, positions, None, 0, True, False, rounding="fp32")
    assert torch.equal(query, expected)


@pytest.mark.gpu
@pytest.mark.parametrize("size", [128, 127])
def test_more_than_2_to_the_31_elements(size):
    input = torch.randn(2**15 + 300, 4, 128, size, dtype=BF16, device="cuda")
    freqs, flags = normal(len(input), 1, 1, 64, dtype=torch.float32, device="cuda"), (0, False, False)
    result = rope.rope_fwd(input, freqs, *flags)
    check(result[-4:], input[-4:], freqs, None, step_rows(input)[-4:], flags)
    rope.rope_fwd_inplace(input, freqs, *flags)
    assert torch.equal(input[-64:], result[-64:])
