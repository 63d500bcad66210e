// A lane is one thread's part of a head: two vectors of features. Shared by rope and kv_cache.
#pragma once

#include "params.h"
#include "rotation.h"

namespace rope {

using jitops::Vector;

// Where a lane's two vectors of `Width` features start.
struct Columns {
  uint32_t first, second;
};

// Interleaved pairs that stay in place are also taken a vector from each half, since a wave's accesses are
// then contiguous. A vector of one feature holds no pair, so it cannot do that.
template <int Width>
JITOPS_DEVICE bool takes_from_each_half(Style style) {
  return style == kInterleaved && Width > 1;
}

template <int Width>
JITOPS_DEVICE Columns columns_of(const Features& f, Style style, uint32_t lane, bool interleaved) {
  if (lane >= f.rotating_lanes) {
    const uint32_t first = (lane - f.rotating_lanes) * Width;
    const uint32_t second = first + (f.lanes - f.rotating_lanes) * Width;
    return {f.first_copied + first, f.first_copied + (second < f.copied ? second : first)};
  }
  const bool consecutive = interleaved && !takes_from_each_half<Width>(style);
  const uint32_t first = f.first_rotated + lane * (consecutive ? 2 * Width : Width);
  return {first, first + (consecutive ? Width : f.pairs)};
}

// Which of the head's pairs is a lane's `slot`th.
template <int Width>
JITOPS_DEVICE uint32_t pair_of(const Features& f, Style style, uint32_t lane, uint32_t slot) {
  constexpr uint32_t kPerVector = (Width + 1) / 2;
  if (!takes_from_each_half<Width>(style)) return lane * Width + slot;
  return slot / kPerVector * (f.pairs / 2) + lane * kPerVector + slot % kPerVector;
}

template <int Width>
struct Lane {
  jitops::Packed<Element, Width> first, second;
};

template <Rounding Mode, int Width>
JITOPS_DEVICE Lane<Width> rotate_lane(Lane<Width> lane, const Rotation* rotations, bool from_interleaved,
                                      bool to_interleaved) {
  const Vector<float, Width> halves[] = {jitops::to_float(lane.first), jitops::to_float(lane.second)};
  auto feature = [&](int i) { return halves[i / Width][i % Width]; };
  Pair pairs[Width];
  JITOPS_UNROLL
  for (int i = 0; i < Width; ++i) {
    const Pair pair{from_interleaved ? feature(2 * i) : feature(i),
                    from_interleaved ? feature(2 * i + 1) : feature(Width + i)};
    pairs[i] = rotate<Element, Mode>(pair, rotations[i]);
  }
  auto member = [&](int pair, int which) { return which ? pairs[pair].second : pairs[pair].first; };
  Vector<float, Width> rotated[2];
  JITOPS_UNROLL
  for (int i = 0; i < 2 * Width; ++i)
    rotated[i / Width][i % Width] = to_interleaved ? member(i / 2, i % 2) : member(i % Width, i / Width);
  return {jitops::from_float<Element>(rotated[0]), jitops::from_float<Element>(rotated[1])};
}

// One head of one token.
template <int Width, class Type>
struct Head {
  Type* data;
  int64_t feature_stride;

  JITOPS_DEVICE Type* at(uint32_t column) const {
    return data + (Width == 1 ? column * feature_stride : column);
  }
};

}  // namespace rope
