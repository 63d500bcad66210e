// Small arrays in registers, and loops over them.
#pragma once

#include <jitops/device.h>
#include <jitops/tiles/sizes.h>

namespace jitops::tiles {

// Rows x Columns floats that a team's lanes have between them: each lane, some columns of some rows.
template <int Rows, int Columns, bool Weighted>
struct LaneTile {
  static_assert(kTeamSize == 1 ? Rows == 1 : Rows % 16 == 0,
                "a team's rows must be a multiple of 16, or 1 for a lone thread: use Block::kTeamRows");
  static_assert(Columns % 16 == 0, "a tile's columns must be a multiple of 16");
  static constexpr int kLaneRows = Rows / (kTeamSize / kLanesPerRow), kLaneColumns = Columns / kLanesPerRow;

  float values[kLaneRows][kLaneColumns];

  JITOPS_DEVICE float& operator()(int r, int c) { return values[r][c]; }
  JITOPS_DEVICE float operator()(int r, int c) const { return values[r][c]; }

  // Calls visit(value, r, c) for each of this lane's values.
  template <class Visit>
  JITOPS_DEVICE void each(Visit visit) {
    JITOPS_UNROLL
    for (int r = 0; r < kLaneRows; ++r) {
      JITOPS_UNROLL
      for (int c = 0; c < kLaneColumns; ++c) visit(values[r][c], r, c);
    }
  }
};

// What dot_rows() gives, and add_weighted_rows() takes for its weights.
template <int Rows, int Columns>
using Tile = LaneTile<Rows, Columns, false>;

// What add_weighted_rows() adds to. It is a type apart because gfx942 deals out its columns in another way.
template <int Rows, int Columns>
using WeightedSums = LaneTile<Rows, Columns, true>;

// Some of a lane's columns of a tile of weights, and so some of the staged rows: bit c stands for column c.
// Columns from 32 on have no bit, and are always in the set.
struct ColumnSet {
  uint32_t bits = ~0u;

  JITOPS_DEVICE bool has(int c) const { return c >= 32 || (bits >> c & 1); }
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

}  // namespace jitops::tiles
