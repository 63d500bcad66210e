"""The cpu arch's threads under AddressSanitizer, with its runtime preloaded."""

import subprocess

import pytest

from jitops.build import toolchains

SOURCE = """\
#include <jitops/gpu.h>

__device__ __attribute__((noinline)) int sum(const int* values) { return values[0] + values[7]; }

__global__ void kernel(int* out, int step) {
  int local[8] = {1, 0, 0, 0, 0, 0, 0, 1}, *shared = jitops::dynamic_shared<int>();
  shared[threadIdx.x * step] = __shfl_xor_sync(0xffffffff, threadIdx.x, 1);
  __syncthreads();
  atomicAdd(out, shared[63 - threadIdx.x] + sum(local));
}

int total(int step) {
  int out = 0;
  jitops::launch(kernel, {2, 64, 64 * sizeof(int)}, &out, step);
  return out;
}
JITOPS_EXPORT(total);
"""
CALLS = """
from ops import kernels
pages = lambda: int(open("/proc/self/statm").read().split()[0])
print(kernels.total(1))
before = pages()
assert {kernels.total(1) for _ in range(20)} == {kernels.total(1)}
assert pages() - before < 20 * 64 * 16, "the threads' frames were not freed"
print("clean", flush=True)
kernels.total(2)
"""


@pytest.mark.slow
def test_only_a_stray_access_is_reported(project, missing):
    compiler = toolchains.find("cpu").compiler
    runtime = subprocess.check_output([*compiler, "-print-file-name=libasan.so"], text=True).strip()
    if not runtime.startswith("/"):
        missing("no libasan")
    project.write("op.cu", SOURCE)
    flags = ["-fsanitize=address", "-g"]
    project.write(
        "ops.py",
        f"import jitops\nkernels = jitops.Module('checked', ['op.cu'], flags={flags}, link_flags={flags})",
    )
    project.run("from ops import kernels; kernels.build('cpu')")
    options = "detect_leaks=0:detect_stack_use_after_return=1"
    result = project.run(CALLS, env={"LD_PRELOAD": runtime, "ASAN_OPTIONS": options}, succeeds=False)
    assert result.stdout.split() == [str(2 * (sum(range(64)) + 2 * 64)), "clean"], result.stderr
    assert "WARNING" not in result.stderr and "WRITE of size 4" in result.stderr
    assert "op.cu:7" in result.stderr
