// The products of exchange.h on MFMA. A block's rows go to its teams' registers, which spares shared memory.
// Every operand here has its 8 summed elements in the order of column_of().
#pragma once

#include <jitops/tiles/detail/mfma.h>

namespace jitops::tiles {

template <class Element, int Rows, int Columns>
struct StagedTile {
  static_assert(Rows % 32 == 0 && Columns % 32 == 0, "MFMA sums over a multiple of 32 rows or columns");
  static constexpr int kStride = Columns + kTilePadding;

  Element* data;

  static JITOPS_DEVICE StagedTile at_offset(int offset) { return {shared_at<Element>(offset)}; }
  JITOPS_DEVICE Element* at(int row, int column) const { return data + row * kStride + column; }

  template <int TeamRows, int TeamColumns>
  JITOPS_DEVICE void put(int row, int column, const Tile<TeamRows, TeamColumns>& tile) const {
    Element* first = at(row + row_of(0), column + column_of(0));
    repeat<TeamRows / 16>([&](int r) {
      repeat<TeamColumns / 16>([&](int across) {
        *reinterpret_cast<detail::HalfOperand*>(first + 16 * r * kStride + 16 * across) = {
            detail::narrow_pair<Element>(tile(r, 4 * across), tile(r, 4 * across + 1)),
            detail::narrow_pair<Element>(tile(r, 4 * across + 2), tile(r, 4 * across + 3))};
      });
    });
  }
};

namespace detail {

// 16 x 32 elements, as an operand whose lines are rows.
template <class Element, int Rows, int Columns>
JITOPS_DEVICE Operand rows_operand(StagedTile<Element, Rows, Columns> from, int row, int column) {
  const Element* first = from.at(row_of(0), column_of(0)) + row * from.kStride + column;
  Operand operand;
  operand.lo = *reinterpret_cast<const HalfOperand*>(first);
  operand.hi = *reinterpret_cast<const HalfOperand*>(first + 16);
  return operand;
}

// 32 x 16 elements, as an operand whose lines are columns.
template <class Element, int Rows, int Columns>
JITOPS_DEVICE Operand columns_operand(StagedTile<Element, Rows, Columns> from, int row, int column) {
#if JITOPS_GFX == 0x950
  return read_transposed(from, row, column);
#else
  // Two lanes read the same words, and each keeps its own halves.
  Operand operand;
  repeat<4>([&](int pair) {
    const Element* first = from.at(column_of(2 * pair), row_of(0) / 2 * 2) + row * from.kStride + column;
    const auto upper = load<2>(first), lower = load<2>(first + from.kStride);
    operand[pair] = join_halves(upper.words[0], lower.words[0], row_of(0) % 2);
  });
  return operand;
#endif
}

}  // namespace detail

template <class Element, int Rows, int Columns, int Width>
struct HeldColumns {
  detail::Operand operands[Rows / 32][Columns / 16] = {};

  JITOPS_DEVICE explicit HeldColumns(const Matrix<const Element>& from) {
    if (!from.has(0, 0)) return;
    // What is absent reads the last row or column, which spares each load a branch.
    uint32_t bits[Columns / 16][Rows / 4];
    repeat<Columns / 16>([&](int across) {
      repeat<Rows / 4>([&](int i) {
        const int row = min(column_of(i), from.rows - 1), column = min(row_of(across), from.width - 1);
        bits[across][i] = bit_cast<uint16_t>(*from.at(row, column));
      });
    });
    __builtin_amdgcn_sched_barrier(0);  // or each load would be awaited before the next
    repeat<Columns / 16>([&](int across) {
      repeat<Rows / 4>([&](int i) {
        const uint32_t element = from.has(column_of(i), row_of(across)) ? bits[across][i] : 0;
        operands[i / 8][across][i % 8 / 2] |= element << i % 2 * 16;
      });
    });
  }
};

template <class Element, int Rows, int Columns, int AllRows, int Depth, int Width>
JITOPS_DEVICE void add_weighted_rows(WeightedSums<Rows, Columns>& sums,
                                     StagedTile<Element, AllRows, Depth> weights, int first_row,
                                     StagedRows<Element, Depth, Width> staged, int first_column) {
  static_assert(Columns % 64 == 0, "on MFMA, the width of weighted sums must be a multiple of 64");
  repeat<Depth / 32>([&](int depth) {
    detail::Operand own[Rows / 16];
    repeat<Rows / 16>([&](int r) { own[r] = detail::rows_operand(weights, first_row + 16 * r, 32 * depth); });
    repeat<Columns / 64>([&](int across) {
      detail::Operand others[4];
      detail::load_transposed(others, staged, 32 * depth, first_column + 64 * across);
      repeat<4>([&](int n) {
        repeat<Rows / 16>(
            [&](int r) { detail::multiply_add<Element>(sums, r, 16 * across + 4 * n, others[n], own[r]); });
      });
    });
  });
}

template <class Element, int Rows, int Columns, int Depth, int AllColumns, int Width>
JITOPS_DEVICE void add_transposed(Tile<Rows, Columns>& sums, StagedTile<Element, Depth, AllColumns> weights,
                                  int first_column, const HeldColumns<Element, Depth, Columns, Width>& held) {
  repeat<Depth / 32>([&](int depth) {
    repeat<Rows / 16>([&](int r) {
      const detail::Operand own = detail::columns_operand(weights, 32 * depth, first_column + 16 * r);
      repeat<Columns / 16>([&](int across) {
        detail::multiply_add<Element>(sums, r, 4 * across, held.operands[depth][across], own);
      });
    });
  });
}

}  // namespace jitops::tiles
