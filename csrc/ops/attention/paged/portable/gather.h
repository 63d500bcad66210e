// Brings a step of keys or values from their pages to shared memory.
#pragma once

#include <jitops/tiles.h>

#include "../pages.h"
#include "../runs.h"
#include "tiling.h"

namespace attention::paged::portable {

// One panel of the rows, each of which eight threads share. Absent ones are zeros. From start() to finish()
// they wait in registers, unless they can go straight to a stage of their own.
template <class T, int Width>
class Gather {
 public:
  JITOPS_DEVICE Gather(int width, bool aligned, int panel)
      : first_(panel * Width + column(0)), left_(width - first_), aligned_(aligned) {}

  // The row of a step whose address this thread finds, for its wave.
  static JITOPS_DEVICE int own_row() {
    const int lane = threadIdx.x % jitops::kWaveSize;
    return row(lane / kWaveRows % kPasses) - lane / 8 + lane % kWaveRows;
  }

  JITOPS_DEVICE void start(StagedRows<Element, T::kStep, Width> to, const Stored* own) {
    own_ = own;
    if (!aligned_) own = nullptr;
    repeat<kPasses>([&](int pass) {
      const Stored* from = address(own, pass);
      repeat<kAcross>([&](int j) {
        const bool exists = from && 64 * j < left_;
        if constexpr (kIsDirect)
          copy_in_background(to.at(row(pass), column(j)), from + first_ + 64 * j, exists);
        else
          runs_[pass][j] = read_run(from + first_ + 64 * j, exists);
      });
    });
  }

  JITOPS_DEVICE void finish(StagedRows<Element, T::kStep, Width> to) const {
    if (kIsDirect) await_copies();
    if (!aligned_) return copy_elements(to);
    if (kIsDirect) return;
    repeat<kPasses>([&](int pass) {
      repeat<kAcross>([&](int j) { to.put(row(pass), column(j), widened(runs_[pass][j])); });
    });
  }

 private:
  static constexpr int kWaveRows = jitops::kWaveSize / 8, kRowsAtOnce = T::kPanelThreads / 8;
  static constexpr int kPasses = T::kStep / kRowsAtOnce, kAcross = Width / 64;
  static constexpr bool kIsDirect = kCopiesDirectly && !kIsQuantised && !T::kOneStage;
  static_assert(T::kStep % kRowsAtOnce == 0 && kPasses <= 8);

  static JITOPS_DEVICE int row(int pass) { return threadIdx.x % T::kPanelThreads / 8 + pass * kRowsAtOnce; }
  static JITOPS_DEVICE int column(int j) { return threadIdx.x % 8 * kChunkWidth + 64 * j; }
  static JITOPS_DEVICE const Stored* address(const Stored* own, int pass) {
    return row_of_lane(own, pass * kWaveRows + threadIdx.x % jitops::kWaveSize / 8);
  }

  JITOPS_DEVICE void copy_elements(StagedRows<Element, T::kStep, Width> to) const {
    JITOPS_NO_UNROLL
    for (int i = 0; i < kPasses * kAcross; ++i) {
      const int pass = i / kAcross, j = i % kAcross;
      const Stored* from = address(own_, pass);
      jitops::Vector<Stored, kChunkWidth> elements{};
      repeat<kChunkWidth>([&](int e) {
        if (from && 64 * j + e < left_) elements[e] = from[first_ + 64 * j + e];
      });
      to.put(row(pass), column(j), widened(jitops::bit_cast<Run<Stored>>(elements)));
    }
  }

  const int first_, left_;  // this thread's first column, and how many there are from there
  const bool aligned_;
  const Stored* own_;
  Run<Stored> runs_[kPasses][kAcross];
};

}  // namespace attention::paged::portable
