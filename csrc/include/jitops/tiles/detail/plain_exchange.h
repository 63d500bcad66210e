// The products of exchange.h in plain arithmetic. Held columns stay in global memory.
#pragma once

#include <jitops/tiles/detail/plain.h>

namespace jitops::tiles {

template <class Element, int Rows, int Columns>
struct StagedTile {
  Element* data;

  static JITOPS_DEVICE StagedTile at_offset(int offset) { return {shared_at<Element>(offset)}; }
  JITOPS_DEVICE Element* at(int row, int column) const {
    return data + row * (Columns + kTilePadding) + column;
  }

  template <int TeamColumns>
  JITOPS_DEVICE void put(int row, int column, const Tile<1, TeamColumns>& tile) const {
    repeat<TeamColumns>([&](int c) { *at(row, column + c) = from_float<Element>(tile(0, c)); });
  }
};

template <class Element, int Rows, int Columns, int Width>
struct HeldColumns {
  Matrix<const Element> matrix;  // from its first column on
};

template <class Element, int Columns, int AllRows, int Depth, int Width>
JITOPS_DEVICE void add_weighted_rows(WeightedSums<1, Columns>& sums,
                                     StagedTile<Element, AllRows, Depth> weights, int first_row,
                                     StagedRows<Element, Depth, Width> staged, int first_column) {
  JITOPS_NO_UNROLL
  for (int row = 0; row < Depth; ++row) {
    const float weight = to_float(*weights.at(first_row, row));
    JITOPS_NO_UNROLL
    for (int column = 0; column < Columns; column += 4) {
      const auto features = to_float(load<4>(staged.at(row, first_column + column)));
      repeat<4>([&](int i) { sums(0, column + i) += weight * features[i]; });
    }
  }
}

template <class Element, int Columns, int Depth, int AllColumns, int Width>
JITOPS_DEVICE void add_transposed(Tile<1, Columns>& sums, StagedTile<Element, Depth, AllColumns> weights,
                                  int first_column, const HeldColumns<Element, Depth, Columns, Width>& held) {
  JITOPS_NO_UNROLL
  for (int row = 0; row < Depth; ++row) {
    const float weight = to_float(*weights.at(row, first_column));
    JITOPS_NO_UNROLL
    for (int column = 0; column < Columns; column += kChunkWidth) {
      const auto features = to_float(read_chunk<false>(held.matrix, row, column));
      repeat<kChunkWidth>([&](int i) { sums(0, column + i) += weight * features[i]; });
    }
  }
}

}  // namespace jitops::tiles
