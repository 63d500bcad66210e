// Small arrays in registers, and loops over them.
#pragma once

#include <jitops/device.h>

namespace attention::portable {

// Floats that a team's lanes have between them: each lane, some columns of some rows.
template <int LaneRows, int LaneColumns>
struct LaneTile {
  static constexpr int kLaneRows = LaneRows;
  float values[LaneRows][LaneColumns];

  JITOPS_DEVICE float& operator()(int r, int c) { return values[r][c]; }
  JITOPS_DEVICE float operator()(int r, int c) const { return values[r][c]; }

  // Calls visit(value, r, c) for each of this lane's values.
  template <class Visit>
  JITOPS_DEVICE void each(Visit visit) {
    JITOPS_UNROLL
    for (int r = 0; r < LaneRows; ++r) {
      JITOPS_UNROLL
      for (int c = 0; c < LaneColumns; ++c) visit(values[r][c], r, c);
    }
  }
};

// Some of a lane's columns of a tile of scores, and so some of a step's rows.
struct ColumnSet {
  uint32_t bits = ~0u;

  JITOPS_DEVICE bool has(int c) const { return bits >> c & 1; }
  // Of two elements, for the columns c and c + 1, zeroes those that are not in the set.
  JITOPS_DEVICE uint32_t filter(uint32_t pair, int c) const {
    return pair & ((has(c) ? 0xffffu : 0) | (has(c + 1) ? 0xffff0000u : 0));
  }
};

// Calls visit(i) for each i below Count, unrolled so that arrays indexed by it stay in registers.
template <int Count, class Visit>
JITOPS_DEVICE void repeat(Visit visit) {
  JITOPS_UNROLL
  for (int i = 0; i < Count; ++i) visit(i);
}

}  // namespace attention::portable
