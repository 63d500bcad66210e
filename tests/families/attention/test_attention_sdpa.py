"""scaled_dot_product_attention, and these kernels as torch's flash attention, against float64."""

import random

import pytest
import torch
from torch.nn import attention as torch_attention
from torch.nn.functional import scaled_dot_product_attention as torchs

import jitops
from jitops.families.attention import sdpa
from jitops.families.attention.table import watching

from support.attention import offsets_of
from support.torch_flash import as_torchs_flash_attention, has_registry

BF16, FP16 = torch.bfloat16, torch.float16
ours = jitops.scaled_dot_product_attention


def tensors(device, *shapes, dtype=BF16):
    return [torch.randn(shape, device=device).to(dtype) for shape in shapes]


def results_of(attend, inputs, upstream, options, dtype=None):
    leaves = [
        x.to(dtype or x.dtype).detach().requires_grad_() if x.is_floating_point() else x for x in inputs
    ]
    out = attend(*leaves, **options)
    return [out, *torch.autograd.grad(out, [x for x in leaves if x.requires_grad], upstream.to(out.dtype))]


def exact(*inputs, **options):
    with torch_attention.sdpa_kernel(torch_attention.SDPBackend.MATH):
        return torchs(*inputs, **options)


def check(attend, *inputs, reference=exact, **options):
    upstream = torch.randn_like(reference(*inputs, **options))
    expected = results_of(reference, inputs, upstream, options, torch.float64)
    with watching() as taken:
        actual = results_of(attend, inputs, upstream, options)
    assert [direction for direction, _ in taken] == ["forward", "backward"]
    assert actual[0].dtype == inputs[0].dtype
    for values, right in zip(actual, expected, strict=True):
        assert values.shape == right.shape and (values - right).norm() <= 2**-6 * right.norm()
    return actual[0]


@pytest.mark.parametrize(
    ("q", "k", "v", "options"),
    [
        ((2, 3, 20, 32), (2, 3, 35, 32), (2, 3, 35, 16), {"is_causal": True}),
        (
            (2, 4, 35, 32),
            (2, 2, 20, 32),
            (2, 2, 20, 32),
            {"is_causal": True, "enable_gqa": True, "scale": 0.3},
        ),
        ((20, 20), (9, 20), (9, 5), {}),
        ((3, 20, 16), (3, 9, 16), (3, 9, 16), {}),
        ((4, 20, 16), (2, 9, 16), (2, 9, 16), {"enable_gqa": True}),
        ((2, 1, 2, 2, 7, 8), (3, 1, 1, 9, 8), (2, 9, 8), {}),
        ((1, 1, 7, 8), (2, 3, 9, 8), (2, 3, 9, 8), {}),
    ],
)
def test_shapes(device, q, k, v, options):
    assert check(ours, *tensors(device, q, k, v), **options).is_contiguous()


def test_masks_that_broadcast(device):
    choices = random.Random(0)
    for _ in range(12):
        shape = (*choices.choices([2, 3], k=choices.randrange(4)), 7, 18)
        q, k, v = tensors(device, (*shape[:-1], 8), *[(*shape[:-2], 18, 8)] * 2)
        sizes = [choices.choice([size, size, 1]) for size in shape[choices.randrange(len(shape) - 1) : -1]]
        mask = torch.randn(*sizes, 18, device=device)
        check(ours, q, k, v, choices.choice([mask > -0.5, mask, mask.to(BF16)]))


def test_a_row_that_is_all_masked_is_zero(device):
    q, mask = *tensors(device, (1, 2, 20, 8)), torch.ones(20, 20, dtype=torch.bool, device=device).tril(-1)
    assert not check(ours, q, q, q, mask)[:, :, 0].any()


def test_the_result_lies_as_the_query_does(device):
    q, k, v = (x.transpose(1, 2) for x in tensors(device, *[(2, 20, 3, 16)] * 3))
    assert check(ours, q, k, v, is_causal=True).stride() == q.stride()
    check(ours, q.contiguous(), k.mT.contiguous().mT, v)


@pytest.mark.parametrize("leading", [(3,), (2, 3)])
def test_the_result_of_a_split_projection_can_be_viewed(device, leading):
    (projected,) = tensors(device, (*leading, 20, 48))
    assert check(ours, *projected.chunk(3, -1)).is_contiguous()
    assert check(ours, *(x.mT.contiguous().mT for x in projected.chunk(3, -1))).is_contiguous()


@pytest.mark.parametrize("dtype", [torch.float32, FP16])
def test_autocast(device, dtype):
    q, mask = tensors(device, (1, 2, 20, 16), (20, 20), dtype=dtype)
    with torch.autocast(device, BF16), watching() as taken:
        out = ours(q, q, q, mask)
    assert taken and torch.equal(out, ours(*(x.to(BF16) for x in (q, q, q, mask))))


def test_dropout_keeps_the_mean(device):
    q, v = (
        torch.zeros(1, 2, 64, 8, dtype=BF16, device=device),
        torch.ones(1, 2, 64, 8, dtype=BF16, device=device),
    )
    out = ours(q, q, v, None, 0.5).float()
    assert 0.05 < out.std() < 0.2 and abs(out.mean() - 1) < 0.06


def test_torch_takes_the_rest_and_verbose_says_so(device, monkeypatch, capsys):
    from torch.nn.attention.bias import causal_lower_right

    monkeypatch.setenv("JITOPS_VERBOSE", "1")
    monkeypatch.setattr(sdpa, "_said", set())
    q, k, wide = tensors(device, (1, 2, 4, 8), (1, 2, 6, 8), (1, 2, 4, 264))
    calls = {
        "torch.float32": lambda attend: attend(q.float(), q.float(), q.float()),
        "head size": lambda attend: attend(wide, wide, wide),
        "these shapes": lambda attend: attend(q[:, :, :0], k, k),
        "no dense tensor": lambda attend: attend(q, k, k, causal_lower_right(4, 6)),
        "is a tensor": lambda attend: attend(q, k, k, scale=torch.tensor(0.5)),
        "torch.func": lambda attend: torch.func.grad(lambda x: attend(x, k, k).sum())(q),
    }
    for reason, call in calls.items():
        with watching() as taken:
            assert torch.equal(call(ours), call(torchs)) and torch.equal(call(ours), call(torchs))
        assert not taken and capsys.readouterr().err.count(reason) == 1


def test_wrong_calls_get_torchs_errors(device):
    q, k = tensors(device, (1, 4, 5, 8), (1, 2, 5, 8))
    for arguments in ((q, k, k), (q, q, q.half()), (q, q, q, q), (q, q, q, q[..., :5].long()), (q, q, None)):
        with pytest.raises((RuntimeError, TypeError)) as expected:
            torchs(*arguments)
        with pytest.raises(expected.type):
            ours(*arguments)


@pytest.mark.parametrize("dynamic", [False, True])
def test_compiled(device, dynamic):
    torch.compiler.reset()
    compiled = torch.compile(ours, fullgraph=True, backend="aot_eager", dynamic=dynamic)
    q, k = tensors(device, (2, 4, 20, 16), (2, 2, 30, 16))
    check(compiled, q, k, k.clone(), torch.rand(20, 30, device=device) > 0.3, enable_gqa=True)
    assert compiled(q.float(), q.float(), q.float()).dtype == torch.float32


@has_registry
def test_it_is_listed_but_not_active():
    assert "jitops" in torch_attention.list_flash_attention_impls()
    assert torch_attention.current_flash_attention_impl() is None
    torch_attention.activate_flash_attention_impl("jitops")
    assert torch_attention.current_flash_attention_impl() == "jitops"
    torch_attention.restore_flash_attention_impl()


def by_flash(q, k, v, dropout_p=0.0, is_causal=False):
    if q.is_cpu:
        return torch.ops.aten._scaled_dot_product_flash_attention(q, k, v, dropout_p, is_causal)[0]
    with torch_attention.sdpa_kernel(torch_attention.SDPBackend.FLASH_ATTENTION):
        return torchs(q, k, v, None, dropout_p, is_causal)


@has_registry
def test_as_torchs_flash_attention(device):
    q, k, v = tensors(device, *[(2, 3, 40, 64)] * 3)
    with as_torchs_flash_attention(device):
        assert check(by_flash, q, k, v, is_causal=True).is_contiguous()
        out = by_flash(q, k, v.requires_grad_(), 0.5)
        # The output is linear in v, by the mask that the backward must find again.
        (dv,) = torch.autograd.grad(out, v, out.detach())
    torch.testing.assert_close((dv.double() * v).sum(), out.double().square().sum(), rtol=0.01, atol=0)


@has_registry
def test_as_torchs_packed_flash_attention(device):
    offsets, positions = offsets_of([30, 20], device), torch.arange(50, device=device)
    behind = positions[:, None] - positions
    visible = (positions[:, None] // 30 == positions // 30) & (behind >= 0) & (behind <= 9)

    def packed(q, k, v):
        window = {"window_size_left": 9, "window_size_right": 0}
        return torch.ops.aten._flash_attention_forward(
            q, k, v, offsets, offsets, 30, 30, 0.0, True, False, **window
        )[0]

    def reference(*qkv):
        return exact(*(x.transpose(0, 1) for x in qkv), visible).transpose(0, 1)

    with as_torchs_flash_attention(device):
        check(packed, *tensors(device, *[(50, 2, 64)] * 3), reference=reference)
