"""Builds of CUDA's language that need a second try: `extern __shared__`, and names of a source's own."""

import pytest
import torch

import jitops

from support import DATA

kernels = jitops.Module("extern_shared", [DATA / "extern_shared.cu"])


@pytest.mark.parametrize("dtype", [torch.int32, torch.float64], ids=str)
def test_every_extern_shared_array_is_the_same_memory(device, dtype):
    data = torch.randperm(7000, generator=torch.Generator().manual_seed(0)).to(device, dtype)
    expected = data.flip(0)
    kernels.reverse(data)
    assert torch.equal(data, expected)


def test_more_shared_memory_than_a_gpu_has_is_refused(device):
    with pytest.raises(jitops.LaunchError):
        kernels.reverse(torch.zeros(60000, dtype=torch.int32, device=device))


@pytest.mark.slow
@pytest.mark.toolchain("cuda")
def test_nvcc_takes_the_same_source():
    assert b"reverse_kernel" in kernels.build("sm_90").read_bytes()


def test_extern_shared_in_a_code_object(project):
    device = """extern "C" __global__ void swap(int* x) {
      extern __shared__ int s[], splice[];  // the C library has a splice too
      s[threadIdx.x] = x[threadIdx.x], __syncthreads(), x[threadIdx.x] = splice[1 - threadIdx.x];
    }"""
    host = """#include <jitops/launch.h>
    void run(jitops::MutTensor x) { jitops::Kernel<int*>("device", "swap")({1, 2, 8}, x.data<int>()); }
    JITOPS_EXPORT(run);"""
    objects = [project.write("device.cu", device)]
    pair = torch.tensor([3, 4], dtype=torch.int32)
    jitops.Module("swap", [project.write("host.cpp", host)], code_objects=objects).run(pair)
    assert pair.tolist() == [4, 3]


def test_an_ordinary_missing_variable_is_still_an_error(project):
    source = "extern __shared__ int s[]; extern int absent[]; __global__ void f() { s[0] = absent[0]; }"
    source += "\nauto* __attribute__((used)) kept = f;\n#include <jitops/gpu.h>"
    with pytest.raises(jitops.BuildError, match=r"undefined (reference|symbol).*absent"):
        jitops.load_inline("absent", source).build("cpu")


# As a source for version 0.1 had to. Its answers differ from CUDA's, so that the test sees whose is used.
OWN_FUNCTIONS = """
inline float rsqrtf(float) { return 1; }
inline int min(int, int) { return 2; }
template <class T> T max(T, T) { return 4; }
template <class T> T __shfl_down_sync(unsigned, T, int) { return 8; }
struct half { int bits = 16; };
#define __ldg(pointer) 32
#define OWN (rsqrtf(9) + min(5, 6) + max(5, 6) + __shfl_down_sync(~0u, 0, 1) + half().bits + __ldg(0))
"""
OWN_TYPES = """
struct float4 { int x = 60; };
constexpr int warpSize = 1;
inline float __expf(float) { return 2; }
#define OWN (float4().x + warpSize + __expf(0))
"""
USE = "#include <jitops/gpu.h>\nint answer() { return OWN; }\nJITOPS_EXPORT(answer);"


@pytest.mark.parametrize(("own", "tries"), [(OWN_FUNCTIONS, 1), (OWN_TYPES, 2)], ids=["functions", "types"])
def test_a_source_keeps_its_own_cuda_names(project, capfd, own, tries):
    assert jitops.load_inline("own", own + USE, flags=["-DA=1", "-DB=2"]).answer() == 63
    assert capfd.readouterr().err.count("compiling") == tries


def test_a_collision_is_shown_if_the_source_needs_cudas_names_too(project):
    with pytest.raises(jitops.BuildError, match="float4 is already defined"):
        jitops.load_inline("both", OWN_TYPES + "int2 pair;").build("cpu")


def test_two_sources_may_each_have_a_shared_variable_of_one_name(project):
    sources = [project.write(f"{name}.cu", "__shared__ int tile[4];") for name in "ab"]
    assert jitops.Module("twins", [*sources, project.root / "op.cpp"]).answer() == 1


@pytest.mark.slow
@pytest.mark.toolchain("hip")
def test_a_source_for_hip_keeps_its_own_32_bit_shuffle(project):
    source = """template <class T>
    __device__ T __shfl_xor_sync(unsigned, T value, int bits) { return __shfl_xor(value, bits); }
    __global__ void own_kernel(int* x) { *x = __shfl_xor_sync(~0u, *x, warpSize / 2); }"""
    assert b"own_kernel" in jitops.load_inline("own", source).build("gfx950").read_bytes()


@pytest.mark.slow
@pytest.mark.toolchain("hip")
def test_a_source_for_hip_that_keeps_half_a_mask_builds_with_a_warning(project, capfd):
    source = "__global__ void low_kernel(unsigned* x) { *x = __activemask(); }"
    assert b"low_kernel" in jitops.load_inline("low", source).build("gfx950").read_bytes()
    assert "cuts a mask of 64 lanes to 32 bits. A wave has 64 lanes" in capfd.readouterr().err
