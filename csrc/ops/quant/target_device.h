// The arithmetic of quantisation: scale = amax / largest code, and code = round(value * (1 / scale)).
#pragma once

#include <jitops/rows/device.h>
#include "target.h"

namespace quant {

using jitops::Vector;

template <int Width>
JITOPS_DEVICE float amax_of(Vector<float, Width> values) {
  float amax = 0;
  JITOPS_UNROLL
  for (int i = 0; i < Width; ++i) amax = fmaxf(amax, fabsf(values[i]));
  return amax;
}

JITOPS_DEVICE float scale_for(float amax, float ceiling = INFINITY) {
  return fmaxf(fminf(amax, ceiling), kSmallestAmax) / kLargestCode;
}

// An e8m0 scale is rounded up to a power of two.
JITOPS_DEVICE float scale_for(const Target& target, float amax, float ceiling) {
  const uint32_t fraction = target.exponents ? 0x7fffff : 0;
  return jitops::bit_cast<float>((jitops::bit_cast<uint32_t>(scale_for(amax, ceiling)) + fraction) &
                                 ~fraction);
}

JITOPS_DEVICE void write_scale(const Target& target, float* place, float scale) {
  if (target.exponents)
    target.exponents[place - reinterpret_cast<float*>(target.exponents)] =
        jitops::bit_cast<uint32_t>(scale) >> 23;
  else
    *place = scale;
}

template <int Width>
JITOPS_DEVICE Vector<float, Width> times(Vector<float, Width> values, float factor) {
  JITOPS_UNROLL
  for (int i = 0; i < Width; ++i) values[i] *= factor;
  return values;
}

template <class Share>
using Held = Vector<Vector<float, Share::kWidth>, Share::kCount>;

// The team of a rows::Pieces whose vectors hold these groups.
JITOPS_DEVICE uint32_t team_for(const Target& target) {
  return uint32_t(target.group) / rows::kGatheredWidth;
}

template <class Share>
JITOPS_DEVICE float amax_of(const Share& share, const Held<Share>& values) {
  float amax = 0;
  JITOPS_UNROLL
  for (int i = 0; i < Share::kCount; ++i) amax = fmaxf(amax, share.valid[i] ? amax_of(values[i]) : 0);
  return amax;
}

template <class Share>
JITOPS_DEVICE void write_codes(rows::Span<Code, Share::kPiece> codes, const Share& share,
                               const Held<Share>& values, float scale) {
  const float inverse = 1 / scale;
  JITOPS_UNROLL
  for (int i = 0; i < Share::kCount; ++i)
    if (share.valid[i]) share.write(codes, i, times(values[i], inverse));
}

// One scale for a row that the block's x axis holds whole.
template <class Share>
JITOPS_DEVICE void write_row(const Target& target, const rows::Row& row, const Share& share,
                             const Held<Share>& values, float ceiling = INFINITY) {
  const float scale = scale_for(target, jitops::block_reduce(amax_of(share, values), jitops::Max()), ceiling);
  if (threadIdx.x == 0 && row.width) write_scale(target, row.of<1>(target.scales).data, scale);
  write_codes(row.of<Share::kPiece>(target.codes), share, values, scale);
}

// A scale for each group, which neighbouring lanes of one wave hold.
template <class Share>
JITOPS_DEVICE void write_groups(const Target& target, const rows::Row& row, const Share& share,
                                const Held<Share>& values, float ceiling = INFINITY) {
  constexpr int kCount = Share::kCount;
  const auto codes = row.of<Share::kPiece>(target.codes);
  const auto scales = row.of<1>(target.scales);
  const uint32_t lanes = uint32_t(target.group) / Share::kWidth;
  float amax[kCount];
  JITOPS_UNROLL
  for (int i = 0; i < kCount; ++i) amax[i] = share.valid[i] ? amax_of(values[i]) : 0;
  // Interleaved, so that one vector's shuffle hides the latency of another's.
  JITOPS_NO_UNROLL
  for (uint32_t mask = lanes / 2; mask; mask /= 2) {
    JITOPS_UNROLL
    for (int i = 0; i < kCount; ++i) amax[i] = fmaxf(amax[i], jitops::shuffle_xor(amax[i], mask));
  }
  JITOPS_UNROLL
  for (int i = 0; i < kCount; ++i) {
    if (!share.valid[i]) continue;
    const float scale = scale_for(target, amax[i], ceiling);
    if ((threadIdx.x & (lanes - 1)) == 0)
      write_scale(target, scales.at(share.column[i] >> target.log_group), scale);
    share.write(codes, i, times(values[i], 1 / scale));
  }
}

// For any strides, width and group. `value(column)` gives an element, and may be asked twice. `last(column)`
// does too, but is called once, after which that column is not read again.
template <class Value, class Last>
JITOPS_DEVICE void write_streamed(const Target& target, const rows::Row& row, int64_t width, float ceiling,
                                  Value value, Last last) {
  const auto codes = row.of<1>(target.codes);
  // A team takes a group: the whole x axis if the row is one group, and else each wave of it.
  const bool whole = target.group >= width;
  const uint32_t team = whole || blockDim.x < jitops::kWaveSize ? blockDim.x : jitops::kWaveSize;
  const uint32_t member = threadIdx.x % team;
  JITOPS_NO_UNROLL
  for (int64_t group = threadIdx.x / team; group * target.group < width; group += blockDim.x / team) {
    const int64_t first = group * target.group;
    const int64_t end = first + target.group < row.width ? first + target.group : row.width;
    float amax = 0;
    JITOPS_NO_UNROLL
    for (int64_t column = first + member; column < end; column += team)
      amax = fmaxf(amax, fabsf(value(column)));
    amax = whole ? jitops::block_reduce(amax, jitops::Max()) : jitops::wave_reduce(amax, jitops::Max(), team);
    const float scale = scale_for(target, amax, ceiling), inverse = 1 / scale;
    if (member == 0 && row.width) write_scale(target, row.of<1>(target.scales).at(group), scale);
    JITOPS_NO_UNROLL
    for (int64_t column = first + member; column < end; column += team)
      codes.write(column, {last(column) * inverse});
  }
}

}  // namespace quant
