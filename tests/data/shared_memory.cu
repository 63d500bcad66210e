// Reverses `data` through 20 KiB of static shared memory, and dynamic shared memory for the rest.
#include <jitops/gpu.h>

constexpr int kStatic = 5120;

extern "C" __global__ void reverse_kernel(int* data, int count) {
  __shared__ int first[kStatic];
  int* rest = jitops::dynamic_shared<int>();
  for (int i = threadIdx.x; i < count; i += blockDim.x)
    (i < kStatic ? first[i] : rest[i - kStatic]) = data[i];
  __syncthreads();
  for (int i = threadIdx.x; i < count; i += blockDim.x)
    data[count - 1 - i] = i < kStatic ? first[i] : rest[i - kStatic];
}
