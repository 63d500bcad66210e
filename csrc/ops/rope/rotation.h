// The arithmetic of rotating one pair of features. Each rounding mode gives the same bits on every backend.
#pragma once

#include <jitops/convert.h>

namespace rope {

enum class Rounding {
  fp32,    // each step in fp32
  native,  // each step in the data's type, as eager PyTorch
  fma,     // the second member's product in the data's type, then a fused multiply-add in it
};

struct Pair {
  float first, second;
};

// (a, b) becomes (a * cos0 - b * sin0, b * cos1 + a * sin1).
struct alignas(16) Rotation {
  float cos0, sin0, cos1, sin1;

  // What takes the results' gradients to the pair's.
  JITOPS_DEVICE Rotation transposed() const { return {cos0, -sin1, cos1, -sin0}; }
};

namespace detail {

using Floats = jitops::Vector<float, 2>;

// A product that the compiler cannot contract with the sum that follows.
JITOPS_DEVICE float multiply(float a, float b) {
#if defined(JITOPS_CUDA)
  return __fmul_rn(a, b);
#else
  float product = a * b;
#if defined(JITOPS_HIP)
  asm("" : "+v"(product));
#endif
  return product;  // the cpu archs are compiled without contraction
#endif
}

// a * b + c of 16-bit floats. An inexact result gets an odd last bit, so it is no tie of the narrow type, and
// narrowing it gives what one rounding of the exact value would.
JITOPS_DEVICE float fma_rounded_to_odd(float a, float b, float c) {
  const float sum = fmaf(a, b, c);
  // Taking the sum from the larger term is exact.
  const float lost = fabsf(c) >= fabsf(a * b) ? fmaf(a, b, c - sum) : fmaf(a, b, -sum) + c;
  const uint32_t bits = jitops::bit_cast<uint32_t>(sum);
  const bool inexact = fabsf(lost) > 0;  // false for a NaN, which an infinite term leaves
  const bool rounded_away_from_zero = (lost < 0) != (sum < 0);
  return inexact ? jitops::bit_cast<float>((bits - rounded_away_from_zero) | 1) : sum;
}

// a * b + c, rounded once to Element. It holds a and b exactly, and c is first rounded to it.
template <class Element>
JITOPS_DEVICE Floats fma_in(float a, Floats b, Floats c) {
  if constexpr (sizeof(Element) == sizeof(float)) {
    return {fmaf(a, b[0], c[0]), fmaf(a, b[1], c[1])};
  } else {
#if JITOPS_SM >= 80
    const uint32_t x = jitops::from_float<Element>(Floats{a, a}).words[0];
    const uint32_t y = jitops::from_float<Element>(b).words[0], z = jitops::from_float<Element>(c).words[0];
    jitops::Packed<Element, 2> sum;
    if constexpr (jitops::dtype_of<Element> == jitops::dtype_of<jitops::bfloat16>)
      asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(sum.words[0]) : "r"(x), "r"(y), "r"(z));
    else
      asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(sum.words[0]) : "r"(x), "r"(y), "r"(z));
    return jitops::to_float(sum);
#else
    c = jitops::round_to<Element>(c);
    return jitops::round_to<Element>(
        Floats{fma_rounded_to_odd(a, b[0], c[0]), fma_rounded_to_odd(a, b[1], c[1])});
#endif
  }
}

}  // namespace detail

// The table entries as a mode uses them.
template <class Element, Rounding Mode>
JITOPS_DEVICE Rotation round_entries(Rotation r) {
  if constexpr (Mode == Rounding::fp32) return r;
  const auto rounded = jitops::round_to<Element>(jitops::Vector<float, 4>{r.cos0, r.sin0, r.cos1, r.sin1});
  return {rounded[0], rounded[1], rounded[2], rounded[3]};
}

// `pair` holds values of Element, and `r` has been through round_entries. Only the fp32 mode leaves its
// results unrounded.
template <class Element, Rounding Mode>
JITOPS_DEVICE Pair rotate(Pair pair, Rotation r) {
  using detail::Floats, detail::multiply;
  Floats of_second{multiply(pair.second, -r.sin0), multiply(pair.second, r.cos1)}, sum;
  if constexpr (Mode == Rounding::fma) {
    sum = detail::fma_in<Element>(pair.first, {r.cos0, r.sin1}, of_second);
  } else {
    // Rounding twice is harmless here: fp32 has more than twice the digits of the narrow types.
    auto step = [](Floats x) { return Mode == Rounding::native ? jitops::round_to<Element>(x) : x; };
    const Floats of_first = step({multiply(pair.first, r.cos0), multiply(pair.first, r.sin1)});
    of_second = step(of_second);
    sum = step({of_first[0] + of_second[0], of_first[1] + of_second[1]});
  }
  return {sum[0], sum[1]};
}

}  // namespace rope
