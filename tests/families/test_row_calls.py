"""What every family but attention must take: a batch of any size, and NumPy's scalars."""

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

import jitops

from support import REPOSITORY
from support.row_calls import CALLS, assert_same, check_empty_batch_and_numpy_scalars, inputs_of, normal, run

every_call = pytest.mark.parametrize("name", CALLS)


class Calling(torch.nn.Module):
    def __init__(self, name):
        super().__init__()
        self.name = name

    def forward(self, *tensors):
        return run(self.name, *tensors)


def dynamic_shapes(name):
    batch = torch.export.Dim("batch")

    def size(empty, one):
        return None if empty == one else batch if (empty, one) == (0, 1) else (one - empty) * batch + empty

    pairs = zip(inputs_of(name, 0), inputs_of(name, 1), strict=True)
    return (tuple(tuple(map(size, empty.shape, one.shape)) for empty, one in pairs),)


@every_call
def test_an_exported_graph_takes_any_batch(name):
    exported = torch.export.export(Calling(name), inputs_of(name, 3), dynamic_shapes=dynamic_shapes(name))
    # torch itself refuses 0 for a size that is a multiple of the batch.
    for batch in (1, 7) if name in ("mxfp8", "projection", "rope_of_packed_sequences") else (0, 1, 7):
        inputs = inputs_of(name, batch)
        assert_same(exported.module()(*inputs), run(name, *inputs))


@every_call
def test_one_compiled_graph_takes_any_batch(name):
    torch.compiler.reset()
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(Calling(name), fullgraph=True, dynamic=True, backend=counter)
    for batch in (5, 2, 4, 33):
        inputs = inputs_of(name, batch)
        assert_same(compiled(*inputs), run(name, *inputs))
    assert counter.frame_count == 1


@every_call
def test_an_empty_batch_and_numpy_scalars(name):
    check_empty_batch_and_numpy_scalars(name)


FALLING_BACK = """
import torch, jitops
from support.row_calls import CALLS, check_empty_batch_and_numpy_scalars, normal
for name in CALLS:
    check_empty_batch_and_numpy_scalars(name)
weight = normal(64).requires_grad_()
jitops.rms_norm(normal(0, 64), weight, 1e-6).sum().backward()
assert not weight.grad.any()
"""


def test_an_empty_batch_and_numpy_scalars_under_the_fallback(project):
    code = f"import sys; sys.path.append({str(REPOSITORY / 'tests')!r})\n{FALLING_BACK}"
    assert "falls back" in project.run(code, env={"JITOPS_NO_BUILD": 1, "JITOPS_FALLBACK": 1}).stderr


def test_one_compiled_backward_takes_any_batch():
    def loss(x, weight, freqs):
        return (
            jitops.rope_fwd(jitops.rms_norm(x, weight, 1e-6), freqs, 0, False, False).float().square().sum()
        )

    torch.compiler.reset()
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(loss, fullgraph=True, dynamic=True, backend=counter)
    # The last has as many elements as the norm's scratch memory.
    for steps, batch in ((5, 3), (2, 2), (4, 33), (3, 1400)):
        leaves = normal(steps, batch, 4, 256).requires_grad_(), normal(256).requires_grad_()
        freqs = normal(7, 256, dtype=torch.float32)
        assert_same(*(torch.autograd.grad(f(*leaves, freqs), leaves) for f in (compiled, loss)))
    assert counter.frame_count == 1
