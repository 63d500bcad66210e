// Merging the parts of a row whose keys were split among blocks.
#pragma once

#include "params.h"

#if defined(JITOPS_CODE_OBJECT)
#include <jitops/wave.h>

#include "exponents.h"
#endif

namespace attention {

// The highest score of some of a row's keys, or near it, and the sum of their weights if that one's is 1.
struct alignas(8) Mass {
  float peak, sum;
};

inline constexpr int kMergeThreadBits = 7, kMergeThreads = 1 << kMergeThreadBits, kRowCells = kHeadV / 4;
// How many parts a thread reads at once, and the most groups of threads that share out the parts. With more,
// the reads of each part would be so narrow that their number would set the time.
inline constexpr int kAtOnce = 5, kMostGroupBits = 5;

#if defined(JITOPS_CODE_OBJECT)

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
  const int stride = across > jitops::kWaveSize ? across : jitops::kWaveSize,
            count = stride == jitops::kWaveSize ? kMergeThreads / jitops::kWaveSize : 2;
  return merged(int(threadIdx.x) < across ? count : 0, unit,
                [&](int i) { return cells[threadIdx.x + i * stride]; });
}

#endif

}  // namespace attention
