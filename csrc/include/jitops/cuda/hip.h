// HIP's device language, and the spellings of CUDA that it lacks. The comment in cpu.h applies here too.
#pragma once

#if defined(JITOPS_OWN_CUDA_NAMES) || !defined(__HIP__)
#include <hip/hip_runtime.h>
#else
// First, so that the member hipDeviceProp_t::warpSize keeps its name.
#include <hip/hip_runtime_api.h>

// warp.h has versions of these that notice their use. Before ROCm 7, warpSize must stay a constant.
#if JITOPS_WAVE_SIZE == 64 && HIP_VERSION_MAJOR >= 7
#define JITOPS_DETAIL_WATCHES_WAVE_SIZE
#define warpSize jitops_hip_warp_size
#define __activemask jitops_hip_active_mask
#include <hip/hip_runtime.h>
#undef warpSize
#undef __activemask
#else
#include <hip/hip_runtime.h>
#endif

#include <jitops/cuda/dot.h>
#include <jitops/cuda/memory.h>
#if JITOPS_WAVE_SIZE == 32 || defined(JITOPS_DETAIL_WATCHES_WAVE_SIZE)
#include <jitops/cuda/warp.h>
#endif

#if !defined(__grid_constant__)
#define __grid_constant__
#endif

template <class = void>
__device__ void __nanosleep(unsigned) {
  __builtin_amdgcn_s_sleep(1);
}
template <class = void>
[[noreturn]] __device__ void __trap() {
  __builtin_trap();
}
#endif
