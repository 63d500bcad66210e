// The device language of each backend, and the few intrinsics whose spelling differs between them.
#pragma once

#include <jitops/dtype.h>

#if defined(JITOPS_HIP)
#include <hip/hip_runtime.h>
#elif defined(JITOPS_CPU)
#include <jitops/detail/simt.h>
#elif !defined(__CUDACC__)
#error "device code belongs in a .cu or .hip source; host code includes <jitops/launch.h>"
#endif

#define JITOPS_DEVICE __device__ __forceinline__

#if defined(JITOPS_CPU)
#define JITOPS_UNROLL
#define JITOPS_NO_UNROLL
#else
#define JITOPS_UNROLL _Pragma("unroll")
#define JITOPS_NO_UNROLL _Pragma("unroll 1")
#endif

namespace jitops {

template <class To, class From>
JITOPS_DEVICE To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
#if defined(JITOPS_CUDA)
  memcpy(&to, &from, sizeof to);
#else
  __builtin_memcpy(&to, &from, sizeof to);
#endif
  return to;
}

JITOPS_DEVICE float rsqrt(float x) {
#if defined(JITOPS_CPU)
  return 1 / sqrtf(x);
#else
  return rsqrtf(x);
#endif
}

// Within a few units in the last place. On a GPU, results below 2^-126 become 0.
JITOPS_DEVICE float approximate_exp2(float x) {
#if defined(JITOPS_CUDA)
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
#elif defined(JITOPS_HIP)
  return __builtin_amdgcn_exp2f(x);
#else
  return exp2f(x);
#endif
}

// Within a few units in the last place, more for exp of a large magnitude, and without subnormal results.
JITOPS_DEVICE float approximate_exp(float x) {
#if defined(JITOPS_CUDA)
  return approximate_exp2(x * 1.44269504f);
#elif defined(JITOPS_HIP)
  return __expf(x);
#else
  return expf(x);
#endif
}

JITOPS_DEVICE float approximate_reciprocal(float x) {
#if defined(JITOPS_CUDA)
  float result;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
#elif defined(JITOPS_HIP)
  return __builtin_amdgcn_rcpf(x);
#else
  return 1 / x;
#endif
}

// The block's Launch::shared_bytes, aligned to 16.
template <class Type>
JITOPS_DEVICE Type* dynamic_shared() {
#if defined(JITOPS_CPU)
  return static_cast<Type*>(simt::running.dynamic_shared);
#else
  extern __shared__ uint4 jitops_dynamic_shared[];
  return reinterpret_cast<Type*>(jitops_dynamic_shared);
#endif
}

// For Launch::overlap. Waits until the previous kernel's writes are visible, then lets the next kernel begin
// its own start-up. Any `addresses` are worked out first, which ptxas would put off until after the wait.
template <class... Pointees>
JITOPS_DEVICE void await_previous_kernel([[maybe_unused]] const Pointees*... addresses) {
#if JITOPS_SM >= 90
  if constexpr (sizeof...(addresses) > 0) {
    const uint64_t common_bits = (reinterpret_cast<uint64_t>(addresses) & ...);  // never all
    asm volatile("{.reg .pred p; setp.ne.s64 p, %0, -1; @p griddepcontrol.wait;}" ::"l"(common_bits)
                 : "memory");
  } else {
    asm volatile("griddepcontrol.wait;" ::: "memory");
  }
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

}  // namespace jitops
