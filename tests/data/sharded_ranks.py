"""One rank of test_sharding.py: python sharded_ranks.py RANK RANKS STORE CASE...

Each case compares a call on DTensors with the same call on whole tensors. It prints what failed, as JSON.
"""

import copy
import json
import sys
import traceback
from datetime import timedelta
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode

import jitops

WHOLE = Replicate()


def randn(*shape, dtype=torch.float32):
    return torch.randn(shape).to(dtype)


def spread(tensor, placement, on=None):
    """None leaves it a plain tensor."""
    if placement is None:
        return tensor.clone()
    placements = placement if isinstance(placement, list) else [placement]
    return distribute_tensor(tensor.clone(), on or mesh, placements)


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def as_tuple(results):
    return results if isinstance(results, tuple) else (results,)


def assert_same(actual, expected, is_summed=False):
    """Sums over ranks round differently. Everything else is the same arithmetic."""
    bound = 4 * torch.finfo(expected.dtype).eps * expected.abs().max().item() if is_summed else 0
    torch.testing.assert_close(whole(actual), expected, rtol=0, atol=bound)


def compare(call, inputs, placements, results, *, constants=0, moves=False, on=None, sharded_call=None):
    """The last `constants` inputs get no gradient. Without `moves`, the forward may not communicate."""
    learned = len(inputs) - constants
    plain = [x.clone().requires_grad_(i < learned) for i, x in enumerate(inputs)]
    parts = [
        spread(x, p, on).requires_grad_(i < learned)
        for i, (x, p) in enumerate(zip(inputs, placements, strict=True))
    ]
    expected = as_tuple(call(*plain))
    if sharded_call:
        actual = as_tuple(sharded_call(*parts))
    else:
        with CommDebugMode() as traffic:
            actual = as_tuple(call(*parts))
        assert bool(traffic.get_total_counts()) == moves
    assert [placement for x in actual for placement in x.placements] == results
    for x, y in zip(actual, expected, strict=True):
        assert_same(x, y.detach(), Partial() in results)
    upstream = [torch.randn_like(y) for y in expected]
    torch.autograd.backward(expected, upstream)
    torch.autograd.backward(actual, [spread(g, [WHOLE] * (on or mesh).ndim, on) for g in upstream])
    for x, y in zip(parts[:learned], plain, strict=False):
        is_summed = not all(isinstance(each, Shard) for each in getattr(x, "placements", [WHOLE]))
        assert_same(x.grad, y.grad, is_summed)


norm = partial(jitops.rms_norm, epsilon=1e-6)


def norms():
    x, weight = randn(4, 5, 64), randn(64)
    for dim in (0, 1):  # 5 rows do not divide evenly
        compare(norm, [x, weight], [Shard(dim), WHOLE], [Shard(dim)])
    compare(norm, [x, weight], [Shard(1), None], [Shard(1)])
    compare(norm, [x, weight], [Shard(2), Shard(0)], [WHOLE], moves=True)
    compare(norm, [x[:1], weight], [Shard(0), WHOLE], [WHOLE], moves=True)
    halves = DTensor.from_local(x / 2, mesh, [Partial()])
    assert_same(norm(halves, weight), norm(x, weight))
    with torch.inference_mode():
        assert_same(norm(spread(x, Shard(0)), weight), norm(x, weight))


def written_tensors():
    x, residual, weight = randn(6, 64), randn(6, 64), randn(64)
    out, total = torch.empty_like(x), torch.empty_like(x)
    jitops.rmsnorm2d_fwd_with_add(out, x, residual, total, weight, 1e-6)
    for first, second in [(Shard(0), Shard(0)), (Shard(0), WHOLE), (Shard(1), Shard(0)), (None, Shard(0))]:
        a, b = spread(x, first), spread(residual, second)
        jitops.rmsnorm2d_fwd_with_add(a, a, b, b, weight, 1e-6)
        assert_same(a, out)
        assert_same(b, total)
    with pytest.raises(ValueError, match="cannot write out, whose ranks hold partial values"):
        jitops.rmsnorm2d_fwd_with_add(DTensor.from_local(out, mesh, [Partial()]), x, b, b, weight, 1e-6)
    with pytest.raises(RuntimeError, match="has no backward"):
        jitops.rmsnorm2d_fwd_with_add(b, b, b, total, weight.clone().requires_grad_(), 1e-6)

    plain = [torch.zeros(6, 64, dtype=torch.int8), x, torch.zeros(6, 1)]
    parts = [spread(tensor, Shard(0)) for tensor in plain]
    jitops.rmsnorm2d_fwd_with_dynamicquant(*plain, weight, 1e-6)
    jitops.rmsnorm2d_fwd_with_dynamicquant(*parts, weight, 1e-6)
    assert all(torch.equal(whole(a), b) for a, b in zip(parts, plain, strict=True))

    def other_forms(codes, x, scales):
        jitops.rmsnorm_quant(codes, x, scales, weight, 1e-6, gemma_norm=True)
        static = jitops.fused_rms_fp8_per_tensor_static_quant(
            x, weight, 1e-6, torch.ones(1) / 8, dtype_quant=torch.int8
        )[0]
        jitops.rmsnorm(out := torch.empty_like(x), x, weight, 1e-6)
        return codes, scales, static, out

    for actual, expected in zip(other_forms(*parts), other_forms(*plain), strict=True):
        assert torch.equal(whole(actual), expected)


def rope():
    x, y, angles = randn(6, 4, 4, 16), randn(6, 4, 2, 16), randn(6, 1, 1, 16)
    both = lambda x, y, angles: jitops.rope_2c_fwd(x, y, angles, 0, False, False)  # noqa: E731
    for dim in (0, 1, 2):
        compare(both, [x, y, angles], [Shard(dim), Shard(dim), None], [Shard(dim)] * 2, constants=1)
    compare(
        both, [x, y, randn(8, 1, 1, 16)], [Shard(0), Shard(0), None], [WHOLE] * 2, constants=1, moves=True
    )

    shifted = lambda x, angles, starts: jitops.apply_rotary_pos_emb(x, angles, "bshd", starts)  # noqa: E731
    inputs = [x, randn(9, 1, 1, 16), torch.randint(5, (6,), dtype=torch.int32)]
    compare(shifted, inputs, [Shard(0), None, None], [Shard(0)], constants=2)
    compare(shifted, inputs, [Shard(1), None, None], [WHOLE], constants=2, moves=True)

    image = lambda x, table: jitops.rope_2d_fwd(x, *[table] * 4, 2, 2, 0, False, False)  # noqa: E731
    for dim in (0, 2):
        compare(image, [x, randn(2, 8)], [Shard(dim), None], [Shard(dim)], constants=1)

    lookup = randn(9, 1, 1, 8), randn(9, 1, 1, 8), torch.randint(9, (6, 4)), 0, True, False
    expected = jitops.rope_cached_positions_fwd(x, *lookup)
    for dim in range(4):
        jitops.rope_cached_positions_fwd_inplace(part := spread(x, Shard(dim)), *lookup)
        assert_same(part, expected)


def activations():
    gate, up = randn(4, 32), randn(4, 32)
    for dim in (0, 1):
        compare(jitops.gated_activation, [gate, up], [Shard(dim)] * 2, [Shard(dim)])
    compare(jitops.gated_activation, [gate], [Shard(0)], [Shard(0)])
    compare(jitops.gated_activation, [gate], [Shard(1)], [WHOLE], moves=True)
    for function in (jitops.silu_and_mul, jitops.gelu_and_mul, jitops.gelu_tanh_and_mul):
        function(expected := torch.empty(4, 16), gate)
        for dim in (0, 1):
            function(out := spread(torch.zeros(4, 16), Shard(dim)), spread(gate, Shard(dim)))
            assert_same(out, expected)
    for quantise in (
        partial(jitops.act_mul_and_fp8_group_quant, activation="silu", group_size=16, dtype_quant=torch.int8),
        jitops.per_token_quant_hip,
    ):
        for dim in (0, 1):
            for actual, expected in zip(quantise(spread(gate, Shard(dim))), quantise(gate), strict=True):
                assert torch.equal(whole(actual), expected)


def qkv(key_heads, batch=(2,)):
    return [randn(*batch, 9, heads, 64, dtype=torch.bfloat16) for heads in (6, key_heads, key_heads)]


def attention():
    attend = partial(jitops.flash_attn_func, causal=True, return_lse=True)
    compare(attend, qkv(2), [Shard(2)] * 3, [Shard(2), Shard(1)])
    compare(attend, qkv(2, (3,)), [Shard(0)] * 3, [Shard(0)] * 2)
    compare(attend, qkv(1), [Shard(2), WHOLE, WHOLE], [Shard(2), Shard(1)])
    # Neither 3 key heads nor a sequence can be halved.
    compare(attend, qkv(3), [Shard(2)] * 3, [WHOLE] * 2, moves=True)
    compare(attend, qkv(2), [Shard(1)] * 3, [WHOLE] * 2, moves=True)

    offsets = torch.tensor([0, 4, 9], dtype=torch.int32)
    packed = lambda *qkv: jitops.flash_attn_varlen_func(*qkv, offsets, offsets, 5, 5, deterministic=True)  # noqa: E731
    compare(packed, qkv(2, ()), [Shard(1)] * 3, [Shard(1)])

    inputs, dout = qkv(2), qkv(2)[0]
    parts = [spread(x, Shard(2)) for x in (dout, *inputs)]
    expected = jitops.flash_attn_backward(dout, *inputs, *attend(*inputs), causal=True)
    actual = jitops.flash_attn_backward(*parts, *attend(*parts[1:]), causal=True)
    for x, y in zip(actual, expected, strict=True):
        assert_same(x, y)
    with pytest.raises(NotImplementedError, match="dropout_p must be 0"):
        attend(*parts[1:], dropout_p=0.5)


def attention_options():
    def attend(q, k, v, bias, sinks, slopes):
        return jitops.flash_attn_func(q, k, v, bias=bias, alibi_slopes=slopes, sink_ptr=sinks)

    for dim in (0, 2):
        for bias, slopes in [(randn(9, 9), randn(6)), (randn(2, 6, 9, 9), randn(2, 6))]:
            inputs, placements = [*qkv(2), bias, randn(6), slopes], [*[Shard(dim)] * 3, None, WHOLE, None]
            compare(attend, inputs, placements, [Shard(dim)], constants=1)


def compiled():
    def layer(x, weight, k, v, angles):
        x = jitops.apply_rotary_pos_emb(norm(x, weight), angles, "bshd").bfloat16()
        return jitops.flash_attn_func(x, k, v, causal=True)

    inputs = [randn(2, 9, 4, 64), randn(64), *qkv(2)[1:], randn(9, 1, 1, 64)]
    traced = torch.compile(layer, fullgraph=True, backend="aot_eager")
    placements = [Shard(2), WHOLE, Shard(2), Shard(2), None]
    compare(layer, inputs, placements, [Shard(2)], constants=1, sharded_call=traced)

    x, weight = randn(6, 64), randn(64)
    add = torch.compile(jitops.rmsnorm2d_fwd_with_add, fullgraph=True, backend="aot_eager")
    out, total = spread(x * 0, Shard(0)), spread(x * 0, WHOLE)
    add(out, spread(x, Shard(0)), x, total, weight, 1e-6)
    assert_same(out, norm(2 * x, weight))
    assert_same(total, 2 * x)


def two_dimensional_mesh():
    grid = init_device_mesh("cpu", (dist.get_world_size() // 2, 2))
    for placements in ([Shard(0), Shard(1)], [Shard(0), Shard(0)]):
        compare(norm, [randn(4, 5, 64), randn(64)], [placements, [WHOLE] * 2], placements, on=grid)
    placements = [Shard(0), Shard(2)]
    compare(jitops.flash_attn_func, qkv(2), [placements] * 3, placements, on=grid)
    with pytest.raises(ValueError, match=r"weight is on .*, but input is on"):
        norm(spread(randn(4, 64), Shard(0)), spread(randn(64), [WHOLE] * 2, grid))


class Norm(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(randn(64))

    def forward(self, x):
        return norm(x, self.weight)


def compare_models(divide, part_of_input):
    model = nn.Sequential(Norm(), nn.Linear(64, 32, bias=False), nn.Linear(32, 64, bias=False))
    x, divided = randn(2, 6, 64), copy.deepcopy(model)
    divide(divided)
    model(x).square().mean().backward()
    divided(part_of_input(x)).square().mean().backward()
    for a, b in zip(divided.parameters(), model.parameters(), strict=True):
        torch.testing.assert_close(whole(a.grad), b.grad)


def tensor_and_sequence_parallel():
    from torch.distributed.tensor import parallel

    plan = {
        "0": parallel.SequenceParallel(),
        "1": parallel.ColwiseParallel(input_layouts=Shard(1)),
        "2": parallel.RowwiseParallel(),
    }
    compare_models(
        lambda model: parallel.parallelize_module(model, mesh, plan), lambda x: spread(x, Shard(1))
    )


def fsdp2():
    from torch.distributed.fsdp import fully_shard

    compare_models(partial(fully_shard, mesh=mesh), lambda x: x.chunk(2)[dist.get_rank()])


def users_op():
    from cube_op import cube

    x = randn(4, 6)
    with pytest.raises(NotImplementedError, match="sharding strategy"):
        cube(spread(x, Shard(0)))
    for split, message in [
        ({"x": 0}, "for each of 1 results"),
        ({"y": 0, "return": 0}, "names 'y', which is not a tensor parameter"),
        ({"x": 2, "return": 0}, "cuts dimension 2 of x, which has 2"),
    ]:
        cube.register_sharding(lambda split=split, **_: [split])
        with pytest.raises(ValueError, match=message):
            cube(spread(x, Shard(0)))
    import cube_sharding  # noqa: F401

    for dim in (0, 1):
        compare(partial(cube, factor=2.0), [x], [Shard(dim)], [Shard(dim)])


def results_that_add_up():
    from jitops.families.rmsnorm.api import rms_norm_backward

    inputs = randn(6, 64), randn(6, 64), randn(64)
    rms_norm_backward.register_sharding(
        lambda **_: [{"grad_out": 0, "input": 0, "return": (0, "sum", "sum")}]
    )
    actual = rms_norm_backward(spread(inputs[0], Shard(0)), *inputs[1:], 1e-6, 0)[1]
    assert actual.placements == (Partial(),)
    assert_same(actual, rms_norm_backward(*inputs, 1e-6, 0)[1], is_summed=True)


if __name__ == "__main__":
    rank, ranks, store, *cases = sys.argv[1:]
    dist.init_process_group(
        "gloo", f"file://{store}", timedelta(seconds=200), world_size=int(ranks), rank=int(rank)
    )
    mesh, failures = init_device_mesh("cpu", (int(ranks),)), {}
    for case in cases:
        torch.manual_seed(0)
        try:
            globals()[case]()
            failures[case] = None
        except (Exception, pytest.fail.Exception):
            failures[case] = traceback.format_exc()
    print(json.dumps(failures))
    dist.destroy_process_group()
