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

  // Calls keep(weights_of, sums_so_far), which must pass all of the scores through weights_of(fragment),
  // whole or in parts. A warp alone may call it again. Then it calls correct(factors) if the sums of earlier
  // weights need that. What other rows hold does not change a row's bits.
  template <int Keys, class Keep, class Correct>
  JITOPS_DEVICE void weigh(sm90::Fragment<Keys>& scores, Keep keep, Correct correct) {
    RowPair sums, correction{1, 1};
    uint32_t rows = restless_;
    // A loop, since a second copy of its body would take a tenth of the time to compile the forward.
    JITOPS_NO_UNROLL
    for (int follows = any_restless_;; follows = kInRetry) {
      if (follows) follow(scores, rows, correction);
      sums = {-0.f, -0.f};
      keep([&](const auto& part) { return exponentiate(part, sums); }, sums);
      const bool overflows = __any_sync(~0u, fmaxf(sums[0], sums[1]) > kHighestSum);
      if (__builtin_expect(!overflows & !follows, 1)) break;
      if (!overflows || follows == kInRetry) {
        correct(correction);
        break;
      }
      auto bit = [&](int row) { return uint32_t(across_row(sums[row], jitops::Max()) > kHighestSum) << row; };
      rows = bit(0), rows |= bit(1);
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
  static constexpr int kInRetry = 2;  // a reason to follow, where any_restless_ gives 1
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
  JITOPS_DEVICE void follow(sm90::Fragment<Keys>& scores, uint32_t rows, RowPair& correction) {
    const RowPair highest = highest_of(scores);
    float unit = unit_;
    asm volatile("" : "+f"(unit));  // or its products are hoisted into every block's path
    RowPair origin;
    restless_ &= ~rows;
    JITOPS_UNROLL
    for (int row = 0; row < 2; ++row) {
      const bool follows = rows >> row & 1;
      const float old = peaks_[row].score(), top = across_row(highest[row], jitops::Max());
      const Peak peak = peaks_[row] = Peak(follows ? fmaxf(old, top) : old);
      const float factor = weight_beside(old, peak.score(), unit);
      sum_[row] *= factor, correction[row] *= factor;
      offset_[row] = peak.offset_from_origin(unit), origin[row] = follows ? peak.origin(unit) : 0;
      const bool is_steep = factor < kSteep && old > Peak().score();
      restless_ |= uint32_t(is_huge(peak.offset(unit)) | is_steep) << row;
    }
    any_restless_ = __any_sync(~0u, restless_);
    if (any_restless_) {
      JITOPS_UNROLL
      for (int i = 0; i < scores.kCount; ++i) scores[i] -= origin[scores.half(i)];
    }
  }

  template <int Keys>
  JITOPS_DEVICE sm90::Fragment<Keys> exponentiate(const sm90::Fragment<Keys>& scores, RowPair& sum) const {
    sm90::Fragment<Keys> weights;
    JITOPS_UNROLL
    for (int i = 0; i < scores.kCount; ++i) {
      weights[i] = jitops::approximate_exp2(fmaf(scores[i], to_exponent_, offset_[scores.half(i)]));
      sum[scores.half(i)] += weights[i];
    }
    return weights;
  }

  float unit_, to_exponent_;
  Peak peaks_[2];
  RowPair offset_;
  RowPair sum_;        // of this thread's weights
  uint32_t restless_;  // a bit for each row whose peak follows in the next block, whatever that holds
  int any_restless_;   // in the warp; a bool costs more instructions
};

}  // namespace attention
