// Brings a step of keys or values from their pages to shared memory.
#pragma once

#include <jitops/tiles.h>

#include "../piece.h"
#include "../runs.h"
#include "tiling.h"

namespace attention::paged::portable {

// Each eight threads of a panel share some rows of a step.
template <class T>
struct StepSpots {
  static constexpr int kRowsAtOnce = T::kPanelThreads / 8, kCount = T::kStep / kRowsAtOnce;
  static_assert(T::kStep % kRowsAtOnce == 0);

  Spot spots[kCount];

  static JITOPS_DEVICE int row(int i) { return threadIdx.x % T::kPanelThreads / 8 + i * kRowsAtOnce; }

  JITOPS_DEVICE StepSpots(const KeyFinder& finder, int key) {
    repeat<kCount>([&](int i) { spots[i] = finder.spot_of(key + row(i)); });
  }
};

// One panel of the rows. They wait in registers from start() to finish(), and absent ones are zeros.
template <class T, int Width>
class Gather {
 public:
  JITOPS_DEVICE Gather(const KeyFinder& finder, const Rows<const Stored>& cache, int head, int width, bool aligned, int panel)
      : finder_(finder), head_(cache, head, panel * Width + column(0)), left_(width - panel * Width - column(0)), aligned_(aligned) {}

  JITOPS_DEVICE void start(const StepSpots<T>& step) {
    repeat<kRows>([&](int i) {
      const Stored* row = head_.at(step.spots[i]);
      const bool exists = aligned_ && finder_.exists(step.spots[i]);
      repeat<kAcross>([&](int j) { runs_[i][j] = read_run(row + 64 * j, exists && 64 * j < left_); });
    });
  }

  JITOPS_DEVICE void finish(StagedRows<Element, T::kStep, Width> to, int key) const {
    if (!aligned_) return copy_elements(to, key);
    repeat<kRows>([&](int i) {
      repeat<kAcross>([&](int j) { to.put(StepSpots<T>::row(i), column(j), widened(runs_[i][j])); });
    });
  }

 private:
  static constexpr int kRows = StepSpots<T>::kCount, kAcross = Width / 64;

  static JITOPS_DEVICE int column(int j) { return threadIdx.x % 8 * kChunkWidth + 64 * j; }

  JITOPS_DEVICE void copy_elements(StagedRows<Element, T::kStep, Width> to, int key) const {
    JITOPS_NO_UNROLL
    for (int i = 0; i < kRows * kAcross; ++i) {
      const int row = StepSpots<T>::row(i / kAcross), j = i % kAcross;
      const Spot spot = finder_.spot_of(key + row);
      const Stored* from = head_.at(spot) + 64 * j;
      const int present = finder_.exists(spot) ? left_ - 64 * j : 0;
      jitops::Vector<Stored, kChunkWidth> elements{};
      repeat<kChunkWidth>([&](int e) {
        if (e < present) elements[e] = from[e];
      });
      to.put(row, column(j), widened(jitops::bit_cast<Run<Stored>>(elements)));
    }
  }

  const KeyFinder& finder_;
  const CachedHead head_;
  const int left_;  // how many columns there are from this thread's first
  const bool aligned_;
  Run<Stored> runs_[kRows][kAcross];
};

}  // namespace attention::paged::portable
