// The ways in which CUDA's tutorials declare dynamic shared memory.
#include <jitops/gpu.h>

extern __shared__ int everywhere[];

namespace samples {
template <class T>
struct SharedMemory {
  __device__ operator T*() {
    extern __shared__ int __smem[];
    return (T*)__smem;
  }
};
}  // namespace samples

namespace {
__device__ void* unnamed() {
  extern __shared__ float4 quads[];
  return quads;
}
}  // namespace

template <class T>
__global__ void reverse_kernel(T* data, int count) {
  extern __shared__ __align__(16) unsigned char raw[];
  __shared__ T apart[64];
  T* staged = reinterpret_cast<T*>(raw);
  apart[threadIdx.x] = 0;
  for (int i = threadIdx.x; i < count; i += blockDim.x) staged[i] = data[i];
  __syncthreads();
  const T* views[] = {samples::SharedMemory<T>(), (T*)everywhere, (T*)unnamed(), jitops::dynamic_shared<T>()};
  for (int i = threadIdx.x; i < count; i += blockDim.x) data[i] = views[i % 4][count - 1 - i] + apart[i % 64];
}

template <class T>
void reverse_as(jitops::MutTensor data) {
  jitops::launch(reverse_kernel<T>, {1, 64, data.numel() * sizeof(T)}, data.data<T>(), data.numel());
}
void reverse(jitops::MutTensor data) { data.is<int>() ? reverse_as<int>(data) : reverse_as<double>(data); }
JITOPS_EXPORT(reverse);
