// Reading eight adjacent elements of a query, a key or a value, and widening fp8's.
#pragma once

#include <jitops/convert.h>

#include "params.h"

namespace attention::paged {

template <class Type>
using Run = jitops::Packed<Type, 8>;

// Zeros unless it `exists`. Only fp8 goes through the L1 cache, since two reads then share a line.
template <class Type>
JITOPS_DEVICE Run<Type> read_run(const Type* from, bool exists) {
  Run<Type> run{};
#if JITOPS_SM >= 80
  uint32_t* words = run.words;
  if constexpr (sizeof(Type) == 2)
    asm volatile(
        "{.reg .pred p; setp.ne.b32 p, %5, 0; @p ld.global.L1::no_allocate.L2::128B.v4.b32 {%0, %1, %2, %3}, "
        "[%4];}"
        : "+r"(words[0]), "+r"(words[1]), "+r"(words[2]), "+r"(words[3])
        : "l"(from), "r"(int(exists)));
  else
    asm volatile("{.reg .pred p; setp.ne.b32 p, %3, 0; @p ld.global.L2::128B.v2.b32 {%0, %1}, [%2];}"
                 : "+r"(words[0]), "+r"(words[1])
                 : "l"(from), "r"(int(exists)));
#elif defined(__HIP_DEVICE_COMPILE__)
  // A shuffled address would get a flat load, for which every wait for shared memory waits too.
  using Words = uint32_t __attribute__((ext_vector_type(sizeof run / 4)));
  if (exists) run = jitops::bit_cast<Run<Type> >(*(const __attribute__((address_space(1))) Words*)from);
#else
  if (exists) run = jitops::load<8>(from);
#endif
  return run;
}

// Starts to copy 16 bytes to an address in shared memory, or zeros unless they exist. It needs sm_80.
JITOPS_DEVICE void copy_in_background(uint32_t to, const void* from, bool exists) {
#if JITOPS_SM >= 80
  asm volatile(
      "{.reg .pred p; setp.eq.b32 p, %2, 0; cp.async.cg.shared.global.L2::128B [%0], [%1], 16, p;}" ::"r"(to),
      "l"(from), "r"(int(exists)));
#endif
}
JITOPS_DEVICE void copy_in_background(void* to, const void* from, bool exists) {
#if JITOPS_SM >= 80
  copy_in_background(__cvta_generic_to_shared(to), from, exists);
#endif
}

// Two pairs of elements from four codes, which both 16-bit types hold exactly. The pairs are neighbours, or
// if Crossed the first and the third, and the second and the fourth.
template <bool Crossed = false, class Code>
JITOPS_DEVICE jitops::Packed<Element, 4> widened(jitops::Packed<Code, 4> codes) {
  constexpr bool kToBfloat = jitops::dtype_of<Element> == jitops::dtype_of<jitops::bfloat16>;
  jitops::Packed<Element, 4> pairs;
#if JITOPS_DETAIL_PTX_FP8
  if constexpr (!kToBfloat && jitops::dtype_of<Code> == jitops::dtype_of<jitops::float8_e4m3fn>) {
    const uint32_t word = Crossed ? __byte_perm(codes.words[0], 0, 0x3120) : codes.words[0];
    JITOPS_UNROLL
    for (int i = 0; i < 2; ++i)
      asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pairs.words[i]) : "h"(uint16_t(word >> 16 * i)));
    return pairs;
  }
#endif
  auto wide = jitops::to_float(codes);
  if (Crossed) wide = {wide[0], wide[2], wide[1], wide[3]};
  if constexpr (!kToBfloat) return jitops::from_float<Element>(wide);
  JITOPS_UNROLL
  for (int i = 0; i < 2; ++i) {
    const auto low = jitops::bit_cast<uint32_t>(wide[2 * i]),
               high = jitops::bit_cast<uint32_t>(wide[2 * i + 1]);
#if defined(JITOPS_CUDA)
    pairs.words[i] = __byte_perm(low, high, 0x7632);
#else
    pairs.words[i] = low >> 16 | (high & 0xffff0000);
#endif
  }
  return pairs;
}

JITOPS_DEVICE Run<Element> widened(Run<Element> run) { return run; }

template <class Code>
JITOPS_DEVICE Run<Element> widened(Run<Code> codes) {
  const auto low = widened(jitops::Packed<Code, 4>{{codes.words[0]}}),
             high = widened(jitops::Packed<Code, 4>{{codes.words[1]}});
  return {{low.words[0], low.words[1], high.words[0], high.words[1]}};
}

}  // namespace attention::paged
