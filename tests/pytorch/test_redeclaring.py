"""An op that is declared again, as in a notebook or by a function that makes ops."""

import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import make_fx

import jitops

SOURCE = """#include <jitops/op.h>
template <int Factor>
void times(jitops::MutTensor out, jitops::Tensor x) {
  for (int64_t i = 0; i < x.numel(); ++i) out.data<float>()[i] = Factor * x.data<float>()[i];
}
JITOPS_EXPORT_AS(times2, times<2>);
JITOPS_EXPORT_AS(times3, times<3>);
JITOPS_EXPORT_AS(times4, times<4>);
"""
kernels = jitops.load_inline("times", SOURCE, language="cpp")


def declare(name, factor):
    @jitops.op(kernels, export=f"times{factor}", name=name)
    def times(x: Tensor) -> Tensor:
        return torch.empty_like(x)

    times.register_autograd(lambda context, grad: factor * grad)
    return times


def factor_of(function):
    x = torch.ones(1, requires_grad=True)
    y = function(x)
    assert y.item() == torch.autograd.grad(y, x)[0].item() == function(x.detach()).item()
    return y.item()


def compiled(function):
    return torch.compile(function, fullgraph=True, backend="aot_eager")


def test_the_name_runs_the_latest_declaration_and_each_function_its_own():
    def by_name(x):
        return torch.ops.jitops_ext.again(x)

    named = [by_name, compiled(by_name), lambda x: torch.ops.jitops_ext.again.default(x)]
    own = []
    for factor in (2, 3, 4):
        op = declare("again", factor)
        own.append([op, op.overload, compiled(op)])
        assert [factor_of(function) for function in named] == [factor] * 3
        for earlier, functions in enumerate(own, start=2):
            assert [factor_of(function) for function in functions] == [earlier] * 3
    assert factor_of(compiled(lambda x: own[0][1](x))) == 2


def test_a_declaration_may_change_the_schema():
    first = declare("changed", 2)

    @jitops.op(kernels, export="times3", name="changed", mutates=["out"])
    def second(out: Tensor, x: Tensor) -> None: ...

    def by_name(x):
        torch.ops.jitops_ext.changed(out := torch.empty_like(x), x)
        return out

    x = torch.ones(1)
    assert by_name(x).item() == compiled(by_name)(x).item() == 3
    assert factor_of(first) == factor_of(compiled(first)) == make_fx(lambda x: first(x))(x)(x).item() == 2
    torch.library.opcheck(first.overload, (x,))


def test_a_name_that_an_earlier_op_was_moved_to_can_be_declared():
    ops = [declare(name, factor) for name, factor in [("n", 2), ("n", 3), ("n_1", 4), ("n_2", 2)]]
    x = torch.ones(1)
    assert [make_fx(op.overload)(x)(x).item() for op in ops] == [2, 3, 4, 2]
    assert [factor_of(getattr(torch.ops.jitops_ext, name)) for name in ("n", "n_1", "n_2")] == [3, 4, 2]
