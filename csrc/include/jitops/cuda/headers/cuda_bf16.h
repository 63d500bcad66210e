// Stands in for CUDA's header on HIP and the cpu archs.
#pragma once

// This declares a struct __nv_bfloat16 before that name becomes a macro.
#include <jitops/dtype.h>

#include "cuda_fp16.h"

#if defined(JITOPS_CPU)
JITOPS_DETAIL_NARROW_FLOAT(bfloat16, __nv_bfloat16, __nv_bfloat162, jitops::bfloat16)
#else
#pragma push_macro("warpSize")
#undef warpSize
#include <hip/hip_bf16.h>
#pragma pop_macro("warpSize")

#define __nv_bfloat16 __hip_bfloat16
using __nv_bfloat162 = __hip_bfloat162;

#if defined(__HIP__)
JITOPS_DETAIL_NARROW_FLOAT(__nv_bfloat16, __nv_bfloat162)
#endif

// clang-format off
#define JITOPS_DETAIL_LAZY template <class = void> __host__ __device__
JITOPS_DETAIL_LAZY __nv_bfloat16 __float2bfloat16_rn(float x) { return __float2bfloat16(x); }
JITOPS_DETAIL_LAZY __nv_bfloat162 make_bfloat162(__nv_bfloat16 x, __nv_bfloat16 y) { return {x, y}; }
JITOPS_DETAIL_LAZY __nv_bfloat162 __floats2bfloat162_rn(float x, float y) { return {__float2bfloat16(x), __float2bfloat16(y)}; }
JITOPS_DETAIL_LAZY __nv_bfloat162 __float2bfloat162_rn(float x) { return __floats2bfloat162_rn(x, x); }
JITOPS_DETAIL_LAZY int __bfloat162int_rn(__nv_bfloat16 x) { return rintf(__bfloat162float(x)); }
JITOPS_DETAIL_LAZY int __bfloat162int_rz(__nv_bfloat16 x) { return __bfloat162float(x); }
#undef JITOPS_DETAIL_LAZY
// clang-format on
#endif

using nv_bfloat16 = __nv_bfloat16;
using nv_bfloat162 = __nv_bfloat162;
