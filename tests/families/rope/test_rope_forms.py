"""vLLM's entries, RoPE over an image, and TransformerEngine's on packed queries, keys and values."""

import itertools

import pytest
import torch
from jitops.ops.rope import rope_2d_bwd, rope_2d_fwd, rope_2d_fwd_inplace

import jitops
from jitops.families.rope import reference
from jitops.ops.triton.rope import rope as triton

from support.numerics import assert_rounded, normal

BF16, FP32 = torch.bfloat16, torch.float32


def turned(x, cos, sin, interleaved):
    """The textbook's formula, in x's dtype, with a column of the tables for each feature."""
    a, b = (x[..., 0::2], x[..., 1::2]) if interleaved else x.chunk(2, -1)
    return x * cos + torch.stack([-b, a], -1 if interleaved else -2).flatten(-2) * sin


def per_feature(table, interleaved):
    return table.repeat_interleave(2, -1) if interleaved else torch.cat([table, table], -1)


@pytest.mark.parametrize("name", triton.__all__)
@pytest.mark.parametrize("style", [0, 1])
def test_vllms_entries_give_the_bits_of_eager_torch(device, name, style):
    x, y = normal(9, 6, 64, dtype=BF16, device=device).split([4, 2], 1)
    tables = normal(40, 64, dtype=BF16, device=device).chunk(2, -1)
    indices = torch.randint(20, (1 + ("offsets" in name), 9), device=device)
    cos, sin = (per_feature(table[indices.sum(0), None], style) for table in tables)
    before, expected = x.clone(), [turned(t, cos, sin, style) for t in (x, y)]
    results = getattr(triton, name)(x, y, *tables, *indices, style, True, False)
    assert all(map(torch.equal, results, expected))
    assert results[0] is x if "inplace" in name else torch.equal(x, before)


@pytest.mark.parametrize(("style", "reuse"), list(itertools.product([0, 1], [False, True])))
@pytest.mark.parametrize("shape", [(2, 3, 5, 4, 64), (1, 1, 7, 1, 12), (3, 4, 1, 2, 32), (2, 0, 3, 2, 32)])
def test_an_image(device, style, reuse, shape):
    batch, height, width, heads, size = shape
    x = normal(batch, heads, height * width, size, dtype=BF16, device=device).transpose(1, 2).requires_grad_()
    columns, grad = size // (4 if reuse else 2), normal(*x.shape, dtype=BF16, device=device)
    tables = (
        *normal(2, 1, height + 2, 1, columns, dtype=FP32, device=device),
        *normal(2, 1, 1, width, columns, dtype=BF16, device=device),
    )
    cos_h, sin_h, cos_w, sin_w = (
        (per_feature(t, style) if reuse else t).double().flatten(0, 2) for t in tables
    )
    wide = x.detach().double().requires_grad_()
    first, second = wide.unflatten(1, (height, width)).chunk(2, -1)
    halves = (
        turned(first, cos_h[:height, None, None], sin_h[:height, None, None], style),
        turned(second, cos_w[:, None], sin_w[:, None], style),
    )
    expected = torch.cat(halves, -1).flatten(1, 2)
    expected_grad, terms = torch.autograd.grad(expected, wide, grad.double())[0], torch.tensor(20.0)

    arguments = *tables, height, width, style, reuse, False
    actual = rope_2d_fwd(x, *arguments)
    assert_rounded(actual, expected, terms)
    assert_rounded(torch.autograd.grad(actual, x, grad)[0], expected_grad, terms)
    assert_rounded(rope_2d_bwd(grad, *arguments), expected_grad, terms)
    assert torch.equal(
        reference.rope_2d(x, *(t.flatten(0, 2) for t in tables), *arguments[4:], False, 0), actual
    )
    assert rope_2d_fwd_inplace(x.detach(), *arguments) is None and torch.equal(x, actual)


@pytest.mark.parametrize("tensor_format", ["sbhd", "bshd"])
@pytest.mark.parametrize(
    "options", [{}, {"interleaved": True, "cp_size": 2, "cp_rank": 1}, {"start_positions": [3, 0, 1, 2]}]
)
def test_packed_queries_keys_and_values(device, tensor_format, options):
    options = {
        name: torch.tensor(value, device=device) if type(value) is list else value
        for name, value in options.items()
    }
    qkv = normal(4, 4, 2, 5 * 32, dtype=BF16, device=device).requires_grad_()
    q_freqs, k_freqs = (normal(8, 1, 1, width, dtype=FP32, device=device) for width in (32, 16))
    actual = jitops.apply_fused_qkv_rotary_pos_emb(
        qkv, q_freqs, k_freqs, [96, 32, 32], tensor_format, **options
    )
    heads = qkv.view(4, 4, 10, 32)
    expected = [
        jitops.apply_rotary_pos_emb(heads[:, :, [0, 1, 2, 5, 6, 7]], q_freqs, tensor_format, **options),
        jitops.apply_rotary_pos_emb(heads[:, :, [3, 8]], k_freqs, tensor_format, **options),
        heads[:, :, [4, 9]],
    ]
    assert all(map(torch.equal, actual, expected)) and all(result.is_contiguous() for result in actual)
    grads = [torch.randn_like(result) for result in actual]
    assert torch.equal(*(torch.autograd.grad(results, qkv, grads)[0] for results in (actual, expected)))


X, TABLE, FLAGS = torch.zeros(1, 6, 2, 32, dtype=BF16), torch.zeros(1, 3, 1, 16), (0, False, False)


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("img_height", lambda: rope_2d_fwd(X, *[TABLE] * 4, 3, 3, *FLAGS)),
        ("cos_w", lambda: rope_2d_fwd(X, *[TABLE] * 4, 1, 6, *FLAGS)),
        ("sin_h", lambda: rope_2d_fwd(X, TABLE, TABLE[:, :2], TABLE, TABLE, 2, 3, *FLAGS)),
        ("cos_h", lambda: rope_2d_fwd(X, X, *[TABLE] * 3, 2, 3, *FLAGS)),
        ("qkv", lambda: jitops.apply_fused_qkv_rotary_pos_emb(X, TABLE, TABLE, [8, 8, 8])),
        ("qkv_split_arg_list", lambda: jitops.apply_fused_qkv_rotary_pos_emb(X, TABLE, TABLE, [12, 10, 10])),
        ("k_freqs", lambda: jitops.apply_fused_qkv_rotary_pos_emb(X, TABLE[0, :, 0, :8], TABLE, [16, 8, 8])),
        ("tensor_format", lambda: jitops.apply_fused_qkv_rotary_pos_emb(X, TABLE, TABLE, [16, 8, 8], "thd")),
        (
            "y",
            lambda: triton.rope_cached_thd_positions_2c_fwd(X[0], X, TABLE, TABLE, torch.arange(6), *FLAGS),
        ),
    ],
)
def test_a_bad_argument_is_named(name, call):
    with pytest.raises((ValueError, TypeError), match=rf"\b{name}\b"):
        call()
