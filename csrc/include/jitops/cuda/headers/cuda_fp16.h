// Stands in for CUDA's header on HIP and the cpu archs.
#pragma once

#include "cuda_runtime.h"

#if defined(JITOPS_CPU)
#include <jitops/cuda/narrow_float.h>

JITOPS_DETAIL_NARROW_FLOAT(half, __half, __half2, jitops::float16)
using half = __half;
using half2 = __half2;
#else
#include <jitops/cuda/narrow_float_hip.h>

// HIP's own functions speak of whole waves.
#pragma push_macro("warpSize")
#undef warpSize
#include <hip/hip_fp16.h>
#pragma pop_macro("warpSize")

#if defined(__HIP__)
JITOPS_DETAIL_NARROW_FLOAT(__half, __half2)

// clang-format off
template <class = void> __device__ __half2 __hmax2(__half2 a, __half2 b) { return {__hmax(a.x, b.x), __hmax(a.y, b.y)}; }
template <class = void> __device__ __half2 __hmin2(__half2 a, __half2 b) { return {__hmin(a.x, b.x), __hmin(a.y, b.y)}; }
template <class = void> __device__ __half __double2half(double x) { return __half_raw{_Float16(x)}; }
// clang-format on
#endif
#endif
