// What a kernel sees on the cpu archs: CUDA's keywords, indices and barriers. Each GPU thread is a fiber, and
// the fibers of a block take turns on the calling thread.
#pragma once

#include <math.h>
#include <stdint.h>

// A code object's kernels are found by name. Others stay hidden, and so do their __shared__ arrays.
#if defined(JITOPS_CODE_OBJECT)
#define __global__ __attribute__((visibility("default")))
#else
#define __global__
#endif
#define __device__
#define __host__
#define __forceinline__ inline __attribute__((always_inline))
#define __launch_bounds__(...)
#define __grid_constant__
#if defined(JITOPS_OWN_CUDA_NAMES)
#define __shared__ static thread_local
#else
// In a function this implies static, and unlike static it may follow extern.
#define __shared__ thread_local
#endif

namespace jitops::simt {

struct Index {
  unsigned x, y, z;

  // To a dim3 or a uint3.
  template <class Triple, class = decltype(Triple::z)>
  operator Triple() const {
    return {x, y, z};
  }
};

struct Barrier {
  int expected;  // the members that have not exited
  int arrived;
  unsigned generation;

  void release_if_complete() {
    if (arrived == expected) arrived = 0, ++generation;
  }
};

struct Offer;

struct Wave {
  Barrier barrier;
  // Shuffles alternate between two sets, so that a lane that runs ahead overwrites nothing still unread.
  uint64_t slots[2][JITOPS_WAVE_SIZE];

  // For the functions that take a mask of lanes, in <jitops/cuda/meeting.h>.
  uint64_t alive, waiting;
  Offer* offers[JITOPS_WAVE_SIZE];  // of those that wait
  Barrier news;                     // its generation counts meetings and exits
};

struct Running {
  int lane;
  Wave* wave;
  Barrier* block_barrier;
  void* dynamic_shared;
  void (*suspend)(Barrier*);  // with null, only gives the other threads a turn
  const char* failure;
};

// With this model, one call finds all of the library's thread-locals.
#define JITOPS_DETAIL_PER_THREAD inline thread_local __attribute__((tls_model("local-dynamic")))
JITOPS_DETAIL_PER_THREAD Running running;

// Ends the launch with a LaunchError. An exception could not leave the thread's own stack.
[[noreturn]] inline void fail(const char* message) {
  running.failure = message;
  for (;;) running.suspend(nullptr);
}

inline void arrive_and_wait(Barrier* barrier) {
  ++barrier->arrived;
  barrier->release_if_complete();
  if (barrier->arrived) running.suspend(barrier);
}

template <class Type>
Type read_lane(Type value, int source) {
  static_assert(sizeof(Type) <= sizeof(uint64_t));
  uint64_t* slots = running.wave->slots[running.wave->barrier.generation % 2];
  __builtin_memcpy(&slots[running.lane], &value, sizeof value);
  arrive_and_wait(&running.wave->barrier);
  __builtin_memcpy(&value, &slots[source % JITOPS_WAVE_SIZE], sizeof value);
  return value;
}

}  // namespace jitops::simt

// Not macros, since host code often has a blockDim of its own.
JITOPS_DETAIL_PER_THREAD jitops::simt::Index threadIdx, blockIdx, blockDim, gridDim;

inline void __syncthreads() { jitops::simt::arrive_and_wait(jitops::simt::running.block_barrier); }

// Fibers never interrupt each other, so these need no hardware atomics.
template <class Type, class Operand>
Type atomicAdd(Type* address, Operand value) {
  Type old = *address;
  *address = old + value;
  return old;
}
template <class Type, class Operand>
Type atomicMax(Type* address, Operand value) {
  Type old = *address;
  if (Type(value) > old) *address = value;
  return old;
}
