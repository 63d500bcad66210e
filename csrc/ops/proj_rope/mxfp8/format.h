// The arithmetic of MXFP8, in which 32 e4m3fn codes share a scale: a byte s that stands for 2^(s - 127).
// It gives the same bits on every backend.
#pragma once

#include <jitops/convert.h>
#include <jitops/wave.h>

#include "blocks.h"

namespace mxfp8 {

using jitops::bit_cast;
using jitops::Packed;
using jitops::Vector;

inline constexpr uint32_t kLargestScale = 254;
inline constexpr uint32_t kBitsOfSmallestScale = 1 << 22;  // 2^-127, a subnormal float

// Ignores a NaN, even a signalling one, which only CUDA's fmaxf is sure to do.
JITOPS_DEVICE float amax_with(float amax, float value) {
#if defined(JITOPS_CUDA)
  return fmaxf(amax, fabsf(value));
#else
  return fabsf(value) > amax ? fabsf(value) : amax;
#endif
}

// The smallest scale that brings amax within the codes' range.
JITOPS_DEVICE uint32_t scale_for(float amax) {
  const uint32_t ratio = bit_cast<uint32_t>(amax * (1.f / 448));
  const uint32_t rounded_up = (ratio + 0x7fffff) >> 23;
  return ratio <= kBitsOfSmallestScale ? 0 : rounded_up < kLargestScale ? rounded_up : kLargestScale;
}

JITOPS_DEVICE float power_of(uint32_t scale) {
  return bit_cast<float>(scale << 23 > kBitsOfSmallestScale ? scale << 23 : kBitsOfSmallestScale);
}

template <int Width>
using Scales = Vector<uint32_t, Width>;

template <int Width>
JITOPS_DEVICE Scales<Width> repeated(uint32_t scale) {
  Scales<Width> scales;
  JITOPS_UNROLL
  for (int i = 0; i < Width; ++i) scales[i] = scale;
  return scales;
}

template <int Width>
JITOPS_DEVICE Packed<Code, Width> encode(Vector<float, Width> values, Scales<Width> scales) {
  JITOPS_UNROLL
  for (int i = 0; i < Width; ++i) values[i] *= power_of(kLargestScale - scales[i]);
  return jitops::from_float<Code>(values);
}

template <int Width>
JITOPS_DEVICE Vector<float, Width> decode(Packed<Code, Width> codes, Scales<Width> scales) {
  Vector<float, Width> values = jitops::to_float(codes);
  JITOPS_UNROLL
  for (int i = 0; i < Width; ++i) values[i] *= scales[i] > kLargestScale ? NAN : power_of(scales[i]);
#if defined(JITOPS_HIP)
  // Or the compiler merges a product and its narrowing to fp16 into an FMA with +0, which loses a -0.
  JITOPS_UNROLL
  for (int i = 0; i < Width; ++i) asm("" : "+v"(values[i]));
#endif
  return values;
}

namespace detail {

JITOPS_DEVICE uint32_t max_of_halves(uint32_t a, uint32_t b) {
#if JITOPS_SM >= 90
  return __vmaxu2(a, b);
#else
  const jitops::Max max;
  return (max(a, b) & 0xffff0000) | max(a & 0xffff, b & 0xffff);
#endif
}

// The scales of blocks that lanes `step` apart share. They travel two to a word, which halves the shuffles.
template <int Count>
JITOPS_DEVICE Scales<Count> agree_on_scales(Vector<float, Count> amax, int step) {
  Scales<Count> scales;
  JITOPS_UNROLL
  for (int i = 0; i < Count; i += 2) {
    uint32_t both = scale_for(amax[i]) | scale_for(amax[i + 1]) << 16;
    JITOPS_UNROLL
    for (int mask = 1; mask < kLanesPerBlock; mask *= 2)
      both = max_of_halves(both, jitops::shuffle_xor(both, mask * step));
    scales[i] = both & 0xffff, scales[i + 1] = both >> 16;
  }
  return scales;
}

}  // namespace detail

// One lane's runs.
template <int Rows>
using Patch = Vector<Vector<float, kRun>, Rows>;

// For blocks along the rows, which neighbouring lanes hold.
template <int Rows>
JITOPS_DEVICE Scales<Rows> row_scales(const Patch<Rows>& patch) {
  Vector<float, Rows> amax{};
  JITOPS_UNROLL
  for (int row = 0; row < Rows; ++row) {
    JITOPS_UNROLL
    for (int i = 0; i < kRun; ++i) amax[row] = amax_with(amax[row], patch[row][i]);
  }
  return detail::agree_on_scales(amax, 1);
}

// Where a lane's patch lies in its team's strip.
struct Seat {
  int across, down;

  JITOPS_DEVICE Seat() : across(threadIdx.x % kLanesAcross), down(threadIdx.x % kTeam / kLanesAcross) {}
  JITOPS_DEVICE int column() const { return across * kRun; }
  JITOPS_DEVICE int row(int run) const { return down + run * kLanesPerBlock; }
};

// For blocks down the columns of a strip.
JITOPS_DEVICE Scales<kRun> column_scales(const Patch<kRun>& patch) {
  Vector<float, kRun> amax{};
  JITOPS_UNROLL
  for (int row = 0; row < kRun; ++row) {
    JITOPS_UNROLL
    for (int i = 0; i < kRun; ++i) amax[i] = amax_with(amax[i], patch[row][i]);
  }
  return detail::agree_on_scales(amax, kLanesAcross);
}

JITOPS_DEVICE void store_scales(uint8_t* address, Scales<kRun> scales) {
  Packed<uint8_t, kRun> bytes{};
  JITOPS_UNROLL
  for (int i = 0; i < kRun; ++i) bytes.words[i / 4] |= scales[i] << i % 4 * 8;
  jitops::store(address, bytes);
}

JITOPS_DEVICE Scales<kRun> load_scales(const uint8_t* address) {
  const auto bytes = jitops::load<kRun>(address);
  Scales<kRun> scales;
  JITOPS_UNROLL
  for (int i = 0; i < kRun; ++i) scales[i] = bytes[i];
  return scales;
}

}  // namespace mxfp8
