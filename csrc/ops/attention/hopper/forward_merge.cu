// Merges the parts of rows whose keys the forward has split.
#include "forward_merge.h"

namespace attention::forward {

extern "C" __global__ void __launch_bounds__(kMergeThreads) attention_merge(const __grid_constant__ Merge m) {
  const int across_bits = kMergeThreadBits - m.group_bits, group = threadIdx.x >> across_bits;
  const uint32_t own = (blockIdx.x << across_bits) + threadIdx.x - (group << across_bits);
  const uint32_t row = own / kRowCells, column = own % kRowCells * 4;
  const bool exists = row < m.parts.rows && column < m.head_v;
  const int count = exists ? ((m.parts.count.value - 1 - group) >> m.group_bits) + 1 : 0;
  jitops::await_previous_kernel();
  Cell cell = merged(count, m.unit, [&](int i) {
    return cell_at(m.parts.masses, m.parts.sums, (group + (i << m.group_bits)) * m.parts.rows + row, column);
  });
  if (m.group_bits) cell = across_groups(cell, 1 << across_bits, m.unit);
  if (!exists || group) return;

  const int token = m.heads.quotient(row);
  write_cell(m, cell, {m.queries.quotient(token), m.queries.remainder(token), m.heads.remainder(row)},
             column);
}

}  // namespace attention::forward
