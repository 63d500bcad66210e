// CUDA's dot products of four bytes, for HIP and the cpu archs.
#pragma once

#include <stdint.h>

template <class = void>
__device__ int __dp4a(int a, int b, int sum) {
  unsigned total = sum;
  for (int shift = 0; shift < 32; shift += 8) total += int8_t(a >> shift) * int8_t(b >> shift);
  return total;
}

template <class = void>
__device__ unsigned __dp4a(unsigned a, unsigned b, unsigned sum) {
  for (int shift = 0; shift < 32; shift += 8) sum += (a >> shift & 0xff) * (b >> shift & 0xff);
  return sum;
}
