// Stands in for CUDA's header on HIP and the cpu archs: the device language, and none of the runtime's calls.
#pragma once

#if defined(JITOPS_CPU)
#include <jitops/cuda/cpu.h>
#else
#include <jitops/cuda/hip.h>
#endif

// A source that includes a header of CUDA's was written for warps of 32, even where a wave holds two.
#if JITOPS_WAVE_SIZE == 64 && (defined(JITOPS_CPU) || defined(__HIP__))
#include <jitops/cuda/warp.h>

inline constexpr int jitops_warp_size = 32;
#define warpSize jitops_warp_size
#undef __activemask
#define __activemask() jitops::detail::warp::active_mask()
#endif
