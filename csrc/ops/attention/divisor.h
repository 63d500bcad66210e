#pragma once

#include <stdint.h>

namespace attention {

// Divides numbers below 2^31 with a multiplication.
struct Divisor {
  int value;
  uint32_t factor, shift;

  static constexpr Divisor of(int value) {
    uint32_t shift = 0;
    while ((1u << shift) < uint32_t(value)) ++shift;
    return {value, uint32_t((((uint64_t(1) << shift) - value) << 32) / value + 1), shift};
  }
  constexpr int quotient(uint32_t n) const { return (uint32_t(uint64_t(n) * factor >> 32) + n) >> shift; }
  constexpr int remainder(uint32_t n) const { return n - quotient(n) * value; }
};

}  // namespace attention
