// What nvcc gives a source with no include, for the cpu archs.
//
// The functions in this folder are templates even where they need not be. So they cost nothing to compile
// until they are called, and they give way to a function of the same name in the source or the C library. A
// source whose own names still collide is built with JITOPS_OWN_CUDA_NAMES, which leaves all of this out.
#pragma once

#include <jitops/detail/simt.h>

#if !defined(JITOPS_OWN_CUDA_NAMES)
#include <jitops/cuda/arithmetic.h>
#include <jitops/cuda/dot.h>
#include <jitops/cuda/memory.h>
#include <jitops/cuda/vectors.h>
#include <jitops/cuda/warp.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>

#define __constant__
#define __align__(bytes) __attribute__((aligned(bytes)))
// Empty, since the standard library writes __attribute__((__noinline__)).
#define __noinline__
#if !defined(__clang__)
#define __builtin_assume(condition) void(0)
#endif

template <class = void>
int __syncthreads_count(int predicate) {
  static thread_local int count;
  __syncthreads();  // the last count has been read
  count = 0;
  __syncthreads();
  count += predicate != 0;
  __syncthreads();
  return count;
}
template <class = void>
int __syncthreads_or(int predicate) {
  return __syncthreads_count(predicate) != 0;
}
template <class = void>
int __syncthreads_and(int predicate) {
  return __syncthreads_count(!predicate) == 0;
}

template <class = void>
void __nanosleep(unsigned) {
  jitops::simt::running.suspend(nullptr);
}
template <class = void>
[[noreturn]] void __trap() {
  jitops::simt::fail("the kernel called __trap()");
}
#endif
