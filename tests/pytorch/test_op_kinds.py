"""The kinds of argument and result beyond tensors and numbers, in ops."""

import io
import math
from collections.abc import Sequence

import numpy as np
import pytest
import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensorMode

import jitops

from support import DATA

kernels = jitops.Module("kinds", [DATA / "kinds.cu"])


@jitops.op(kernels)
def echo(
    like: Tensor,
    mode: str = "a",
    dtype: torch.dtype = torch.float16,
    limit: int | None = None,
    scale: float | None = 2,
    *,
    flag: bool | None,
    other: torch.dtype | None = None,
    note: str | None = "é",
    sizes: Sequence[int] = (1, 2),
    weights: list[float] | None = None,
) -> Tensor:
    return like.new_empty(9, dtype=torch.float64)


@jitops.op(kernels)
def weighted_sum(terms: list[Tensor], weights: tuple[float, ...], *, scale: float = 1.0) -> Tensor:
    return torch.empty_like(terms[0])


def _save(ctx, inputs, keyword_only_inputs, output):
    ctx.factors = [weight * keyword_only_inputs["scale"] for weight in inputs[1]]


def _backward(ctx, grad):
    needs = zip(ctx.factors, ctx.needs_input_grad[0], strict=True)
    return [grad * factor if is_needed else None for factor, is_needed in needs], None


weighted_sum.register_autograd(_backward, setup_context=_save)


@jitops.op(kernels, mutates=["targets"])
def add_to_each(targets: list[Tensor], x: Tensor) -> None: ...


@jitops.op(kernels, export_allocates=True)
def positives(x: Tensor) -> Tensor:
    return x.new_empty(torch.library.get_ctx().new_dynamic_size())


@jitops.op(kernels, mutates=["out", "copy"])
def add_table(out: Tensor, table: jitops.HostTensor, copy: jitops.HostTensor | None = None) -> None: ...


def model(x):
    a, b = x + 1, x + 2
    add_to_each([a, b], x)
    total = weighted_sum((a, b), [1.0, -2], scale=3.0)
    given = echo(
        x, "bc", torch.int8, 5, None, flag=False, other=x.dtype, note=None, sizes=x.shape, weights=(0.5, 1.0)
    )
    return total, given, echo(x, flag=None), positives(total) * 2


class Model(torch.nn.Module):
    def forward(self, x):
        return model(x)


def saved_and_loaded(x):
    torch.export.save(torch.export.export(Model(), (x,), strict=False), file := io.BytesIO())
    return torch.export.load(io.BytesIO(file.getvalue())).module()


WAYS = {
    "eager": lambda x: model,
    "compile": lambda x: torch.compile(model, fullgraph=True, backend="aot_eager", dynamic=True),
    "inductor": lambda x: torch.compile(model, fullgraph=True),
    "export": lambda x: torch.export.export(Model(), (x,), strict=True).module(),
    "saved": saved_and_loaded,
}


@pytest.mark.parametrize(
    "way", [pytest.param(way, marks=[pytest.mark.slow] * (way == "inductor")) for way in WAYS]
)
def test_every_kind_reaches_the_export(way):
    # Older versions of torch need this beside fullgraph.
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        function = WAYS[way](torch.zeros(3))
        for x in (torch.tensor([-3.0, 0, -2]), torch.tensor([1.0, -4, 2])):
            total, given, defaults, kept = function(x)
            assert torch.equal(total, -6 * x - 9) and torch.equal(kept, 2 * total[total > 0])
            assert given.tolist() == [ord("b") + ord("c"), 8, 5, -7, 0, 32, -7, 3, 1.5]
            assert defaults.tolist() == [ord("a"), 216, -7, 2, -7, -7, 2, 12, -7]


def test_torch_ops_knows_the_defaults():
    x = torch.ones(2)
    assert torch.equal(echo.overload(x, flag=True, note="é"), echo(x, flag=True))
    assert weighted_sum.overload([x], [2.0]).tolist() == [2, 2]
    assert "=" not in str(jitops.rms_norm.overload._schema)
    with pytest.raises(TypeError, match="takes 2 positional arguments"):
        weighted_sum([x], [2.0], 1.0)


def test_a_default_that_no_schema_holds_still_serves_the_function():
    @jitops.op(kernels, export="weighted_sum")
    def unbounded(terms: list[Tensor], weights: Sequence[float] = (1,), scale: float = math.inf) -> Tensor:
        return torch.empty_like(terms[0])

    assert unbounded([torch.ones(1)]).item() == math.inf
    with pytest.raises(NotImplementedError, match="unbounded has no backward"):
        unbounded([torch.ones(1, requires_grad=True)]).backward()


def test_opcheck(device):
    x = torch.randn(2, 8, device=device)
    torch.library.opcheck(add_to_each.overload, ([x[0].clone(), x[1].clone()], x[0]))
    torch.library.opcheck(
        weighted_sum.overload, ([x[0], x[1].clone().requires_grad_()], [1.0, 2.0]), {"scale": 3.0}
    )
    torch.library.opcheck(positives.overload, (x[0],))


def test_gradients_reach_into_lists_or_are_refused():
    a, b, c = torch.ones(2, requires_grad=True), torch.ones(2), torch.ones(2, requires_grad=True)
    for function in (weighted_sum, torch.compile(weighted_sum, fullgraph=True, backend="aot_eager")):
        gradients = torch.autograd.grad(function([a, b, c], [1.0, 2.0, 3.0], scale=2.0).sum(), [a, c])
        assert [gradient.tolist() for gradient in gradients] == [[2, 2], [6, 6]]
    with pytest.raises(RuntimeError, match=r"its targets\[1\] requires grad"):
        add_to_each([b, a], b)
    with pytest.raises(NotImplementedError, match="positives has no backward"):
        positives(a).sum().backward()


def test_a_backward_may_not_leave_out_a_needed_gradient():
    @jitops.op(kernels, export="weighted_sum")
    def by_keyword(*, terms: list[Tensor], weights: list[float], scale: float) -> Tensor:
        return torch.empty_like(terms[0])

    x = torch.ones(1, requires_grad=True)
    for returned, problem in [((), "a gradient for each of"), (([x, x],), "a list of 1 for terms")]:
        by_keyword.register_autograd(lambda ctx, grad, returned=returned: returned)
        with pytest.raises(RuntimeError, match=problem):
            by_keyword(terms=[x], weights=[1.0], scale=1.0).backward()


@pytest.mark.parametrize("call", [add_to_each, add_to_each.overload], ids=["direct", "dispatcher"])
def test_writing_a_saved_tensor_in_a_list_is_noticed(call):
    weight, saved = torch.ones(4, requires_grad=True), torch.ones(4)
    loss = (weight * saved).sum()
    call([torch.ones(4), saved], torch.ones(4))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("requires_grad", [False, True], ids=["direct", "recorded"])
@pytest.mark.parametrize(
    ("message", "call"),
    [
        ("mode must be (a )?str", lambda x: echo(x, 1, flag=None)),
        ("dtype must be (a )?dtype", lambda x: echo(x, "a", "int8", flag=None)),
        ("limit must be (an )?int or None", lambda x: echo(x, limit=0.5, flag=None)),
        (r"weights\[0\] must be (a )?float", lambda x: weighted_sum([x], ["1"])),
        ("weights must be a list", lambda x: weighted_sum([x], 1.0)),
        ("terms must be a list", lambda x: weighted_sum(x, [1.0])),
        (r"terms\[1\] must be a torch.Tensor", lambda x: weighted_sum([x, None], [1.0, 1.0])),
        (
            r"terms\[1\]: expected a float32 tensor, got int32",
            lambda x: weighted_sum([x, x.int()], [1.0, 1.0]),
        ),
    ],
)
def test_an_error_names_the_stubs_parameter(requires_grad, message, call):
    with pytest.raises(TypeError, match=message):
        call(torch.ones(2, requires_grad=requires_grad))


def test_stubs_that_cannot_work_are_refused():
    def nested(x: list[list[int]]) -> None: ...
    def maybe_list(x: list[Tensor] | None) -> None: ...
    def nothing(x: Tensor) -> None: ...

    for stub in (nested, maybe_list):
        with pytest.raises(TypeError, match="annotate x"):
            jitops.op(kernels)(stub)
    with pytest.raises(TypeError, match="must return one Tensor"):
        jitops.op(kernels, export_allocates=True)(nothing)

    @jitops.op(kernels, export="positives")
    def allocates_itself(x: Tensor) -> Tensor:
        return torch.empty_like(x)

    with pytest.raises(TypeError, match=r"is Tensor\(Tensor\) in C.*pass export_allocates=True"):
        allocates_itself(torch.ones(1))


@pytest.mark.filterwarnings("ignore:.*(Graph break|does not know how to trace)")
def test_numpy_scalars_under_torch_compile():
    def function(x, scale, limit, flag):
        return echo(x, limit=limit, scale=scale, flag=flag, weights=[scale, 1.0])

    x, whole = torch.ones(1), torch.compile(function, backend="aot_eager", fullgraph=True)
    for scale in (np.float64(0.5), np.float64(3)):
        assert torch.equal(whole(x, scale, 1, True), function(x, float(scale), 1, True))
    torch.compiler.reset()
    # torch.compile breaks its graph to read some of these.
    compiled = torch.compile(function, backend="aot_eager")
    truth = np.bool_ if torch.__version__ >= "2.13" else np.int8  # Dynamo itself fails on it in 2.6
    for scalars in [(np.float32(2), np.int64(3), truth(1)), (np.float32(4), np.int64(5), truth(0))]:
        expected = function(x, *(scalar.item() for scalar in scalars))
        assert torch.equal(compiled(x, *scalars), expected)
        assert function(x.to("meta"), *scalars).is_meta


def test_a_host_tensor_beside_a_gpus_can_be_traced():
    with FakeTensorMode():
        result = weighted_sum([torch.empty(4, device="cuda"), torch.empty(4)], [1.0, 1.0])
    assert result.is_cuda


@pytest.mark.parametrize("compiled", [False, True])
def test_host_tensors(device, compiled):
    def function(x, table):
        add_table(out := torch.empty_like(x), table)
        return weighted_sum([out, table], [1.0, 1.0])

    table = torch.arange(2.0, 6.0)
    function = torch.compile(function, fullgraph=True, backend="aot_eager") if compiled else function
    result = function(torch.ones(4, device=device), table.pin_memory() if device == "cuda" else table)
    assert result.tolist() == [6, 9, 12, 15]
