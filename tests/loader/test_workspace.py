import pytest
import torch

import jitops

from support import DATA

kernels = jitops.Module("exports", sources=[DATA / "exports.cu"])


class Older(torch.Tensor):
    """As tensors are before torch 2.10."""

    __dlpack_c_exchange_api__ = None


@jitops.op(kernels)
def through_workspaces(x: torch.Tensor, steps: int) -> torch.Tensor:
    return torch.empty_like(x)


@pytest.mark.parametrize("kind", [torch.Tensor, Older])
@pytest.mark.parametrize("steps", [1, 20])
def test_each_workspace_of_a_call_is_its_own(device, kind, steps):
    x = torch.arange(100.0, device=device)
    out = torch.full_like(x, torch.nan)
    kernels.through_workspaces(out.as_subclass(kind), x, steps)
    assert torch.equal(out, x * 2**steps)


def test_it_is_aligned_and_null_when_empty(device):
    x = torch.ones(1, device=device)
    addresses = [kernels.workspace_address(x, size) for size in (1, 3, 257, 100_001)]
    assert all(address and address % 256 == 0 for address in addresses)
    assert kernels.workspace_address(x, 0) == 0


def test_it_is_poisoned_on_the_host():
    kernels.read_workspace(out := torch.zeros(8))
    assert out.isnan().all()


def test_a_size_that_cannot_be_had(device):
    x = torch.ones(1, device=device)
    with pytest.raises(MemoryError if device == "cpu" else torch.OutOfMemoryError):
        kernels.workspace_address(x, 2**50)
    with pytest.raises(ValueError, match="workspace of -1 bytes"):
        kernels.workspace_address(x, -1)
    assert kernels.workspace_address(x, 1)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", [torch.Tensor, Older])
def test_torch_lends_it_and_gets_it_back(kind):
    x = torch.ones(1, device="cuda").as_subclass(kind)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    kernels.workspace_address(x, 2**20)
    assert torch.cuda.max_memory_allocated() >= before + 2**20
    assert torch.cuda.memory_allocated() <= before


@pytest.mark.gpu
def test_in_a_cuda_graph():
    x = torch.ones(1000, device="cuda")
    through_workspaces(x, 3)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = through_workspaces(x, 3)
    others = [torch.zeros_like(x) for _ in range(8)]
    x.fill_(2)
    graph.replay()
    assert (out == 16).all() and not any(other.any() for other in others)


@pytest.mark.gpu
def test_under_torch_compiles_cuda_graphs():
    compiled = torch.compile(lambda x: through_workspaces(x + 1, 3), mode="reduce-overhead", fullgraph=True)
    for value in range(4):
        assert (compiled(torch.full([1000], float(value), device="cuda")) == 8 * (value + 1)).all()


@pytest.mark.gpu
def test_cupys_pool_lends_it():
    cupy = pytest.importorskip("cupy")
    x, pool = cupy.arange(100, dtype=cupy.float32), cupy.cuda.MemoryPool()
    with cupy.cuda.using_allocator(pool.malloc):
        kernels.through_workspaces(x, x, 2)
    assert pool.total_bytes() > 0 and pool.used_bytes() == 0
    assert x.tolist() == list(range(0, 400, 4))
    with pytest.raises(cupy.cuda.memory.OutOfMemoryError):
        kernels.workspace_address(x, 2**50)


@pytest.mark.gpu
def test_the_driver_lends_it_to_other_producers():
    class Foreign:
        def __dlpack__(self, **_):
            return torch.to_dlpack(x)

    x = torch.ones(100, device="cuda")
    kernels.through_workspaces(Foreign(), Foreign(), 2)
    assert (x == 4).all()
