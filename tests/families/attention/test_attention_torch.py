"""Attention as torch ops: compilation, graphs, streams, and problems that need a large GPU."""

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

import jitops
from jitops.families.attention import released
from jitops.families.attention.backward import attention_backward_into
from jitops.families.attention.call import Call, for_ops
from jitops.families.attention.forward import attention, attention_into, attention_with_lse

from support.attention import Case, Problem, each_kind_on_gpu, offsets_of, parts_per_key_head, running_on
from support.numerics import normal, replay_in_graph

BF16 = torch.bfloat16


def qkv_of(rows, device):
    return normal(2, rows, 4, 32, dtype=BF16, device=device).requires_grad_()


def test_opcheck(device):
    q, k, v = (x.clone() for x in qkv_of(20, device).detach().split([2, 1, 1], 2))
    offsets, bias = offsets_of([9, 11], device), torch.randn(1, 1, 20, 20, device=device)
    packed = Call(q[0], k[0], v[0], offsets, offsets, bias=bias, scale=0.2)
    for call in (Call(q, k, v, scale=0.2, right=0, deterministic=True), packed):
        # This also makes scratch memory start alike in the calls that opcheck compares.
        with running_on("portable"):
            out, lse, scratch = released.attention_forward(*call)
            gradients = [torch.empty_like(x) for x in call[:3]]
            leaves = [x.clone().requires_grad_() for x in call[:3]]
            torch.library.opcheck(released.attention_forward.overload, (*leaves, *call[3:]))
            torch.library.opcheck(released.attention_forward_out.overload, (out, lse, scratch, *call))
            written = (*gradients, None, out.clone(), None, out, lse)
            # The forward's check has traced it already, without comparing its unused scratch memory.
            checks = "test_schema", "test_faketensor"
            torch.library.opcheck(released.attention_backward.overload, (*written, *call), test_utils=checks)
            arguments = for_ops(call)
            for op in (attention, attention_with_lse):
                torch.library.opcheck(op.overload, (*leaves, *arguments[3:]), test_utils=checks)
            torch.library.opcheck(attention_into.overload, (out, lse, *arguments), test_utils=checks)
            written = (*gradients, None, None, *written[4:])
            torch.library.opcheck(attention_backward_into.overload, (*written, *arguments), test_utils=checks)


def test_the_released_backward_writes_each_part(device):
    problem = Problem(Case([(20, 30)] * 2, heads=(8, 2)), device)
    out, lse = problem.forward()
    parts = [x.new_empty(2, 30, 4, 64) for x in (problem.k, problem.v)]
    call, dq = Call(problem.q, problem.k, problem.v, scale=0.125), torch.empty_like(problem.q)
    torch.ops.jitops.attention_backward(dq, *parts, None, problem.grad_out, None, out, lse, *call)
    problem.k, problem.v = (x.repeat_interleave(2, 2) for x in (problem.k, problem.v))
    problem.verify({"dq": dq, "dk": parts[0], "dv": parts[1]})


def test_a_graph_that_was_traced_with_no_gradient_still_has_one(device):
    problem = Problem(Case([(20, 30)]), device)
    graph = make_fx(lambda q, k, v: jitops.flash_attn_func(q, k, v))(problem.q, problem.k, problem.v)
    assert attention.overload in [node.target for node in graph.graph.nodes]
    actual = problem.differentiate(lambda q, k, v, _: (graph(q, k, v), q))
    problem.verify({name: actual[name] for name in ("out", "dq", "dk", "dv")})


def test_meta_tensors_give_shapes():
    qkv = qkv_of(20, "cpu").detach().to("meta").requires_grad_()
    out, lse = jitops.flash_attn_func(*qkv.split([2, 1, 1], 2), return_lse=True)
    out.sum().backward()
    assert out.is_meta and (out.shape, lse.shape, qkv.grad.shape) == ((2, 20, 2, 32), (2, 2, 20), qkv.shape)


def test_a_gpus_autocast_does_not_widen_summed_gradients():
    # torch.autocast would switch itself off where there is no GPU.
    torch.set_autocast_enabled("cuda", True)
    try:
        with FakeTensorMode():
            q, k = (torch.empty(1, 20, heads, 32, dtype=BF16, device="cuda") for heads in (4, 1))
            out, lse = jitops.flash_attn_func(q, k, k, return_lse=True)
            assert [x.dtype for x in jitops.flash_attn_backward(out, q, k, k, out, lse)] == [BF16] * 3
    finally:
        torch.set_autocast_enabled("cuda", False)


def test_an_upstream_gradient_with_no_memory(device):
    qkv = qkv_of(20, device)
    jitops.flash_attn_func(qkv, qkv, qkv).sgn().sum().backward()
    assert not qkv.grad.any()


def batch_and_packed(qkv, offsets, bias):
    q, k, v = qkv.split([2, 1, 1], 2)
    out, lse = jitops.flash_attn_func(q, k, v, causal=True, window_size=(9, 0), return_lse=True)
    q, k, v = (x.flatten(0, 1) for x in (out, k, v))
    longest = qkv.shape[1]
    return jitops.flash_attn_varlen_func(q, k, v, offsets, offsets, longest, longest, bias=bias), lse


@pytest.mark.parametrize(("backend", "dynamic"), [("aot_eager", False), ("inductor", True)])
def test_compiled_training_step(device, backend, dynamic):
    torch.compiler.reset()
    compiled = torch.compile(batch_and_packed, fullgraph=True, backend=backend, dynamic=dynamic)
    for rows in (20, 37):
        qkv, bias = qkv_of(rows, device), torch.randn(2 * rows, rows, device=device, requires_grad=True)
        inputs = qkv, offsets_of([rows, rows - 3], device), bias
        eager = batch_and_packed(*inputs)
        with torch.compiler.set_stance("fail_on_recompile" if dynamic and rows > 20 else "default"):
            traced = compiled(*inputs)
        assert all(map(torch.equal, traced, eager))
        upstream = [torch.randn_like(result) for result in eager]
        for ours, expected in zip(
            *(torch.autograd.grad(x, (qkv, bias), upstream) for x in (traced, eager)), strict=True
        ):
            # Inductor adds up the gradients of shared tensors with fewer roundings.
            allowed = 2**-6 * expected.abs().max().item() if backend == "inductor" else 0
            torch.testing.assert_close(ours, expected, rtol=0, atol=allowed)


class GroupedStep(torch.nn.Module):
    """A forward and a backward, whose number of parts for 48/1 heads changes with the lengths."""

    def __init__(self, explicit):
        super().__init__()
        self.explicit = explicit

    def forward(self, q, k, offsets=None):
        where = () if offsets is None else (offsets, offsets, q.shape[0], k.shape[0])
        attend = jitops.flash_attn_varlen_func if where else jitops.flash_attn_func
        out, lse = attend(q, k, k, *where, causal=True, deterministic=True, return_lse=True)
        backward = jitops.flash_attn_varlen_backward if where else jitops.flash_attn_backward
        return (
            backward(q, q, k, k, out, lse, *where, causal=True, deterministic=True)
            if self.explicit
            else (out,)
        )


def grouped_inputs(device, packed):
    # The first sizes all differ, or torch would take equal ones for one.
    for batch, queries, keys in ((3, 4, 5), (6, 2, 7), (2, 3, 700), (9, 2, 129)):
        q, k = (
            normal(*([batch * rows] if packed else [batch, rows]), heads, 16, dtype=BF16, device=device)
            for rows, heads in ((queries, 48), (keys, 1))
        )
        yield (q, k, offsets_of([2] * batch, device)) if packed else (q, k)


@pytest.mark.parametrize("explicit", [False, True])
@pytest.mark.parametrize("packed", [False, True])
def test_one_compiled_backward_serves_all_lengths(device, packed, explicit):
    torch.compiler.reset()
    step, parts = GroupedStep(explicit), set()
    compiled = torch.compile(
        step, fullgraph=True, dynamic=True, backend="inductor" if device == "cuda" else "aot_eager"
    )
    for index, inputs in enumerate(grouped_inputs(device, packed)):
        leaves = [x.requires_grad_(not explicit) for x in inputs[:2]]
        with torch.compiler.set_stance("fail_on_recompile" if index else "default"):
            results = [compiled(*inputs), step(*inputs)]
        if not explicit:
            results = [torch.autograd.grad(out, leaves, leaves[0].detach()) for out in results]
        assert all(map(torch.equal, *results))
        parts.add(parts_per_key_head(*leaves))
    assert len(parts) > 1


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("packed", [False, True])
def test_one_exported_backward_serves_all_lengths(packed, strict):
    step, (first, *others) = GroupedStep(explicit=True), grouped_inputs("cpu", packed)
    batch, queries, keys = (torch.export.Dim(name, min=2) for name in ("batch", "queries", "keys"))
    shapes = (
        ({0: queries}, {0: keys}, {0: batch}) if packed else ({0: batch, 1: queries}, {0: batch, 1: keys})
    )
    exported = torch.export.export(step, first, dynamic_shapes=shapes, strict=strict).module()
    for inputs in others:
        assert all(map(torch.equal, exported(*inputs), step(*inputs)))


def test_compiled_calls_into_views_and_with_dropout(device):
    def step(qkv, out, grad_qkv, offsets):
        q, k, v = qkv.split([2, 1, 1], 1)
        dq, dk, dv = (grad_qkv[:, heads] for heads in (slice(2), slice(2, 3), slice(3, 4)))
        options = {"dropout_p": 0.5, "dropout_seed": torch.randint(2**62, (1,), device=qkv.device)}
        _, lse = jitops.flash_attn_varlen_func(
            q, k, v, offsets, offsets, 9, 9, out=out, return_lse=True, **options
        )
        jitops.flash_attn_varlen_backward(
            q, q, k, v, out, lse, offsets, offsets, 9, 9, dq=dq, dk=dk, dv=dv, **options
        )
        return options, jitops.flash_attn_func(q[None], k[None], v[None], 0.5)

    qkv, offsets = qkv_of(20, device).detach()[0], offsets_of([9, 8], device)
    (q, k, v), out, grad_qkv = qkv.split([2, 1, 1], 1), torch.empty_like(qkv[:, :2]), torch.empty_like(qkv)
    compiled = torch.compile(step, fullgraph=True, backend="inductor" if device == "cuda" else "aot_eager")
    (_, first), (options, second) = (compiled(qkv, out, grad_qkv, offsets) for _ in range(2))
    assert not torch.equal(first, second)
    expected, lse = jitops.flash_attn_varlen_func(q, k, v, offsets, offsets, 9, 9, return_lse=True, **options)
    gradients = jitops.flash_attn_varlen_backward(q, q, k, v, out, lse, offsets, offsets, 9, 9, **options)
    assert torch.equal(out, expected) and torch.equal(grad_qkv, torch.cat(gradients, 1))


@each_kind_on_gpu
def test_a_chain_of_calls_in_a_graph_and_on_a_side_stream(device, kind):
    qkv, offsets = normal(3, 900, 8, 128, dtype=BF16, device=device), offsets_of([300, 0, 500], device)
    where, options = (offsets, offsets, 900, 900), {"causal": True, "deterministic": True}

    def chain(pause=lambda: None):
        q, k, v = qkv
        for _ in range(4):
            out, lse = jitops.flash_attn_varlen_func(q, k, v, *where, return_lse=True, **options)
            pause()
            q, k, v = jitops.flash_attn_varlen_backward(q, q, k, v, out, lse, *where, **options)
            pause()
            v = jitops.flash_attn_func(q[None], k[None], v[None], causal=True)[0]
            pause()
        return torch.stack([out, q, k, v])

    with running_on(kind):
        result, graph = replay_in_graph(chain)
        for lengths in ([100, 600, 200], [7, 129, 300]):
            qkv.normal_(), offsets.copy_(offsets_of(lengths, device))
            graph.replay()
            assert torch.equal(result, chain(torch.cuda.synchronize)) and bool(result.any())
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            assert torch.equal(result, chain())


@pytest.mark.gpu
def test_each_replay_draws_a_new_dropout_mask():
    q = qkv_of(50, "cuda").detach()
    out, graph = replay_in_graph(lambda: jitops.flash_attn_func(q, q, q, 0.5))
    graph.replay()
    first = out.clone()
    graph.replay()
    assert not torch.equal(first, out)


def after_zeros(tensor, size, dim):
    """The tensor at the end of one that has this size along a dimension."""
    shape = [size if i == dim else own for i, own in enumerate(tensor.shape)]
    whole = tensor.new_zeros(shape)
    whole.narrow(dim, size - tensor.shape[dim], tensor.shape[dim]).copy_(tensor)
    return whole


def results_of(forward, inputs, grad_out):
    leaves = [x.requires_grad_() for x in inputs]
    out = forward(*leaves)
    return {
        "out": out.detach(),
        **dict(zip(("dq", "dk", "dv"), torch.autograd.grad(out, leaves, grad_out), strict=True)),
    }


@each_kind_on_gpu
@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize(("lengths", "heads"), [((1024, 64), (16, 2)), ((64, 1024), (16, 16))])
def test_huge_element_counts(device, kind, packed, lengths, heads):
    batch = 1030  # of 2^21 elements each
    problem = Problem(Case([lengths], heads=heads, sizes=(128, 128)), device)
    *inputs, grad_out = (
        after_zeros(x, batch, 0) for x in (problem.q, problem.k, problem.v, problem.grad_out)
    )
    assert max(x.numel() for x in inputs) > 2**31
    offsets = [offsets_of([length] * batch, device) for length in lengths]

    def as_packed(*qkv):
        out = jitops.flash_attn_varlen_func(*(x.flatten(0, 1) for x in qkv), *offsets, *lengths)
        return out.view(grad_out.shape)

    with running_on(kind):
        results = results_of(as_packed if packed else jitops.flash_attn_func, inputs, grad_out)
    problem.verify({name: values[-1:] for name, values in results.items()})
    assert not any(values[:-1].any() for values in results.values())


@each_kind_on_gpu
def test_huge_length_in_linear_memory(device, kind):
    tokens, checked = 128 * 1024, 64
    problem = Problem(
        Case([(checked, tokens)], heads=(2, 2), sizes=(128, 128), options={"causal": True}), device
    )
    q, grad_out = (after_zeros(x, tokens, 1) for x in (problem.q, problem.grad_out))
    inputs = q, problem.k.detach(), problem.v.detach()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    with running_on(kind):
        results = results_of(lambda *qkv: jitops.flash_attn_func(*qkv, causal=True), inputs, grad_out)
    # The output, three gradients, and scratch of about twice q's bytes. The scores would take 1,024 times.
    assert torch.cuda.max_memory_allocated() - before < 6.2 * q.nbytes
    problem.verify({**results, "out": results["out"][:, -checked:], "dq": results["dq"][:, -checked:]})
