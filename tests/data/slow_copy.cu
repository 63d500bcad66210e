// A copy that starts late, so that whoever does not wait for it is caught.
#include <jitops/gpu.h>

__global__ void slow_copy_kernel(float* out, const float* x) {
  for (long long start = clock64(); clock64() - start < 200'000'000;) {
  }
  out[threadIdx.x] = x[threadIdx.x];
}

void slow_copy(jitops::MutTensor out, jitops::Tensor x) {
  jitops::launch(slow_copy_kernel, {1, x.numel()}, out.data<float>(), x.data<float>());
}
JITOPS_EXPORT(slow_copy);
