// Matrix products on tiles, from one source: mma.sync from sm_80 on, MFMA on gfx942 and gfx950, and plain
// arithmetic elsewhere. docs/tiles.md is the reference.
//
// Each way of multiplying has a file that defines these names:
//
//   team(), any_in_team(condition)       this thread's team, and a vote in it
//   row_of(r), column_of(c)              where a lane's value (r, c) lies in a Tile
//   lane_in_row()                        this lane's place among those that share its rows
//   across_row, across_column            reductions over the lanes that share a row, or a column
//   RowsCopy, ValueCopy, await_copies()  the way from global to shared memory
//   Held                                 a team's own rows, ready to be a product's left factor
//   add_dot_rows(dots, held, staged)     dots += held x transposed staged
//   add_weighted_rows(sums, weights, staged, used)   sums += weights x staged
//   write_rows(to, tile, room)           rounds a team's results, and stores them
#pragma once

#include <jitops/tiles/sizes.h>

#if defined(JITOPS_TILES_MMA)
#include <jitops/tiles/detail/mma.h>
#elif defined(JITOPS_TILES_MFMA)
#include <jitops/tiles/detail/mfma.h>
#else
#include <jitops/tiles/detail/plain.h>
#endif

namespace jitops::tiles {

// The dot product of each held row with each staged row.
template <class Element, int Rows, int Width, bool InRegisters, bool Aligned, int Columns>
JITOPS_DEVICE Tile<Rows, Columns> dot_rows(const Held<Element, Rows, Width, InRegisters, Aligned>& held,
                                           StagedRows<Element, Columns, Width> staged) {
  Tile<Rows, Columns> dots{};
  add_dot_rows(dots, held, staged);
  return dots;
}

// Calls visit(value, row, column) for each of this lane's values, with its place in the team's tile.
template <int Rows, int Columns, bool Weighted, class Visit>
JITOPS_DEVICE void each_at(LaneTile<Rows, Columns, Weighted>& tile, Visit visit) {
  tile.each([&](float& value, int r, int c) {
    // sum_of() is its own inverse.
    visit(value, row_of(r), Weighted ? detail::feature_of(detail::sum_of(c)) : column_of(c));
  });
}

// Calls visit(values, column) for each run of adjacent columns that this lane has in its row r.
template <int Rows, int Columns, class Visit>
JITOPS_DEVICE void each_run(const WeightedSums<Rows, Columns>& sums, int r, Visit visit) {
  constexpr int kRun = detail::kAdjacentFeatures;
  repeat<Columns / kLanesPerRow / kRun>([&](int run) {
    Vector<float, kRun> values;
    repeat<kRun>([&](int i) { values[i] = sums(r, detail::sum_of(run * kRun + i)); });
    visit(values, detail::feature_of(run * kRun));
  });
}

}  // namespace jitops::tiles
