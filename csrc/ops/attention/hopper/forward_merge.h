// Reading the parts of the forward's rows, and writing the rows once those are merged.
#pragma once

#include <jitops/convert.h>

#include "../sinks.h"
#include "plan.h"

namespace attention::forward {

struct Place {
  int batch, query, head;
};

JITOPS_DEVICE Cell cell_at(const Mass* masses, const float* sums, uint64_t row, int column) {
  return {masses[row], jitops::to_float(jitops::load<4>(sums + row * kHeadV + column))};
}

JITOPS_DEVICE void write_cell(const Merge& m, Cell cell, Place at, int column) {
  const float lse = Peak(cell.mass.peak).lse(approximate_log(cell.mass.sum), m.unit);
  const RowEnd end = end_row(cell.mass.sum, lse, sink_of(m.sinks, at.head));
  JITOPS_UNROLL
  for (int i = 0; i < 4; ++i) cell.sums[i] *= end.factor * m.rescale;
  jitops::store(m.out.at(at.query, at.batch, at.head) + column, jitops::from_float<Element>(cell.sums));
  if (m.lse.data && !column) *m.lse.at(at.query, at.batch, at.head) = end.lse;
}

}  // namespace attention::forward
