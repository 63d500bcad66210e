// Merges the parts of split tiles. Each part's blocks take a slice of its tile's results, and read that slice
// of every part. So the work is spread out, whether a tile has two parts or hundreds.
#include <jitops/wave.h>

#include "results.h"

namespace attention::paged {

// How many parts a thread reads at once, and the most groups of threads that share out the parts. With more,
// the reads of each part would be so narrow that their number would set the time.
constexpr int kAtOnce = 5, kMostGroupBits = 5;
constexpr int kThreadBits = 7, kRowCells = kHeadV / 4;
static_assert(kMergeThreads == 1 << kThreadBits);

// Four adjacent features of a row, over some of its keys.
struct Cell {
  Mass mass;
  jitops::Vector<float, 4> sums;

  static JITOPS_DEVICE Cell empty() { return {{-__FLT_MAX__, 0}, {}}; }

  // `peak` is no lower than either's.
  JITOPS_DEVICE void add(const Cell& other, float peak, float unit) {
    const float factor = weight_beside(other.mass.peak, peak, unit);
    mass.sum += other.mass.sum * factor;
    JITOPS_UNROLL
    for (int i = 0; i < 4; ++i) sums[i] += other.sums[i] * factor;
  }
};

// Of the cells read(i) for each i below `count`.
template <class Read>
JITOPS_DEVICE Cell merged(int count, float unit, Read read) {
  Cell total = Cell::empty();
  JITOPS_NO_UNROLL
  for (int first = 0; first < count; first += kAtOnce) {
    Cell cells[kAtOnce + 1];
    JITOPS_UNROLL
    for (int i = 0; i < kAtOnce; ++i) cells[i] = first + i < count ? read(first + i) : Cell::empty();
    cells[kAtOnce] = total, total = Cell::empty();
    JITOPS_UNROLL
    for (const Cell& cell : cells) total.mass.peak = fmaxf(total.mass.peak, cell.mass.peak);
    JITOPS_UNROLL
    for (const Cell& cell : cells) total.add(cell, total.mass.peak, unit);
  }
  return total;
}

// Merges the cells of the threads whose numbers differ by multiples of `across`, for the first of them.
JITOPS_DEVICE Cell across_groups(Cell cell, int across, float unit) {
  if (across < jitops::kWaveSize) {
    auto in_wave = [&](auto value, auto combine) {
      JITOPS_UNROLL
      for (int mask = jitops::kWaveSize / 2; mask >= kMergeThreads >> kMostGroupBits; mask /= 2)
        if (mask >= across) value = combine(value, jitops::shuffle_xor(value, mask));
      return value;
    };
    Cell own = Cell::empty();
    own.mass.peak = in_wave(cell.mass.peak, jitops::Max());
    own.add(cell, own.mass.peak, unit);
    const auto sums =
        in_wave(jitops::Vector<float, 5>{own.sums[0], own.sums[1], own.sums[2], own.sums[3], own.mass.sum},
                jitops::Sum());
    cell = {{own.mass.peak, sums[4]}, {sums[0], sums[1], sums[2], sums[3]}};
  }
  __shared__ Cell cells[kMergeThreads];
  __syncthreads();
  cells[threadIdx.x] = cell;
  __syncthreads();
  const int stride = larger(across, jitops::kWaveSize),
            count = stride == jitops::kWaveSize ? kMergeThreads / jitops::kWaveSize : 2;
  return merged(int(threadIdx.x) < across ? count : 0, unit,
                [&](int i) { return cells[threadIdx.x + i * stride]; });
}

JITOPS_DEVICE int floor_log2(int n) {
#if defined(JITOPS_CUDA)
  return 31 - __clz(n);
#else
  return 31 - __builtin_clz(n);
#endif
}

JITOPS_DEVICE void merge_slice(const Plan& plan, const Parts& parts, const Part& part) {
  const int group_bits = smaller(floor_log2(2 * ceil_div<kAtOnce>(part.count) - 1), kMostGroupBits);
  const int across_bits = kThreadBits - group_bits, group = threadIdx.x >> across_bits;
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
