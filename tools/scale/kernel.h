// The small kernel that bench_loader.py builds with each loader.
#pragma once

#include <stdint.h>

#if defined(__HIP__)
#include <hip/hip_runtime.h>
#define GPU_RUNTIME(name) hip##name
#else
#define GPU_RUNTIME(name) cuda##name
#endif

__global__ void scale_kernel(float* out, const float* x, float factor, int64_t count) {
  int64_t i = int64_t(blockIdx.x) * 256 + threadIdx.x;
  if (i < count) out[i] = x[i] * factor;
}

inline void launch_scale(void* out, const void* x, float factor, int64_t count, void* stream) {
  scale_kernel<<<(count + 255) / 256, 256, 0, static_cast<GPU_RUNTIME(Stream_t)>(stream)>>>(
      static_cast<float*>(out), static_cast<const float*>(x), factor, count);
}
