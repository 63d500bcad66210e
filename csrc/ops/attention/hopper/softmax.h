// The softmax of a thread's two rows, a block of scores at a time.
//
// Most blocks are never searched for their highest score. Their weights are worked out from the peak so far,
// and only if those sum to too much does the peak follow, and are they worked out again.
#pragma once

#include <jitops/wave.h>

#include <jitops/sm90/tiles.h>
#include "../exponents.h"
#include "plan.h"

namespace attention {

using RowPair = jitops::Vector<float, 2>;

class OnlineSoftmax {
 public:
  // Starts new rows, in which a score of 1 stands for `unit`.
  template <bool UnitVaries = false>
  JITOPS_DEVICE void restart(float unit) {
    unit_ = unit, to_exponent_ = unit * kLog2E;
    // In a uniform register it makes each exponent's multiply-add cheaper.
    if (UnitVaries) to_exponent_ = __int_as_float(sm90::uniform(__float_as_int(to_exponent_)));
    peaks_[0] = peaks_[1] = Peak(), sum_ = {0, 0};
    restless_ = kBothRows, any_restless_ = true;
  }

  // Calls keep(weights), of which the last call counts, and before it correct(factors) for the sums of any
  // earlier weights that need that. What other rows hold does not change a row's bits.
  template <int Keys, class Correct, class Keep>
  JITOPS_DEVICE void weigh(sm90::Fragment<Keys>& scores, Correct correct, Keep keep) {
    uint32_t following = restless_;
    RowPair sums;
    JITOPS_NO_UNROLL
    for (bool is_retry = false;; is_retry = true) {
      if (any_restless_) correct(follow(scores, following));
      sm90::Fragment<Keys> weights;
      sums = exponentiate(scores, weights);
      keep(weights);
      if (!__any_sync(~0u, fmaxf(sums[0], sums[1]) > kHighestSum) || is_retry) break;
      following = 0, any_restless_ = true;
      JITOPS_UNROLL
      for (int row = 0; row < 2; ++row)
        following |= uint32_t(across_row(sums[row], jitops::Max()) > kHighestSum) << row;
    }
    sum_ = jitops::Sum()(sum_, sums);
  }

  JITOPS_DEVICE Peak peak(int row) const { return peaks_[row]; }
  // All of the warp must ask.
  JITOPS_DEVICE Mass mass(int row) const {
    return {peaks_[row].score(), across_row(sum_[row], jitops::Sum())};
  }

 private:
  static constexpr uint32_t kBothRows = 3;
  // Of a thread's weights in one row of a block. It keeps each within float16's range.
  static constexpr float kHighestSum = 1 << 14;
  // A peak that rises this steeply, as under ALiBi, is expected to go on.
  static constexpr float kSteep = 1.f / 16;

  template <class Combine>
  static JITOPS_DEVICE float across_row(float value, Combine combine) {
    return jitops::wave_reduce(value, combine, 4);
  }

  template <int Keys>
  static JITOPS_DEVICE RowPair highest_of(const sm90::Fragment<Keys>& scores) {
    float highest[4] = {scores[0], scores[1], scores[2], scores[3]};
    JITOPS_UNROLL
    for (int i = 4; i < scores.kCount; ++i) highest[i % 4] = fmaxf(highest[i % 4], scores[i]);
    return {fmaxf(highest[0], highest[1]), fmaxf(highest[2], highest[3])};
  }

  // Raises the peaks of the rows whose bits are set, and moves any of huge scores to its origin.
  template <int Keys>
  JITOPS_DEVICE RowPair follow(sm90::Fragment<Keys>& scores, uint32_t rows) {
    const RowPair highest = highest_of(scores);
    RowPair correction, origin;
    restless_ &= ~rows;
    JITOPS_UNROLL
    for (int row = 0; row < 2; ++row) {
      const bool follows = rows >> row & 1;
      const float old = peaks_[row].score(), top = across_row(highest[row], jitops::Max());
      const Peak peak = peaks_[row] = Peak(follows ? fmaxf(old, top) : old);
      correction[row] = weight_beside(old, peak.score(), unit_);
      sum_[row] *= correction[row];
      offset_[row] = peak.offset_from_origin(unit_), origin[row] = follows ? peak.origin(unit_) : 0;
      const bool is_steep = correction[row] < kSteep && old > Peak().score();
      restless_ |= uint32_t(is_huge(peak.offset(unit_)) | is_steep) << row;
    }
    any_restless_ = __any_sync(~0u, restless_);
    if (any_restless_) {
      JITOPS_UNROLL
      for (int i = 0; i < scores.kCount; ++i) scores[i] -= origin[scores.half(i)];
    }
    return correction;
  }

  template <int Keys>
  JITOPS_DEVICE RowPair exponentiate(const sm90::Fragment<Keys>& scores,
                                     sm90::Fragment<Keys>& weights) const {
    RowPair sum{-0.f, -0.f};
    JITOPS_UNROLL
    for (int i = 0; i < scores.kCount; ++i) {
      weights[i] = jitops::approximate_exp2(fmaf(scores[i], to_exponent_, offset_[scores.half(i)]));
      sum[scores.half(i)] += weights[i];
    }
    return sum;
  }

  float unit_, to_exponent_;
  Peak peaks_[2];
  RowPair offset_;
  RowPair sum_;        // of this thread's weights
  uint32_t restless_;  // a bit for each row whose peak follows in the next block, whatever that holds
  bool any_restless_;  // in the warp
};

}  // namespace attention
