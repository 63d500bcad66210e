import re

import pytest

from jitops.base import paths
from jitops.build import toolchains
from jitops.build.probes import which
from jitops.cli import main

from support import on

KERNELS = """\
template <int Size>
__global__ void tiled(float* x) {
  __shared__ float tile[Size];
  tile[threadIdx.x] = x[threadIdx.x];
  __syncthreads();
  *x = tile[int(*x)];
}
template __global__ void tiled<N>(float*);

// It has room for few registers, and needs many.
extern "C" __global__ void __launch_bounds__(1024, 2) crowded(float* x, int rounds) {
  float held[200];
  _Pragma("unroll") for (int i = 0; i < 200; ++i) held[i] = x[i * 1024 + threadIdx.x];
  for (; rounds--;) _Pragma("unroll") for (int i = 0; i < 200; ++i) held[i] *= held[(i + 77) % 200];
  _Pragma("unroll") for (int i = 0; i < 200; ++i) x[i * 1024 + threadIdx.x] = held[i];
}
"""
COMPILERS = [on("cuda", "sm_90", ""), on(toolchains.NVRTC, "sm_90", "1"), on("hip", "gfx950", "")]


@pytest.fixture
def inspect(project, monkeypatch, capsys):
    project.write("kernels.cu", KERNELS)
    project.declare(
        "code_objects=[here / 'kernels.cu'], variants={'N': int}, prebuild=[{'N': 64}, {'N': 32}]"
    )
    monkeypatch.chdir(project.root)

    def run(*arguments, status=0):
        assert main(["inspect", "ops.py", *arguments]) == status
        return "".join(capsys.readouterr())

    return run


@pytest.mark.slow
@pytest.mark.parametrize(("arch", "is_by_nvrtc"), COMPILERS)
def test_each_kernels_registers_spills_and_shared_memory(inspect, monkeypatch, arch, is_by_nvrtc):
    monkeypatch.setenv("JITOPS_NVRTC", is_by_nvrtc)
    report = inspect("--arch", arch, "--variant", "N=300")
    rows = {name: rest for name, *rest in (re.split(r"  +", line) for line in report.splitlines()[2:])}
    assert rows["tiled<300>"][2:] == ["0", "0", "1200"]
    source, registers, spilled, stack, shared = rows["crowded"]
    assert (source, shared) == ("kernels.cu", "0") and int(spilled) > 0 and int(stack) > 0
    assert 16 < int(registers.split()[0]) <= 128


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arch", "is_by_nvrtc", "option", "barrier"),
    [
        on("cuda", "sm_90", "", "--ptx", "bar.sync"),
        on(toolchains.NVRTC, "sm_90", "1", "--ptx", "bar.sync"),
        on(toolchains.NVRTC, "sm_90", "1", "--asm", "BAR.SYNC"),
        on("hip", "gfx950", "", "--asm", "s_barrier"),
    ],
)
def test_the_code_of_one_kernel(inspect, missing, monkeypatch, arch, is_by_nvrtc, option, barrier):
    monkeypatch.setenv("JITOPS_NVRTC", is_by_nvrtc)
    if barrier == "BAR.SYNC" and not (which("nvdisasm") or paths.in_wheels("nvidia/cu*/bin/nvdisasm")):
        missing("nvdisasm is not installed")
    code = inspect("--arch", arch, option, "--kernel", "tiled<64>")
    assert barrier in code and "crowded" not in code and "showing 1 of 2 variants" in code


@pytest.mark.slow
@pytest.mark.parametrize("arch", [on("cuda", "sm_90"), on("hip", "gfx950")])
def test_kernels_beside_host_code_and_a_name_that_none_has(project, inspect, arch):
    project.write("both.cu", "#include <jitops/gpu.h>\n__global__ void lone(int* x) { *x = 1; }")
    project.write("ops.py", "import jitops\nkernels = jitops.Module('both', ['both.cu'])")
    assert re.search("lone +both.cu", inspect("--arch", arch))
    assert "no kernel with 'other' in its name" in inspect("--arch", arch, "--kernel", "other", status=1)


@pytest.mark.slow
@pytest.mark.toolchain("hip")
def test_a_source_that_builds_at_the_second_try_and_values_that_are_not_prebuilt(project, inspect):
    own = "template <class T> __device__ T __shfl_xor_sync(unsigned, T x, int) { return x; }\n"
    project.write("kernels.cu", own + "__global__ void own(int* x) { *x = __shfl_xor_sync(~0u, *x, N); }")
    project.declare("code_objects=[here / 'kernels.cu'], variants={'N': int, 'WAY': [1, 2]}")
    assert "demo[N=7,WAY=1] for gfx950:\nkernel" in inspect("--arch", "gfx950", "--variant", "N=7")
    for wrong in ([], ["--variant", "N=seven"]):
        assert "pass --variant N=NUMBER" in inspect("--arch", "gfx950", *wrong, status=2)


def test_what_an_arch_lacks_is_refused(inspect):
    assert "cpu has no GPU code" in inspect("--arch", "cpu", status=2)
    assert "gfx950 has no PTX" in inspect("--arch", "gfx950", "--ptx", status=2)
