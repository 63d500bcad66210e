// The softmax of a thread's two rows, a block of scores at a time.
#pragma once

#include <jitops/wave.h>

#include <jitops/sm90/tiles.h>
#include "../exponents.h"
#include "plan.h"

namespace attention {

using RowPair = jitops::Vector<float, 2>;

class OnlineSoftmax {
 public:
  // What a score of 1 stands for, from the next begin() on.
  template <bool Varies = false>
  JITOPS_DEVICE void set_scale(float scale) {
    scale_ = scale, to_exponent_ = scale * kLog2E;
    // In a uniform register it makes each exponent's multiply-add cheaper.
    if (Varies) to_exponent_ = __int_as_float(sm90::uniform(__float_as_int(to_exponent_)));
  }

  // Turns the first scores of new rows into weights.
  template <int Keys>
  JITOPS_DEVICE void begin(sm90::Fragment<Keys>& scores) {
    const RowPair highest = highest_of(scores);
    JITOPS_UNROLL
    for (int row = 0; row < 2; ++row) peaks_[row] = Peak(across_row(highest[row], jitops::Max()));
    adopt_peaks(scores);
    sum_ = exponentiate(scores);
  }

  // Turns further scores into weights. If it returns true, the earlier weights' sums need `correction`.
  template <int Keys>
  JITOPS_DEVICE bool extend(sm90::Fragment<Keys>& scores, RowPair& correction) {
    const RowPair highest = highest_of(scores);
    const bool moved = __any_sync(~0u, fmaxf(highest[0] - limit_[0], highest[1] - limit_[1]) > 0);
    if (moved) {
      JITOPS_UNROLL
      for (int row = 0; row < 2; ++row) {
        correction[row] = peaks_[row].follow(across_row(highest[row], jitops::Max()), scale_);
        sum_[row] *= correction[row];
      }
      adopt_peaks(scores);
    }
    sum_ = jitops::Sum()(sum_, exponentiate(scores));
    return moved;
  }

  JITOPS_DEVICE Peak peak(int row) const { return peaks_[row]; }
  // Of the whole row's weights. All of the warp must ask.
  JITOPS_DEVICE float sum(int row) const { return across_row(sum_[row], jitops::Sum()); }

 private:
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

  // Any row of huge scores moves to its origin.
  template <int Keys>
  JITOPS_DEVICE void adopt_peaks(sm90::Fragment<Keys>& scores) {
    JITOPS_UNROLL
    for (int row = 0; row < 2; ++row)
      offset_[row] = peaks_[row].offset_from_origin(scale_), limit_[row] = peaks_[row].limit(scale_);
    if (!__any_sync(~0u, fminf(limit_[0], limit_[1]) == -kInfinity)) return;
    JITOPS_UNROLL
    for (int i = 0; i < scores.kCount; ++i) scores[i] -= peaks_[scores.half(i)].origin(scale_);
  }

  template <int Keys>
  JITOPS_DEVICE RowPair exponentiate(sm90::Fragment<Keys>& scores) const {
    RowPair sum{-0.f, -0.f};
    JITOPS_UNROLL
    for (int i = 0; i < scores.kCount; ++i) {
      scores[i] = jitops::approximate_exp2(fmaf(scores[i], to_exponent_, offset_[scores.half(i)]));
      sum[scores.half(i)] += scores[i];
    }
    return sum;
  }

  float scale_, to_exponent_;
  Peak peaks_[2];
  RowPair offset_, limit_;  // kept, since each step waits for them
  RowPair sum_;             // of this thread's weights
};

}  // namespace attention
