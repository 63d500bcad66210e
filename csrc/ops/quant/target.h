// Where a dynamic quantisation puts its results. Shared by host and device code, in quant and rmsnorm.
#pragma once

#include <jitops/rows/layout.h>

namespace rows = jitops::rows;

namespace quant {

using Code = jitops::CODE;

inline constexpr float kLargestCode = jitops::dtype_of<Code> == jitops::dtype_of<jitops::int8> ? 127
                                      : jitops::dtype_of<Code> == jitops::dtype_of<jitops::float8_e4m3fn>
                                          ? 448
                                          : 240;
// Keeps the scale of an all-zero row invertible.
inline constexpr float kSmallestAmax = 1e-10f;

struct Target {
  rows::View<Code> codes;
  rows::View<float> scales;  // a column for each group
  int64_t group;             // elements under one scale
  int log_group;             // for kernels whose groups are a power of two
  // For e8m0 scales, the first of them. `scales` then only numbers them, as floats from this address on.
  uint8_t* exponents;
};

}  // namespace quant
