import inspect

import numpy as np
import pytest
import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils._python_dispatch import TorchDispatchMode

import jitops

from support import DATA
from support.numerics import replay_in_graph

kernels = jitops.Module("exports", sources=[DATA / "exports.cu"])


@jitops.op(kernels, mutates=["out"], export="scale")
def scale_into(out: Tensor, x: Tensor, factor: float = 2.0) -> None:
    """Writes x * factor."""


@jitops.op(kernels)
def scale(x: Tensor, factor: float) -> Tensor:
    return torch.empty_like(x)


@jitops.op(kernels)
def affine(x: Tensor, bias: Tensor | None = None, factor: float = 1.0) -> Tensor:
    return torch.empty_like(x)


@jitops.op(kernels)
def two_scales(x: Tensor) -> tuple[Tensor, Tensor]:
    return torch.empty_like(x), torch.empty_like(x)


@jitops.op(kernels)
def stride(x: Tensor, dim: int) -> int: ...


scale.register_autograd(
    lambda ctx, grad: (scale(grad.contiguous(), ctx.factor), None),
    setup_context=lambda ctx, inputs, output: setattr(ctx, "factor", inputs[1]),
)


def model(x):
    out = torch.empty_like(x)
    scale_into(out, x + 1)
    twice, thrice = two_scales(out)
    return affine(twice, thrice, factor=0.5)


def test_an_op_is_called_like_its_stub(device):
    x = torch.arange(8.0, device=device)
    assert torch.equal(model(x), 8 * (x + 1))
    assert torch.equal(affine(factor=3.0, x=x), 3 * x)
    assert stride(x[::2], 0) == stride.overload(x[::2], 0) == 2
    assert list(inspect.signature(scale_into).parameters) == ["out", "x", "factor"]
    assert scale_into.__doc__ == "Writes x * factor."
    with pytest.raises(TypeError, match="missing 1 required positional argument: 'factor'"):
        scale(x)


def test_opcheck(device):
    x = torch.randn(8, device=device)
    torch.library.opcheck(scale_into.overload, (torch.empty_like(x), x, 2.0))
    torch.library.opcheck(affine.overload, (x, None, 2.0))
    torch.library.opcheck(scale.overload, (x.requires_grad_(), 2.0))


TRACERS = {
    "compile": lambda f, x: torch.compile(f, fullgraph=True),
    "make_fx": lambda f, x: make_fx(f)(x),
    "make_fx_symbolic": lambda f, x: make_fx(f, tracing_mode="symbolic")(x),
    "pre_dispatch": lambda f, x: make_fx(f, pre_dispatch=True)(x),
    "export": lambda f, x: torch.export.export(
        type("M", (torch.nn.Module,), {"forward": lambda _, x: f(x)})(), (x,)
    ).module(),
}


@pytest.mark.parametrize("tracer", TRACERS)
def test_tracers_see_the_op(device, tracer):
    traced = TRACERS[tracer](model, torch.zeros(8, device=device))
    x = torch.arange(8.0, device=device)
    assert torch.equal(traced(x), 8 * (x + 1))


@pytest.mark.filterwarnings("ignore:.*torch.jit.trace", "ignore:There is a performance drop")
def test_transforms_modes_and_unusual_tensors_take_the_dispatcher():
    x = torch.arange(8.0)
    assert torch.equal(torch.jit.trace(lambda x: scale(x, 2.0), x * 0)(x), 2 * x)
    assert torch.equal(torch.vmap(lambda row: scale(row, 2.0))(x.view(2, 4)), 2 * x.view(2, 4))
    assert torch.equal(scale(TwoTensor(x, -x), 2.0).b, -2 * x)
    assert torch.equal(scale(torch._neg_view(x), 2.0), -2 * x)
    assert scale(x.to("meta"), 2.0).is_meta
    out = torch.empty(8)
    scale_into(out, torch._neg_view(x))
    assert torch.equal(out, -2 * x)
    with pytest.raises(ValueError, match="cannot write out"):
        scale_into(torch._neg_view(out), x)

    seen = []

    class Spy(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append(func)
            return func(*args, **(kwargs or {}))

    with Spy():
        scale(x, 2.0)
        scale(x.requires_grad_(), 2.0)
    assert seen == [scale.overload] * 2


@pytest.mark.parametrize("call", [scale_into, scale_into.overload], ids=["direct", "dispatcher"])
def test_writing_a_saved_tensor_is_noticed_by_autograd(call):
    weight, saved = torch.ones(4, requires_grad=True), torch.ones(4)
    loss = (weight * saved).sum()
    call(saved, torch.ones(4), 6.0)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_gradients_are_computed_or_refused(device):
    x = torch.nn.Parameter(torch.ones(4, device=device))
    for function in (scale, scale.overload, torch.compile(scale, fullgraph=True)):
        assert torch.autograd.grad(function(x, 3.0).sum(), x)[0].tolist() == [3] * 4
    negated = scale(torch._neg_view(x), 3.0)
    assert negated.tolist() == torch.autograd.grad(negated.sum(), x)[0].tolist() == [-3] * 4
    with pytest.raises(NotImplementedError, match="affine has no backward"):
        affine(x).sum().backward()
    with pytest.raises(RuntimeError, match="has no backward, but its x requires grad"):
        scale_into(torch.empty_like(x), x)
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward-mode"):
        scale(forward_ad.make_dual(x.detach(), x.detach()), 2.0)
    for no_gradients in (torch.no_grad, torch.inference_mode):
        with no_gradients():
            scale_into(out := torch.empty_like(x), x)
        assert out.tolist() == [2] * 4


@pytest.mark.parametrize("excluded", [torch.inference_mode, torch._C._AutoDispatchBelowAutograd])
def test_nothing_is_recorded_where_torch_excludes_autograd(excluded):
    x = torch.nn.Parameter(torch.ones(4))
    with excluded(), torch.enable_grad():
        results = [x * 3, scale.overload(x, 3.0), scale(x, 3.0)]
    assert [(result.tolist(), result.requires_grad) for result in results] == [([3] * 4, False)] * 3


@pytest.mark.skipif(not hasattr(torch.library, "register_autocast"), reason="this torch has no such rules")
def test_a_recorded_call_obeys_the_ops_autocast_rule():
    @jitops.op(kernels, export="scale")
    def scale_in_float32(x: Tensor, factor: float) -> Tensor:
        return torch.empty_like(x)

    torch.library.register_autocast(scale_in_float32.overload, "cpu", torch.float32)
    with torch.autocast("cpu"):
        result = scale_in_float32(torch.ones(4, dtype=torch.bfloat16, requires_grad=True), 3.0)
    assert (result.dtype, result.tolist(), result.requires_grad) == (torch.float32, [3] * 4, True)


def test_a_scalar_result_is_not_baked_into_a_graph():
    compiled = torch.compile(lambda x: x * stride(x, 0), backend="aot_eager")
    assert [compiled(torch.ones(12)[::step])[0] for step in (2, 3)] == [2, 3]


def test_a_stub_that_disagrees_with_its_export_is_refused_at_load():
    @jitops.op(kernels, export="scale")
    def hides_a_write(out: Tensor, x: Tensor, factor: float) -> None: ...

    @jitops.op(kernels, export="scale", mutates=["out"])
    def takes_an_int(out: Tensor, x: Tensor, factor: int) -> None: ...

    x = torch.ones(4)
    with pytest.raises(
        TypeError, match=r"void\(MutTensor, Tensor, float\) in C.*void\(Tensor, Tensor, float\)"
    ):
        hides_a_write(x, x, 2.0)
    with pytest.raises(TypeError, match=r"asks for void\(MutTensor, Tensor, int\)"):
        takes_an_int(x, x, 2)
    assert x.tolist() == [1] * 4


def test_bad_stubs_are_refused_when_declared():
    def untyped(x): ...
    def returns_text(x: Tensor) -> str: ...
    def fine(x: Tensor) -> None: ...

    with pytest.raises(TypeError, match="annotate x"):
        jitops.op(kernels)(untyped)
    with pytest.raises(TypeError, match="must return"):
        jitops.op(kernels)(returns_text)
    with pytest.raises(ValueError, match=r"mutates names \['y'\]"):
        jitops.op(kernels, mutates=["y"])(fine)
    with pytest.raises(TypeError, match=r"write @jitops\.op\(kernels\)"):
        jitops.op(fine)


def test_an_op_declared_again_runs_its_new_code(project):
    def declare():
        @jitops.op(project.module())
        def answer() -> int: ...

        return answer

    first = declare()
    assert first.overload() == 1
    project.set_answer(2)
    assert (declare().overload(), first.overload()) == (2, 1)


def test_compile_before_the_first_build_traces_no_loader_code(project, device):
    result = project.run(f"""
import torch, jitops
from torch._dynamo.utils import counters
x = torch.full((2, 8), 3.0, device={device!r})
y = torch.compile(lambda x: jitops.rms_norm(x, x[0], 0.0) + 1, fullgraph=True, backend="aot_eager")(x)
torch.testing.assert_close(y, x + 1)
assert not counters["graph_break"] and counters["stats"]["unique_graphs"] == 1
""")
    assert result.compiled


@pytest.mark.gpu
def test_cuda_graphs():
    x = torch.zeros(8, device="cuda")
    result, graph = replay_in_graph(lambda: model(x))
    x.fill_(1)
    graph.replay()
    assert result.tolist() == [16] * 8


@pytest.mark.gpu
def test_a_first_call_may_come_during_capture(project):
    project.run(f"""
import torch, jitops
kernels = jitops.Module("exports", [{str(DATA / "exports.cu")!r}])
x, graph = torch.zeros(2, 8, device="cuda"), torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    y = jitops.rms_norm(x, x[0], 0.0)
    kernels.scale(y, y, 2.0)
x.fill_(3)
graph.replay()
torch.testing.assert_close(y, 2 * x)
""")


@pytest.mark.gpu
def test_a_child_forked_after_import_can_use_the_gpu(project):
    project.run("""
import os, torch, jitops
jitops.rms_norm
if os.fork() == 0:
    x = torch.full((2, 8), 3.0, device="cuda")
    os._exit(0 if torch.allclose(jitops.rms_norm(x, x[0], 0.0), x) else 1)
assert os.wait()[1] == 0
""")


def test_the_dispatchers_path_refuses_what_the_direct_one_does():
    x = torch.ones(4, requires_grad=True)
    with pytest.raises(ValueError, match="bias is on the meta device"):
        affine(x.detach(), x.detach().to("meta"))
    for factor in (None, "2", torch.tensor(2.0)):
        for tensor in (x, x.detach()):
            with pytest.raises(TypeError, match=r"factor must be (a )?float"):
                scale(tensor, factor)
    with pytest.raises(NotImplementedError, match=r"not under torch\.func"):
        torch.func.grad(lambda x: scale(x, 2.0).sum())(x)


def test_a_users_op_cannot_take_a_shipped_name(project):
    project.run("""
import torch, jitops, ops
@jitops.op(ops.kernels, name="rms_norm")
def answer() -> int: ...
assert answer.overload is torch.ops.jitops_ext.rms_norm.default
assert jitops.rms_norm.overload is torch.ops.jitops.rms_norm.default
assert jitops.ops.triton.activation.act_mul_and_fp8_group_quant and jitops.ops.triton.rope.rope
""")


MARK = """
#include <jitops/op.h>
void mark(jitops::MutTensor out, jitops::Tensor x) { *out.data<float>() = MARK; }
JITOPS_EXPORT(mark);
"""


def marks(*values):
    return jitops.load_inline("marks", MARK, language="cpp", variants={"MARK": values})


def choosing(module):
    """A function that runs an op whose `variant` gives its argument."""
    choices = []

    @jitops.op(module, variant=lambda x: choices[-1])
    def mark(x: Tensor) -> Tensor:
        return torch.empty_like(x)

    return lambda choice: choices.append(choice) or mark(torch.zeros(1)).item()


@pytest.mark.parametrize("module", [marks(1, 2), marks(1), marks(1, 3).variant(MARK=1)], ids=repr)
def test_a_choice_is_checked_however_many_variants_there_are(module):
    run = choosing(module)
    assert [run(choice) for choice in (True, 1, "1", (1,), np.int64(1))] == [1] * 5
    for choice in (3, 1.5, (0,), None):
        with pytest.raises(ValueError, match="marks does not support MARK="):
            run(choice)
    with pytest.raises(ValueError, match=r"gave \(1, 1\), but module marks takes one value for each of"):
        run((1, 1))


def test_equal_choices_may_be_different_variants():
    run = choosing(marks(0.0, -0.0))
    assert [str(run(choice)) for choice in (0.0, -0.0, (0.0,), (-0.0,))] == ["0.0", "-0.0"] * 2
    with pytest.raises(ValueError, match=r"does not support MARK=0\. "):
        run(False)


def test_a_module_without_variants_offers_no_choice():
    run = choosing(jitops.load_inline("other_marks", MARK, language="cpp", defines={"MARK": 3}))
    assert run(None) == run(()) == 3
    with pytest.raises(ValueError, match="gave 64, but module other_marks has no variants"):
        run(64)


def test_the_limit_on_arguments():
    def taking(count):
        parameters = ", ".join(f"int a{i}" for i in range(count - 1))
        source = f"void last(jitops::MutTensor out, {parameters}) {{ *out.data<float>() = a{count - 2}; }}"
        module = jitops.load_inline("many", f"#include <jitops/op.h>\n{source}\nJITOPS_EXPORT(last);")
        scope = {"torch": torch, "__name__": __name__}
        stub = ", ".join(f"a{i}: int" for i in range(count - 1))
        exec(f"def last({stub}) -> torch.Tensor: return torch.empty(1)", scope)
        return module, scope["last"]

    module, stub = taking(64)
    assert jitops.op(module)(stub)(*range(63)).item() == 62
    module, stub = taking(65)
    with pytest.raises(TypeError, match=r"last has 65 parameters and tensor results, but .* at most 64"):
        jitops.op(module)(stub)
    with pytest.raises(jitops.BuildError, match="an export takes at most 64 arguments"):
        module.build("cpu")


def test_a_variant_function_may_choose_another_module_or_the_fallback():
    first = marks(1, 2)
    second = jitops.load_inline("other_marks", MARK, language="cpp", defines={"MARK": 3})

    def in_torch(out, x):
        out.fill_(4)

    @jitops.op(
        first, variant=lambda x: [1, first.variant(MARK=2), second, in_torch][int(x)], fallback=in_torch
    )
    def mark(x: Tensor) -> Tensor:
        return torch.empty_like(x)

    for call in (mark, mark.overload):
        assert [call(torch.tensor(float(i))).item() for i in range(4)] == [1, 2, 3, 4]
