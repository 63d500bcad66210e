// Scoring and storing a warpgroup's 64 rows of a piece, which start at its row `first`.
#pragma once

#include <jitops/sm90/copy.h>

#include "../listed.h"
#include "../results.h"
#include "tiling.h"

namespace attention::paged::hopper {

using namespace sm90;

// The first keys of the steps whose dot products are already scores.
template <int Step>
JITOPS_DEVICE Range plain_starts(const Listed& tile) {
  return {tile.unmasked.begin, tile.scoring.is_plain ? tile.unmasked.end - Step + 1 : tile.unmasked.begin};
}

template <bool Extras, int Step>
JITOPS_DEVICE void score(Fragment<Step>& dots, const Plan& plan, const Piece& piece, Scoring scoring,
                         int first, int key) {
  JITOPS_UNROLL
  for (int half = 0; half < 2; ++half) {
    const int row = first + dots.row(half);
    if (!scoring.is_plain)
      scoring.change<Extras>(plan, piece, row, key, [&](auto visit) {
        JITOPS_UNROLL
        for (int i = 2 * half; i < dots.kCount; i += 4)
          visit(dots[i], dots.column(i)), visit(dots[i + 1], dots.column(i + 1));
      });
    const Range seen = piece.keys_of(plan, row);
    dots.keep_columns(half, seen.begin - key, seen.end - key, -kInfinity);
  }
}

// `out` has the features from `column` on, and `factors` are those of end_row().
template <int Columns>
JITOPS_DEVICE void store(Fragment<Columns>& out, jitops::Vector<float, 2> factors, const Plan& plan,
                         const Piece& piece, int first, int column,
                         SharedTile<Element, kWarpRows, kPanelColumns>& staging) {
  if (piece.slot >= 0) {
    JITOPS_UNROLL
    for (int half = 0; half < 2; ++half) {
      const int row = first + out.row(half);
      if (row >= piece.target.rows) continue;
      float* sums = sums_of(plan.parts, piece.slot, row) + column;
      JITOPS_UNROLL
      for (int i = 2 * half; i < out.kCount; i += 4)
        *reinterpret_cast<float2*>(sums + out.column(i)) = {out[i], out[i + 1]};
    }
    return;
  }
  first += threadIdx.x / 32 % 4 * kWarpRows;
  out.scale_rows(factors);
  auto row_at = [&](int row) {
    return Row(plan, piece.target, first + row).in(plan.p.out, piece.target) + column;
  };
  scatter_rows(row_at, piece.target.rows - first, plan.p.head_v - column, narrow<Element>(out), staging);
}

}  // namespace attention::paged::hopper
