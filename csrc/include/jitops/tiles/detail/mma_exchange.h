// The products of exchange.h on mma.sync. ldmatrix reads both factors from shared memory, either way round.
#pragma once

#include <jitops/tiles/detail/mma.h>

namespace jitops::tiles {

template <class Element, int Rows, int Columns>
struct StagedTile {
  static constexpr int kStride = Columns + kTilePadding;

  Element* data;

  static JITOPS_DEVICE StagedTile at_offset(int offset) { return {shared_at<Element>(offset)}; }
  JITOPS_DEVICE Element* at(int row, int column) const { return data + row * kStride + column; }

  template <int TeamRows, int TeamColumns>
  JITOPS_DEVICE void put(int row, int column, const Tile<TeamRows, TeamColumns>& tile) const {
    repeat<TeamRows / 16>([&](int down) {
      repeat<TeamColumns / 16>([&](int across) {
        uint32_t q[4];
        repeat<4>([&](int i) {
          q[i] = detail::narrow_pair<Element>(tile, 2 * down + i % 2, 4 * across + i / 2 * 2);
        });
        const int corner = 16 * down * kStride + 16 * across;
#if JITOPS_SM >= 90
        const Element* to =
            at(row + detail::team_lane() % 16, column + detail::team_lane() / 16 * 8) + corner;
        asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                         detail::shared_address(to)),
                     "r"(q[0]), "r"(q[1]), "r"(q[2]), "r"(q[3]));
#else
        Element* to = at(row + row_of(0), column + column_of(0)) + corner;
        repeat<4>([&](int i) { *reinterpret_cast<uint32_t*>(to + i % 2 * 8 * kStride + i / 2 * 8) = q[i]; });
#endif
      });
    });
  }
};

template <class Element, int Rows, int Columns, int Width>
struct HeldColumns {
  StagedRows<Element, Rows, Width> staged;  // from its first column on
};

// The rows stay in shared memory, where all teams read them.
template <class Element, int Rows, int Width, int Threads, bool Aligned = false>
class BlockRows {
 public:
  JITOPS_DEVICE BlockRows(const Matrix<const Element>& from, int offset)
      : staged_{shared_at<Element>(offset)} {
    RowsCopy<Element, Rows, Width, Threads, Aligned> copy;
    copy.open(from);
    copy.start(staged_);
  }

  template <int TeamRows>
  JITOPS_DEVICE Held<Element, TeamRows, Width> rows(int first) const {
    return Held<Element, TeamRows, Width>(StagedRows<Element, TeamRows, Width>{staged_.at(first, 0)});
  }
  template <int Columns>
  JITOPS_DEVICE HeldColumns<Element, Rows, Columns, Width> columns(int first) const {
    return {{staged_.at(0, first)}};
  }

 private:
  StagedRows<Element, Rows, Width> staged_;
};

namespace detail {

// left(down, depth) gives each operand of the left factor.
template <class Element, int Rows, int Columns, bool Weighted, class Left, int Depth, int Width>
JITOPS_DEVICE void add_product(LaneTile<Rows, Columns, Weighted>& sums, Left left,
                               StagedRows<Element, Depth, Width> right) {
  repeat<Depth / 16>([&](int depth) {
    Operand own[Rows / 16];
    repeat<Rows / 16>([&](int down) { own[down] = left(down, depth); });
    repeat<Columns / 16>([&](int across) {
      const Operand other = load_downwards<true>(right, 16 * depth, 16 * across);
      repeat<Rows / 16>([&](int down) { multiply_add<Element>(sums, down, across, own[down], other); });
    });
  });
}

}  // namespace detail

template <class Element, int Rows, int Columns, int AllRows, int Depth, int Width>
JITOPS_DEVICE void add_weighted_rows(WeightedSums<Rows, Columns>& sums,
                                     StagedTile<Element, AllRows, Depth> weights, int first_row,
                                     StagedRows<Element, Depth, Width> staged, int first_column) {
  const int lane = detail::team_lane();
  const Element* first = weights.at(first_row + lane % 16, lane / 16 * 8);
  const auto left = [&](int down, int depth) {
    return detail::load_operand<false>(first + 16 * down * weights.kStride + 16 * depth);
  };
  detail::add_product(sums, left, StagedRows<Element, Depth, Width>{staged.at(0, first_column)});
}

template <class Element, int Rows, int Columns, int Depth, int AllColumns, int Width>
JITOPS_DEVICE void add_transposed(Tile<Rows, Columns>& sums, StagedTile<Element, Depth, AllColumns> weights,
                                  int first_column, const HeldColumns<Element, Depth, Columns, Width>& held) {
  const int lane = detail::team_lane();
  const Element* first = weights.at(lane / 16 * 8 + lane % 8, first_column + lane / 8 % 2 * 8);
  const auto left = [&](int down, int depth) {
    return detail::load_operand<true>(first + 16 * depth * weights.kStride + 16 * down);
  };
  detail::add_product(sums, left, held.staged);
}

}  // namespace jitops::tiles
