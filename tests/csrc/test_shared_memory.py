"""CUDA grants a kernel more than 48 KiB, static and dynamic together, only when asked."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import jitops

from support import DATA

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(bool(torch.version.hip), reason="HIP has no such limit")]
STATIC_KIB = 20
KERNEL, TWIN_KERNEL, LAUNCH = range(3)


def declare():
    return jitops.Module(
        "shared_memory", [DATA / "shared_memory_host.cu"], code_objects=[DATA / "shared_memory.cu"]
    )


def check(module, way, dynamic_kib, view=lambda data: data):
    data = torch.randint(1 << 30, [(STATIC_KIB + dynamic_kib) * 256], dtype=torch.int32, device="cuda")
    expected = data.flip(0)
    module.reverse(view(data), way)
    assert torch.equal(data, expected)


@pytest.mark.parametrize("ways", [(KERNEL, TWIN_KERNEL), (LAUNCH, LAUNCH)])
def test_a_small_launch_does_not_lower_the_limit_of_a_large_one(ways):
    modules = declare(), declare()
    for large in (16, 28, 29, 30, 33, 70):
        for module in modules:
            for way, kib in [(ways[0], large), (ways[1], 1), (ways[0], large), (ways[1], 0)]:
                check(module, way, kib)


@pytest.mark.parametrize("way", [KERNEL, LAUNCH])
def test_all_of_the_devices_shared_memory_and_no_more(way):
    module = declare()
    most = torch.cuda.get_device_properties(0).shared_memory_per_block_optin // 1024 - STATIC_KIB
    with pytest.raises(jitops.LaunchError):
        check(module, way, most + 1)
    check(module, way, most)


@pytest.mark.parametrize("ways", [(KERNEL, TWIN_KERNEL), (LAUNCH, LAUNCH)])
def test_threads_do_not_lower_each_others_limit(ways):
    class WithoutTheGil:
        """The launcher lets other threads run during a call with an array of an unknown library."""

        def __init__(self, data):
            self.data = data

        def __dlpack__(self):
            return self.data.__dlpack__()

    module = declare()

    def repeat(thread):
        for _ in range(200):
            check(module, ways[thread % 2], 34 + 10 * thread, WithoutTheGil)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(repeat, range(4)))


def test_a_first_large_launch_may_be_captured(project):
    module, data = declare(), torch.arange(20000, dtype=torch.int32, device="cuda")
    module.build()
    expected = data.flip(0)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        for way in (KERNEL, TWIN_KERNEL, LAUNCH):
            module.reverse(data, way)
    graph.replay()
    assert torch.equal(data, expected)
