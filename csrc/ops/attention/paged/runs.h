// Reading eight adjacent elements of a query, a key or a value, and widening fp8's.
#pragma once

#include <jitops/convert.h>

#include "params.h"

namespace attention::paged {

template <class Type>
using Run = jitops::Packed<Type, 8>;

// Zeros unless it `exists`. It passes by the L1 cache, which is left to the page table.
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
    asm volatile(
        "{.reg .pred p; setp.ne.b32 p, %3, 0; @p ld.global.L1::no_allocate.L2::128B.v2.b32 {%0, %1}, [%2];}"
        : "+r"(words[0]), "+r"(words[1])
        : "l"(from), "r"(int(exists)));
#else
  if (exists) run = jitops::load<8>(from);
#endif
  return run;
}

JITOPS_DEVICE Run<Element> widened(Run<Element> run) { return run; }

// Both 16-bit types hold every fp8 value exactly.
template <class Code>
JITOPS_DEVICE Run<Element> widened(Run<Code> codes) {
  if constexpr (jitops::dtype_of<Element> == jitops::dtype_of<jitops::bfloat16>) {
    const auto wide = jitops::to_float(codes);
    Run<Element> run;
    JITOPS_UNROLL
    for (int i = 0; i < 4; ++i) {
      const auto low = jitops::bit_cast<uint32_t>(wide[2 * i]),
                 high = jitops::bit_cast<uint32_t>(wide[2 * i + 1]);
#if defined(JITOPS_CUDA)
      run.words[i] = __byte_perm(low, high, 0x7632);
#else
      run.words[i] = low >> 16 | (high & 0xffff0000);
#endif
    }
    return run;
  }
#if JITOPS_DETAIL_PTX_FP8
  if constexpr (jitops::dtype_of<Code> == jitops::dtype_of<jitops::float8_e4m3fn>) {
    Run<Element> run;
    JITOPS_UNROLL
    for (int i = 0; i < 4; ++i)
      asm("cvt.rn.f16x2.e4m3x2 %0, %1;"
          : "=r"(run.words[i])
          : "h"(uint16_t(codes.words[i / 2] >> i % 2 * 16)));
    return run;
  }
#endif
  return jitops::from_float<Element>(jitops::to_float(codes));
}

}  // namespace attention::paged
