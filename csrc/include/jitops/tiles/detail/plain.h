// The tile primitives in plain arithmetic, for the cpu archs and for GPUs whose matrix instruction has no
// file here. A thread has one whole row, so threads meet only at the block's barriers.
#pragma once

#include <jitops/tiles/lane_tile.h>
#include <jitops/tiles/staging.h>

namespace jitops::tiles {

JITOPS_DEVICE int lane_in_row() { return 0; }
JITOPS_DEVICE int row_of(int) { return 0; }
JITOPS_DEVICE int column_of(int c) { return c; }

template <class Value, class Combine>
JITOPS_DEVICE Value across_row(Value value, Combine) {
  return value;
}
template <class Value, class Combine>
JITOPS_DEVICE Value across_column(Value value, Combine) {
  return value;
}
JITOPS_DEVICE int team() { return threadIdx.x; }
JITOPS_DEVICE bool any_in_team(bool condition) { return condition; }

namespace detail {

inline constexpr int kAdjacentFeatures = 8;
JITOPS_DEVICE int feature_of(int f) { return f; }
JITOPS_DEVICE int sum_of(int f) { return f; }

template <class Element>
JITOPS_DEVICE void widen_chunk(float* to, Chunk<Element> chunk) {
  const auto wide = to_float(chunk);
  repeat<kChunkWidth>([&](int i) { to[i] = wide[i]; });
}

}  // namespace detail

template <class Element, int Rows, int Width, bool InRegisters = false, bool Aligned = false>
struct Held {
  float features[Width];

  JITOPS_DEVICE Held(const Matrix<const Element>& from, Room<Element, Rows, Width> room)
      : Held(gathered([&](int row, int column) { return read_chunk<false>(from, row, column); }), room) {}

  template <class Read>
  JITOPS_DEVICE Held(Gathered<Read> from, Room<Element, Rows, Width>) {
    JITOPS_NO_UNROLL
    for (int column = 0; column < Width; column += kChunkWidth)
      detail::widen_chunk(features + column, from.read(0, column));
  }
};

template <class Element, int Rows, int Width, int Threads, bool Aligned = false>
class RowsCopy {
 public:
  JITOPS_DEVICE void open(const Matrix<const Element>& from) {
    cursor_ = detail::Cursor<Element, Share>(from);
  }
  JITOPS_DEVICE void start(StagedRows<Element, Rows, Width>) {}
  JITOPS_DEVICE void finish(StagedRows<Element, Rows, Width> to) {
    JITOPS_NO_UNROLL
    for (int i = 0; i < Share::kCount; ++i)
      cursor_.take(i, [&](const Element* from, bool exists) {
        to.put(Share::row(i), Share::column(i), read_chunk<false>(from, exists));
      });
  }

 private:
  using Share = detail::ChunkShare<Rows, Width, Threads>;
  detail::Cursor<Element, Share> cursor_;
};

template <class Value>
using ValueCopy = detail::ThroughRegisters<Value>;

JITOPS_DEVICE void await_copies() {}

template <class Element, int Rows, int Width, bool InRegisters, bool Aligned, int Columns>
JITOPS_DEVICE void add_dot_rows(Tile<Rows, Columns>& dots,
                                const Held<Element, Rows, Width, InRegisters, Aligned>& held,
                                StagedRows<Element, Columns, Width> staged) {
  JITOPS_NO_UNROLL
  for (int row = 0; row < Columns; ++row) {
    float sums[4] = {};  // apart, so that a CPU's compiler may make a vector of them
    JITOPS_NO_UNROLL
    for (int column = 0; column < Width; column += 4)
      repeat<4>([&](int i) { sums[i] += held.features[column + i] * staged.at(row, column)[i]; });
    dots(0, row) += (sums[0] + sums[1]) + (sums[2] + sums[3]);
  }
}

template <class Element, int Rows, int Depth, int Width>
JITOPS_DEVICE void add_weighted_rows(WeightedSums<Rows, Width>& sums, const Tile<Rows, Depth>& weights,
                                     StagedRows<Element, Depth, Width> staged, ColumnSet used = {}) {
  JITOPS_NO_UNROLL
  for (int row = 0; row < Depth; ++row) {
    if (!used.has(row)) continue;
    // Rounded as the matrix instructions need it, so that tests without a GPU see the same errors.
    const float weight = round_to<Element>(weights(0, row));
    JITOPS_NO_UNROLL
    for (int column = 0; column < Width; column += 4) {
      const auto features = to_float(load<4>(staged.at(row, column)));
      repeat<4>([&](int i) { sums(0, column + i) += weight * features[i]; });
    }
  }
}

template <bool Aligned = false, class Element, int Rows, int Width, bool Weighted, int RoomWidth>
JITOPS_DEVICE void write_rows(const Matrix<Element>& to, const LaneTile<Rows, Width, Weighted>& sums,
                              Room<Element, Rows, RoomWidth>) {
  JITOPS_NO_UNROLL
  for (int column = 0; column < Width && to.has(0, column); ++column)
    *to.at(0, column) = from_float<Element>(sums(0, column));
}

}  // namespace jitops::tiles
