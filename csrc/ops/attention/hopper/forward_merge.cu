// Merges the parts of rows whose keys the forward has split.
#include <jitops/convert.h>

#include "../sinks.h"
#include "plan.h"

namespace attention::forward {

extern "C" __global__ void __launch_bounds__(kMergeThreads) attention_merge(const __grid_constant__ Merge m) {
  const int across_bits = kMergeThreadBits - m.group_bits, group = threadIdx.x >> across_bits;
  const uint32_t own = (blockIdx.x << across_bits) + threadIdx.x - (group << across_bits);
  const uint32_t row = own / kRowCells, column = own % kRowCells * 4;
  const bool exists = row < m.parts.rows && column < m.head_v;
  const int count = exists ? ((m.parts.count.value - 1 - group) >> m.group_bits) + 1 : 0;
  jitops::await_previous_kernel();
  Cell cell = merged(count, m.unit, [&](int i) -> Cell {
    const uint64_t index = (group + (i << m.group_bits)) * m.parts.rows + row;
    return {m.parts.masses[index], jitops::to_float(jitops::load<4>(m.parts.sums + index * kHeadV + column))};
  });
  if (m.group_bits) cell = across_groups(cell, 1 << across_bits, m.unit);
  if (!exists || group) return;

  const int head = m.heads.remainder(row), token = m.heads.quotient(row);
  const int batch = m.queries.quotient(token), query = m.queries.remainder(token);
  const float lse = Peak(cell.mass.peak).lse(approximate_log(cell.mass.sum), m.unit);
  const RowEnd end = end_row(cell.mass.sum, lse, sink_of(m.sinks, head));
  JITOPS_UNROLL
  for (int i = 0; i < 4; ++i) cell.sums[i] *= end.factor * m.rescale;
  jitops::store(m.out.at(query, batch, head) + column, jitops::from_float<Element>(cell.sums));
  if (m.lse.data && !column) *m.lse.at(query, batch, head) = end.lse;
}

}  // namespace attention::forward
