"""RoPE as torch ops: arguments, autograd, compilation, graphs and the fallback."""

import itertools

import pytest
import torch

from jitops.families.rope import api as rope
from jitops.families.rope import rotations as rope_ops
from jitops.families.rope.vllm import rope_cached_thd_positions_offsets_2c_fwd_inplace as vllm_rope

from support.numerics import normal, replay_in_graph

FLAGS = 0, False, False


def tensors(device, steps=6, dtype=torch.bfloat16):
    x, y = (normal(steps, 2, heads, 32, dtype=dtype, device=device) for heads in (4, 1))
    cos, sin = (normal(20, 1, 1, 32, dtype=torch.float32, device=device) for _ in range(2))
    return x, y, cos, sin, torch.randint(-1, 21, (steps, 2), device=device)


def bad_calls(x, y, cos, sin, positions):
    te, cached, placed = rope.apply_rotary_pos_emb, rope.rope_cached_fwd, rope.rope_cached_positions_fwd
    bounds, packed = positions.new_tensor([0, 2, 6]), x[:, 0]
    yield (
        ValueError,
        {
            r"input must be \[s, b, h, d\]": lambda: rope.rope_fwd(packed, cos, *FLAGS, True),
            r"input must be \[t, h, d\]": lambda: rope.rope_thd_fwd(x, bounds, cos, *FLAGS),
            "input_y has shape": lambda: rope.rope_2c_fwd(x, y[1:], cos, *FLAGS),
            r"freqs must be \[rows, 1, 1, width\]": lambda: rope.rope_fwd(x, x, *FLAGS),
            "sin has shape": lambda: cached(x, cos, sin[1:], *FLAGS),
            "the tables have 5 rows": lambda: rope.rope_fwd(x, cos[:5], *FLAGS),
            "the sequence has 24 positions": lambda: te(x, cos, cp_size=4),
            "rotate 64 features, but a head has 32": lambda: rope.rope_fwd(x, cos, 0, True, False),
            "even number of features": lambda: rope.rope_fwd(x, cos[..., :7], *FLAGS),
            "rotate_style must be": lambda: rope.rope_fwd(x, cos, 3, False, False),
            "rounding must be": lambda: rope.rope_fwd(x, cos, *FLAGS, rounding="bf16"),
            "positions has shape": lambda: placed(x, cos, sin, positions.T, *FLAGS),
            "cu_seqlens must have an entry more": lambda: rope.rope_thd_fwd(packed, bounds[:1], cos, *FLAGS),
            "cu_seqlens must have one dimension": lambda: rope.rope_thd_fwd(packed, positions, cos, *FLAGS),
            "tensor_format must be": lambda: te(x, cos, "bhsd"),
            "needs cu_seqlens": lambda: te(packed, cos, "thd"),
            "no other format takes it": lambda: te(x, cos, cu_seqlens=bounds),
            "start_positions has 3 entries": lambda: te(x, cos, start_positions=bounds),
            "cp_size must be positive": lambda: te(x, cos, cp_size=0),
            "cp_rank must be from 0 to 1": lambda: te(x, cos, cp_size=2, cp_rank=2),
            "even sequence length": lambda: te(x[:5], cos, cp_size=2),
            "input is an expanded view": lambda: rope.rope_fwd_inplace(y.expand_as(x), cos, *FLAGS),
            "input_y overlaps input_x": lambda: rope.rope_2c_fwd_inplace(x, x, cos, *FLAGS),
            "input overlaps freqs": lambda: rope.rope_fwd_inplace(cos, cos, *FLAGS),
        },
    )
    yield (
        TypeError,
        {
            "does not support DTYPE=float64": lambda: rope.rope_fwd(x.double(), cos, *FLAGS),
            "input_y must be bfloat16": lambda: rope.rope_2c_fwd(x, y.half(), cos, *FLAGS),
            "freqs must be bfloat16, float16 or float32": lambda: rope.rope_fwd(x, cos.double(), *FLAGS),
            "sin is float16": lambda: cached(x, cos, sin.half(), *FLAGS),
            "positions must be int32 or int64": lambda: placed(x, cos, sin, positions.float(), *FLAGS),
            "input must be a torch.Tensor": lambda: rope.rope_fwd(None, cos, *FLAGS),
            "input_y must be a torch.Tensor": lambda: rope.rope_2c_fwd_inplace(x, None, cos, *FLAGS),
            "sin must be a torch.Tensor": lambda: cached(x, cos, None, *FLAGS),
            "positions must be a torch.Tensor": lambda: placed(x, cos, sin, None, *FLAGS),
        },
    )
    yield (
        NotImplementedError,
        {
            "transpose_output": lambda: vllm_rope(
                packed, y[:, 0], cos, sin, positions[:, 0], None, *FLAGS, True
            ),
            "no gradient for freqs": lambda: te(x, cos.clone().requires_grad_()).sum().backward(),
        },
    )


def test_bad_arguments_name_their_cause(device):
    for exception, calls in bad_calls(*tensors(device)):
        for message, call in calls.items():
            with pytest.raises(exception, match=message):
                call()


@pytest.mark.parametrize("style", [0, 1, 2])
def test_first_and_second_gradients_of_two_tensors(device, style):
    x, y, cos, sin, positions = tensors(device, dtype=torch.float32)
    inputs = x.requires_grad_(), y.requires_grad_()
    results = rope.rope_cached_positions_2c_fwd(*inputs, cos, sin, positions, style, False, False, True)
    weights = [torch.randn_like(result, requires_grad=True) for result in results]
    gradients = torch.autograd.grad(results, inputs, weights, create_graph=True)
    # The transpose of a linear map's transpose is the map.
    assert all(map(torch.equal, torch.autograd.grad(gradients, weights, inputs), results))
    for gradient, input, weight, result in zip(gradients, inputs, weights, results, strict=True):
        torch.testing.assert_close((gradient * input).sum(-1), (weight * result).sum(-1), atol=1e-4, rtol=0)


def op_calls(device, style=2, reuse=False, rounding=0):
    x, y, cos, sin, positions = tensors(device)
    cos, sin, flags = cos[..., :8], sin[..., :8], (style, reuse, style == 1)
    bounds, starts = positions.new_tensor([0, 4, 4, 10]), positions.new_tensor([1, 0, 17])
    plain, backward = (*flags, False, False, rounding), (*flags, True, True, rounding)
    return [
        (rope_ops.rope_1c, (x, cos, sin, None, None, None, starts[:2], rope_ops.SBHD, 2, 1, *backward)),
        (rope_ops.rope_2c, (x, y, cos, sin, positions, positions // 4, *backward)),
        (rope_ops.rope_inplace, (x.clone(), y.clone(), cos, sin, positions, None, None, 0, *flags, rounding)),
        (rope_ops.rope_1c, (x[:, 0], cos, sin, None, None, bounds, starts, rope_ops.THD, 2, 0, *plain)),
        (rope_ops.rope_1c, (x, cos, sin, None, None, None, None, rope_ops.BSHD, 1, 0, *plain)),
    ]


@pytest.mark.parametrize("index", range(3))
def test_opcheck(device, index):
    op, (x, *rest) = op_calls(device)[index]
    torch.library.opcheck(op.overload, (x.requires_grad_(op is not rope_ops.rope_inplace), *rest))


def test_fallbacks_give_the_kernels_bits(device):
    for options in itertools.product([0, 1, 2], [False, True], [0, 1, 2]):
        for op, arguments in op_calls(device, *options):
            if op is rope_ops.rope_inplace:
                results, written = arguments[:2], [x.clone() for x in arguments[:2]]
                op(*arguments)
                rope_ops._inplace_in_torch(*written, *arguments[2:])
            else:
                single = op is rope_ops.rope_1c
                results = [op(*arguments)] if single else op(*arguments)
                written = [torch.full_like(result, float("nan")) for result in results]
                (rope_ops._1c_in_torch if single else rope_ops._2c_in_torch)(*written, *arguments)
            assert all(map(torch.equal, results, written))


def test_compiled_training_step(device):
    def step(x, y, cos, sin, positions):
        x = rope.apply_rotary_pos_emb(x, cos, "bshd", interleaved=True, cp_size=2, rounding="native")
        return rope.rope_cached_positions_2c_fwd(x, y, cos, sin, positions, *FLAGS, transpose_output=True)

    compiled = torch.compile(step, fullgraph=True, dynamic=True)
    for steps in (6, 3):
        x, *rest = tensors(device, steps)
        eager, traced = step(x.requires_grad_(), *rest), compiled(x, *rest)
        assert all(map(torch.equal, traced, eager))
        assert torch.equal(*(torch.autograd.grad(results[0], x, x)[0] for results in (eager, traced)))


def test_compiled_vllm_entry_on_views(device):
    def layer(qkv, cache, positions):
        query, key, _ = qkv.split([4, 2, 2], 1)
        vllm_rope(query, key, *cache.chunk(2, -1), positions, None, 0, True, False)

    compiled = torch.compile(layer, fullgraph=True, dynamic=True)
    for tokens in (6, 3):
        eager, cache = (
            normal(*shape, dtype=torch.bfloat16, device=device) for shape in [(tokens, 8, 32), (9, 32)]
        )
        traced, positions = eager.clone(), torch.randint(9, (tokens,), device=device)
        layer(eager, cache, positions)
        compiled(traced, cache, positions)
        assert torch.equal(traced, eager)


@pytest.mark.gpu
def test_a_chain_of_overlapped_launches_in_a_graph_and_on_a_side_stream():
    x, y, freqs, _, positions = tensors("cuda", steps=20)
    bounds = positions.new_tensor([0, 7, 20])

    def chain(pause=lambda: None):
        a, b, cos, sin = x, y, freqs.cos(), freqs.sin()
        for _ in range(20):
            a, b = rope.rope_2c_fwd(a, b, freqs, 2, False, False)
            pause()
            rope.rope_cached_positions_2c_fwd_inplace(a, b, cos, sin, positions, 2, False, False)
            pause()
            rope.rope_thd_fwd_inplace(a[:, 1], bounds, freqs, 1, False, False)
            pause()
        return torch.cat([a, rope.apply_rotary_pos_emb(b, freqs)], 2)

    result, graph = replay_in_graph(chain)
    x.normal_(), positions.random_(20), bounds[1].fill_(11)
    graph.replay()
    assert torch.equal(result, chain(torch.cuda.synchronize))
    with torch.cuda.stream(torch.cuda.Stream()):
        assert torch.equal(result, chain())
