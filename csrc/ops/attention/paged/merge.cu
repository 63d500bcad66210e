// Merges the parts of split tiles. Each part's waves take an equal slice of its tile's results, and read that
// slice of every part. So they all have the same work, whether a tile has two parts or hundreds.
#include <jitops/wave.h>

#include "results.h"

namespace attention::paged {

using jitops::kWaveSize;

// Four adjacent features of a row, over some of its keys.
struct Cell {
  Mass mass{-__FLT_MAX__, 0};
  jitops::Vector<float, 4> sums{};

  JITOPS_DEVICE void add(const Cell& other, float unit) {
    const float peak = fmaxf(mass.peak, other.mass.peak);
    const float mine = weight_beside(mass.peak, peak, unit),
                theirs = weight_beside(other.mass.peak, peak, unit);
    mass = {peak, mass.sum * mine + other.mass.sum * theirs};
    JITOPS_UNROLL
    for (int i = 0; i < 4; ++i) sums[i] = sums[i] * mine + other.sums[i] * theirs;
  }

  JITOPS_DEVICE Cell of_other_lane(int mask) const {
    return {{jitops::shuffle_xor(mass.peak, mask), jitops::shuffle_xor(mass.sum, mask)},
            jitops::shuffle_xor(sums, mask)};
  }
};

// Of the parts from `first` on, in steps of `stride`.
JITOPS_DEVICE Cell merged(const Parts& parts, const Part& part, int row, int column, int first, int stride,
                          float unit) {
  constexpr int kAtOnce = 4;
  Cell total;
  JITOPS_NO_UNROLL
  for (; first < part.count; first += kAtOnce * stride) {
    Cell cells[kAtOnce];
    JITOPS_UNROLL
    for (int i = 0; i < kAtOnce; ++i) {
      if (first + i * stride >= part.count) continue;
      const int slot = part.slot_of(first + i * stride);
      cells[i] = {parts.masses[slot * parts.rows + row],
                  jitops::to_float(jitops::load<4>(sums_of(parts, slot, row) + column))};
    }
    JITOPS_UNROLL
    for (int i = 0; i < kAtOnce; ++i) total.add(cells[i], unit);
  }
  return total;
}

extern "C" __global__ void __launch_bounds__(kMergeThreads) merge(Plan plan, Merge merge) {
  jitops::await_previous_kernel();
  const Parts parts = blockIdx.y ? merge.parts[1] : merge.parts[0];
  const int waves = blockIdx.y ? merge.waves[1] : merge.waves[0];
  const int wave = (blockIdx.x * kMergeThreads + threadIdx.x) / kWaveSize, lane = threadIdx.x % kWaveSize;
  if (wave >= parts.slots * waves) return;
  const Part part = parts.records[wave / waves];
  if (!part.count) return;

  constexpr int kRowCells = kHeadV / 4;
  const int cells = part.target.rows * kRowCells, slice = ceil_div(cells, part.count * waves);
  const int begin = (part.index * waves + wave % waves) * slice, end = smaller(begin + slice, cells);
  // Lanes that a thin slice leaves over share out the parts.
  int across = 1;
  while (across < slice && across < kWaveSize) across *= 2;
  const int group = lane / across;
  const float unit = Scoring::of(plan.p, part.target).unit();
  JITOPS_NO_UNROLL
  for (int first = begin; first < end; first += across) {
    const int own = first + lane % across, row = own / kRowCells, column = own % kRowCells * 4;
    const bool exists = own < end && column < padded_width(plan.p.head_v);
    Cell cell = merged(parts, part, row, column, exists ? group : part.count, kWaveSize / across, unit);
    JITOPS_NO_UNROLL
    for (int mask = across; mask < kWaveSize; mask *= 2) cell.add(cell.of_other_lane(mask), unit);
    if (!exists || group) continue;
    const float factor = end_whole_row(plan, part.target, row, cell.mass, unit, column == 0);
    JITOPS_UNROLL
    for (int i = 0; i < 4; ++i) cell.sums[i] *= factor;
    jitops::store(row_in(plan.p.out, plan, part.target, row) + column,
                  jitops::from_float<Element>(cell.sums));
  }
}

}  // namespace attention::paged
