// The softmax of a thread's two rows, a block of scores at a time.
#pragma once

#include <jitops/wave.h>

#include <jitops/sm90/tiles.h>
#include "plan.h"

namespace attention {

using RowPair = jitops::Vector<float, 2>;

class OnlineSoftmax {
 public:
  JITOPS_DEVICE explicit OnlineSoftmax(float scale) : scale_(scale * kLog2E) {}

  // Turns the first scores of new rows into weights.
  template <int Keys>
  JITOPS_DEVICE void begin(hopper::Fragment<Keys>& scores) {
    const RowPair peak = peak_of(scores);
    JITOPS_UNROLL
    for (int row = 0; row < 2; ++row) base_[row] = fmaxf(across_row(peak[row], jitops::Max()), kLowest);
    sum_ = exponentiate(scores);
  }

  // Turns further scores into weights. If it returns true, the earlier weights' sums need `correction`.
  template <int Keys>
  JITOPS_DEVICE bool extend(hopper::Fragment<Keys>& scores, RowPair& correction) {
    const RowPair peak = peak_of(scores);
    const bool moved = __any_sync(~0u, fmaxf(peak[0] - base_[0], peak[1] - base_[1]) > kSlack);
    if (moved) {
      JITOPS_UNROLL
      for (int row = 0; row < 2; ++row) {
        // Each row decides for itself, so that its bits do not depend on its neighbours.
        const float highest = across_row(peak[row], jitops::Max());
        const float base = highest - base_[row] > kSlack ? highest : base_[row];
        correction[row] = jitops::approximate_exp2(base_[row] - base);
        sum_[row] *= correction[row];
        base_[row] = base;
      }
    }
    sum_ = jitops::Sum()(sum_, exponentiate(scores));
    return moved;
  }

  struct Totals {
    RowPair normaliser, lse;
  };

  // A row that saw no key gets 0 and -inf.
  JITOPS_DEVICE Totals totals() const {
    Totals totals;
    JITOPS_UNROLL
    for (int row = 0; row < 2; ++row) {
      const float sum = across_row(sum_[row], jitops::Sum());
      totals.normaliser[row] = sum == 0 ? 0 : jitops::approximate_reciprocal(sum);
      totals.lse[row] = (base_[row] + __log2f(sum)) * (1 / kLog2E);
    }
    return totals;
  }

 private:
  // Weights may grow to 2^kSlack before the base follows the maximum, which spares most corrections.
  static constexpr float kSlack = 8;
  // Finite, so that a row of -inf has weights of 0.
  static constexpr float kLowest = -3e38f;

  template <class Combine>
  static JITOPS_DEVICE float across_row(float value, Combine combine) {
    return jitops::wave_reduce(value, combine, 4);
  }

  template <int Keys>
  JITOPS_DEVICE RowPair peak_of(const hopper::Fragment<Keys>& scores) const {
    float peak[4] = {scores[0], scores[1], scores[2], scores[3]};
    JITOPS_UNROLL
    for (int i = 4; i < scores.kCount; ++i) peak[i % 4] = fmaxf(peak[i % 4], scores[i]);
    return {fmaxf(peak[0], peak[1]) * scale_, fmaxf(peak[2], peak[3]) * scale_};
  }

  template <int Keys>
  JITOPS_DEVICE RowPair exponentiate(hopper::Fragment<Keys>& scores) const {
    RowPair sum{-0.f, -0.f};
    JITOPS_UNROLL
    for (int i = 0; i < scores.kCount; ++i) {
      scores[i] = jitops::approximate_exp2(fmaf(scores[i], scale_, -base_[scores.half(i)]));
      sum[scores.half(i)] += scores[i];
    }
    return sum;
  }

  float scale_;
  RowPair base_;  // what is taken from scaled scores, to base 2
  RowPair sum_;   // of this thread's weights
};

}  // namespace attention
