// Lays the sequences end to end, each as long as its weight, and finds the one at a given place. This takes
// the place of a planning call: each wave does it for itself, from the lengths on the device.
#pragma once

#include <jitops/wave.h>

#include "piece.h"

namespace attention::paged {

// weigh(sequence) must give the same in every call. All lanes take part, and get the same results.
class Walk {
 public:
  struct Found {
    int sequence;
    int64_t start;
  };

  // Each lane first sums a run of adjacent sequences.
  template <class Weigh>
  JITOPS_DEVICE void begin(const Plan& plan, Weigh weigh) {
    const int run = ceil_div<jitops::kWaveSize>(plan.p.batch),
              end = smaller((lane() + 1) * run, plan.p.batch);
    int64_t weight = 0;
    JITOPS_NO_UNROLL
    for (int b = lane() * run; b < end; ++b) weight += weigh(Sequence(plan, b));
    run_end_ = running_sum(weight), next_ = {0, 0};
    total_ = jitops::shuffle(run_end_, jitops::kWaveSize - 1);
  }

  JITOPS_DEVICE int64_t total() const { return total_; }

  // `place` is below the total, and not below that of the call before.
  template <class Weigh>
  JITOPS_DEVICE Found find(const Plan& plan, int64_t place, Weigh weigh) {
    const int run = ceil_div<jitops::kWaveSize>(plan.p.batch);
    const int runs = sum(run_end_ <= place);
    if (runs * run > next_.sequence) next_ = {runs * run, jitops::shuffle(run_end_, runs - 1)};
    if (run == 1) return next_;
    JITOPS_NO_UNROLL
    for (int passed = jitops::kWaveSize; passed == jitops::kWaveSize;) {
      const int b = next_.sequence + lane();
      const int64_t end = next_.start + running_sum(b < plan.p.batch ? weigh(Sequence(plan, b)) : 0);
      passed = sum(end <= place);
      if (passed) next_ = {next_.sequence + passed, jitops::shuffle(end, passed - 1)};
    }
    return next_;
  }

  static JITOPS_DEVICE int sum(int value) {
#if JITOPS_SM >= 80
    return __reduce_add_sync(~0u, value);
#else
    return jitops::wave_reduce(value, jitops::Sum());
#endif
  }

 private:
  static JITOPS_DEVICE int lane() { return threadIdx.x % jitops::kWaveSize; }

  static JITOPS_DEVICE int64_t running_sum(int64_t value) {
    JITOPS_UNROLL
    for (int distance = 1; distance < jitops::kWaveSize; distance *= 2) {
      const int64_t earlier = jitops::shuffle(value, larger(lane() - distance, 0));
      if (lane() >= distance) value += earlier;
    }
    return value;
  }

  int64_t run_end_, total_;
  Found next_;  // no earlier sequence is asked for again
};

}  // namespace attention::paged
