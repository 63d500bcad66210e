// Ending a row: as a result, or as a part to be merged.
#pragma once

#include "../sinks.h"
#include "scoring.h"

namespace attention::paged {

// Of q and out.
JITOPS_DEVICE int padded_width(int width) { return (width + 7) & ~7; }

// For a row of the tile whose keys are all in `mass`, gives the factor for its weighted values. One of the
// threads that ask `writes` its LSE.
JITOPS_DEVICE float end_whole_row(const Plan& plan, const Target& target, int row, Mass mass, float unit,
                                  bool writes) {
  const Params& p = plan.p;
  const Row at(plan, target, row);
  float sink = sink_of(p.sinks, at.head);
  if (p.slopes_from_first && p.slopes.data) sink -= slope_of(p, target, at) * at.query;
  const RowEnd end = end_row(mass.sum, Peak(mass.peak).lse(approximate_log(mass.sum), unit), sink);
  if (writes && p.lse.data) *at.in(p.lse, target) = end.lse;
  return end.factor * descale_of(p.descales.v, target);
}

// The same for any row of any piece. A part's sums stay as they are.
JITOPS_DEVICE float end_row(const Plan& plan, const Piece& piece, int row, Mass mass, float unit,
                            bool writes) {
  if (row >= piece.target.rows) return 0;
  if (piece.slot < 0) return end_whole_row(plan, piece.target, row, mass, unit, writes);
  if (writes) plan.parts.masses[piece.slot * plan.parts.rows + row] = mass;
  return 1;
}

JITOPS_DEVICE float* sums_of(const Parts& parts, int slot, int row) {
  return parts.sums + (int64_t(slot) * parts.rows + row) * kHeadV;
}

}  // namespace attention::paged
