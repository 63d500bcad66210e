// The tile primitives in plain arithmetic, for the cpu archs and for GPUs whose matrix instruction has no
// file here. A thread has one whole row, so threads meet only at the stream's barriers.
#pragma once

#include "lane_tile.h"
#include "staging.h"

namespace attention::portable {

template <class T, int Columns>
using Tile = LaneTile<1, Columns>;

inline constexpr int kLanesPerRow = 1;
JITOPS_DEVICE int lane_in_row() { return 0; }
JITOPS_DEVICE int row_of(int) { return 0; }
JITOPS_DEVICE int column_of(int c) { return c; }

template <class Combine>
JITOPS_DEVICE float across_row(float value, Combine) {
  return value;
}
template <class Combine>
JITOPS_DEVICE uint32_t across_column(uint32_t value, Combine) {
  return value;
}
JITOPS_DEVICE int team() { return threadIdx.x; }
JITOPS_DEVICE bool any_in_team(bool condition) { return condition; }

JITOPS_DEVICE void widen_chunk(float* to, Chunk chunk) {
  const auto wide = jitops::to_float(chunk);
  repeat<kChunkWidth>([&](int i) { to[i] = wide[i]; });
}

template <class T, int Width>
struct Held {
  float features[Width];

  JITOPS_DEVICE Held(const Input& from, int) {
    JITOPS_NO_UNROLL
    for (int column = 0; column < Width; column += kChunkWidth)
      widen_chunk(features + column, read_chunk<false>(from, 0, column));
  }
};

template <class T, int Width>
class RowsCopy {
 public:
  JITOPS_DEVICE void open(const Input& from) { cursor_ = Cursor<Share>(from); }
  JITOPS_DEVICE void start(StagedRows<Width>) {}
  JITOPS_DEVICE void finish(StagedRows<Width> to) {
    JITOPS_NO_UNROLL
    for (int i = 0; i < Share::kCount; ++i)
      cursor_.take(i, [&](const Element* from, bool exists) {
        widen_chunk(to.at(Share::row(i), Share::column(i)), read_chunk<false>(from, exists));
      });
  }

 private:
  using Share = ChunkShare<T::kStep, Width, T::kThreads>;
  Cursor<Share> cursor_;
};

using TotalsCopy = TotalsThroughRegisters;

JITOPS_DEVICE void await_copies() {}

template <class T, int Width>
JITOPS_DEVICE Tile<T, T::kStep> dot_rows(const Held<T, Width>& held, StagedRows<Width> staged) {
  Tile<T, T::kStep> dots;
  JITOPS_NO_UNROLL
  for (int row = 0; row < T::kStep; ++row) {
    float sums[4] = {};  // apart, so that a CPU's compiler may make a vector of them
    JITOPS_NO_UNROLL
    for (int column = 0; column < Width; column += 4)
      repeat<4>([&](int i) { sums[i] += held.features[column + i] * staged.at(row, column)[i]; });
    dots(0, row) = (sums[0] + sums[1]) + (sums[2] + sums[3]);
  }
  return dots;
}

template <class T, int Width>
JITOPS_DEVICE void accumulate(Tile<T, Width>& sums, const Tile<T, T::kStep>& tile, StagedRows<Width> staged,
                              ColumnSet used = {}) {
  JITOPS_NO_UNROLL
  for (int row = 0; row < T::kStep; ++row) {
    if (!used.has(row)) continue;
    // Rounded as the matrix instructions need it, so that tests without a GPU see the same errors.
    const float weight = jitops::round_to<Element>(tile(0, row));
    JITOPS_NO_UNROLL
    for (int column = 0; column < Width; column += 4) {
      const auto features = jitops::to_float(jitops::load<4>(staged.at(row, column)));
      repeat<4>([&](int i) { sums(0, column + i) += weight * features[i]; });
    }
  }
}

template <class T, int Width>
JITOPS_DEVICE void write_rows(const Output& to, const Tile<T, Width>& sums) {
  JITOPS_NO_UNROLL
  for (int column = 0; to.has(0, column); ++column)
    *to.at(0, column) = jitops::from_float<Element>(sums(0, column));
}

}  // namespace attention::portable
