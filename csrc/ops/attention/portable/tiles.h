// The primitives that the kernels are written in. Each matrix instruction has a file that defines these,
// where T is a Tiling:
//
//   Tile<T, Columns>                floats for a team's rows, spread over its lanes
//   row_of(r), column_of(c)         where a lane's value (r, c) lies in a tile of scores
//   kLanesPerRow, lane_in_row()     the lanes that share a row
//   across_row(value, combine)      a reduction over those lanes
//   across_column(value, combine)   one over the lanes that share a column
//   team(), any_in_team(condition)  this thread's team, and a vote in it
//   Held<T, Width>                  a team's own rows, kept for the whole kernel
//   RowsCopy<T, Width>, TotalsCopy  a step's way to shared memory: start(), finish(), then await_copies()
//   dot_rows(held, staged)          held x transposed staged, as a new tile
//   accumulate(sums, tile, staged)  sums += tile x staged, with the tile rounded to Element. Given a
//   ColumnSet
//                                   too, it takes the other staged rows for zeros.
//   write_rows(to, sums)            stores a team's results, after the last step
#pragma once

#include "tiling.h"

#if defined(ATTENTION_MMA)
#include "tiles_mma.h"
#elif defined(ATTENTION_MFMA)
#include "tiles_mfma.h"
#else
#include "tiles_plain.h"
#endif

namespace attention::portable {

template <class T>
using ScoreTile = Tile<T, T::kStep>;

// A value for each row that a lane has a part of.
template <class T, class Value = float>
using PerRow = jitops::Vector<Value, ScoreTile<T>::kLaneRows>;

// If `carefully`, a staged row that has only weights of 0 adds nothing, though it hold a NaN.
template <class T, int Width>
JITOPS_DEVICE void add_weighted(Tile<T, Width>& sums, ScoreTile<T>& weights, StagedRows<Width> staged,
                                bool carefully) {
  if (!carefully) return accumulate<T>(sums, weights, staged);
  uint32_t used = 0;
  weights.each([&](float weight, int, int c) { used |= uint32_t(weight != 0) << c; });
  accumulate<T>(sums, weights, staged, {across_column(used, [](uint32_t a, uint32_t b) { return a | b; })});
}

}  // namespace attention::portable
