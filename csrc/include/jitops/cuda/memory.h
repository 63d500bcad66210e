// CUDA's atomics, fences, and loads and stores with a hint for the cache, where a backend lacks them.
#pragma once

namespace jitops::detail {

// As a parameter's type, leaves the pointer alone to decide Type.
template <class Type>
struct Pointee {
  using type = Type;
};

}  // namespace jitops::detail

#if defined(JITOPS_CPU)
// Fibers never interrupt each other. atomicAdd and atomicMax are in simt.h.
#define JITOPS_DETAIL_ATOMIC(name, result)                                       \
  template <class Type>                                                          \
  Type name(Type* address, typename jitops::detail::Pointee<Type>::type value) { \
    const Type old = *address;                                                   \
    *address = result;                                                           \
    return old;                                                                  \
  }
JITOPS_DETAIL_ATOMIC(atomicSub, old - value)
JITOPS_DETAIL_ATOMIC(atomicExch, value)
JITOPS_DETAIL_ATOMIC(atomicMin, value < old ? value : old)
JITOPS_DETAIL_ATOMIC(atomicAnd, (old & value))
JITOPS_DETAIL_ATOMIC(atomicOr, old | value)
JITOPS_DETAIL_ATOMIC(atomicXor, old ^ value)
JITOPS_DETAIL_ATOMIC(atomicInc, old >= value ? 0 : old + 1)
JITOPS_DETAIL_ATOMIC(atomicDec, old == 0 || old > value ? value : old - 1)
#undef JITOPS_DETAIL_ATOMIC

template <class Type>
Type atomicCAS(Type* address, typename jitops::detail::Pointee<Type>::type expected,
               typename jitops::detail::Pointee<Type>::type value) {
  const Type old = *address;
  if (old == expected)
    *address = value;
  else
    jitops::simt::running.suspend(nullptr);  // the caller may be spinning on a lock that another thread holds
  return old;
}

// clang-format off
template <class = void> void __threadfence() {}
template <class = void> void __threadfence_block() {}
template <class = void> void __threadfence_system() {}
// clang-format on
#endif

// The plain atomics reach at least as far as a block's. HIP has its own for the whole system.
#define JITOPS_DETAIL_SCOPED(name, scope)                            \
  template <class Type, class... Operands>                           \
  __device__ Type name##scope(Type* address, Operands... operands) { \
    return name(address, operands...);                               \
  }
#if defined(JITOPS_CPU)
#define JITOPS_DETAIL_SCOPES(name) JITOPS_DETAIL_SCOPED(name, _block) JITOPS_DETAIL_SCOPED(name, _system)
#else
#define JITOPS_DETAIL_SCOPES(name) JITOPS_DETAIL_SCOPED(name, _block)
#endif
JITOPS_DETAIL_SCOPES(atomicAdd)
JITOPS_DETAIL_SCOPES(atomicSub)
JITOPS_DETAIL_SCOPES(atomicExch)
JITOPS_DETAIL_SCOPES(atomicMin)
JITOPS_DETAIL_SCOPES(atomicMax)
JITOPS_DETAIL_SCOPES(atomicAnd)
JITOPS_DETAIL_SCOPES(atomicOr)
JITOPS_DETAIL_SCOPES(atomicXor)
JITOPS_DETAIL_SCOPES(atomicCAS)
#undef JITOPS_DETAIL_SCOPES
#undef JITOPS_DETAIL_SCOPED

#define JITOPS_DETAIL_LOAD(name)              \
  template <class Type>                       \
  __device__ Type name(const Type* address) { \
    return *address;                          \
  }
#define JITOPS_DETAIL_STORE(name)                                                           \
  template <class Type>                                                                     \
  __device__ void name(Type* address, typename jitops::detail::Pointee<Type>::type value) { \
    *address = value;                                                                       \
  }
JITOPS_DETAIL_LOAD(__ldg)
JITOPS_DETAIL_LOAD(__ldca)
JITOPS_DETAIL_LOAD(__ldcs)
JITOPS_DETAIL_LOAD(__ldlu)
JITOPS_DETAIL_STORE(__stwb)
JITOPS_DETAIL_STORE(__stcs)
JITOPS_DETAIL_STORE(__stcg)
JITOPS_DETAIL_STORE(__stwt)
#undef JITOPS_DETAIL_LOAD
#undef JITOPS_DETAIL_STORE

// Kernels use these to see each other's writes, which a plain load on an AMD GPU does not promise.
template <class Type>
__device__ Type __ldcg(const Type* address) {
  __threadfence();
  return *address;
}
template <class Type>
__device__ Type __ldcv(const Type* address) {
  __threadfence_system();
  return *address;
}
