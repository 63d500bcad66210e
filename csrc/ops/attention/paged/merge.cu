// Merges the parts of split tiles. Each part's blocks take a slice of its tile's results, and read that slice
// of every part. So the work is spread out, whether a tile has two parts or hundreds.
#include "results.h"

namespace attention::paged {

JITOPS_DEVICE int floor_log2(int n) {
#if defined(JITOPS_CUDA)
  return 31 - __clz(n);
#else
  return 31 - __builtin_clz(n);
#endif
}

JITOPS_DEVICE void merge_slice(const Plan& plan, const Parts& parts, const Part& part) {
  const int group_bits = smaller(floor_log2(2 * ceil_div<kAtOnce>(part.count) - 1), kMostGroupBits);
  const int across_bits = kMergeThreadBits - group_bits, group = threadIdx.x >> across_bits;
  const int cells = part.target.rows * kRowCells, slices = ((cells - 1) >> across_bits) + 1;
  // Where blocks are to spare, those that work lie apart, and so on different multiprocessors.
  const int blocks = part.count * gridDim.x, block = part.index * gridDim.x + blockIdx.x;
  const int spacing_bits = larger(floor_log2(blocks) - floor_log2(2 * slices - 1), 0);
  if (block & ((1 << spacing_bits) - 1)) return;

  const float unit = Scoring::of(plan.p, part.target).unit();
  JITOPS_NO_UNROLL
  for (int slice = block >> spacing_bits; slice < slices; slice += blocks) {
    const unsigned own = (slice << across_bits) + threadIdx.x - (group << across_bits);
    const int row = own / kRowCells, column = own % kRowCells * 4;
    const bool exists = int(own) < cells && column < padded_width(plan.p.head_v);
    Cell cell = merged(exists ? ((part.count - 1 - group) >> group_bits) + 1 : 0, unit, [&](int i) -> Cell {
      const int slot = part.slot_of(group + (i << group_bits));
      return {parts.masses[slot * parts.rows + row],
              jitops::to_float(jitops::load<4>(sums_of(parts, slot, row) + column))};
    });
    if (group_bits) cell = across_groups(cell, 1 << across_bits, unit);
    if (!exists || group) continue;
    const float factor = end_whole_row(plan, part.target, row, cell.mass, unit, column == 0);
    JITOPS_UNROLL
    for (int i = 0; i < 4; ++i) cell.sums[i] *= factor;
    jitops::store(row_in(plan.p.out, plan, part.target, row) + column,
                  jitops::from_float<Element>(cell.sums));
  }
}

// The grid's y axis runs over half of the slots, and each block also has the like one of the other half.
extern "C" __global__ void __launch_bounds__(kMergeThreads) merge(Plan plan) {
  const Parts& parts = plan.parts;
  const int slot = blockIdx.y, half = gridDim.y;
  jitops::await_previous_kernel();
  Part part = parts.records[slot];
  const Part other = slot + half < parts.slots ? parts.records[slot + half] : Part{};
  JITOPS_NO_UNROLL
  for (int i = 0; i < 2; ++i, part = other)
    if (part.count) merge_slice(plan, parts, part);
}

}  // namespace attention::paged
