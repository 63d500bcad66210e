// From scores to the exponents of their weights, to base 2. A score here may be a dot product that has yet
// to be multiplied by a positive `unit`.
//
// An exponent is one multiply-add, score * unit * log2(e) + offset. The offset's rounding grows with it,
// until weights overflow or vanish. So the rare row whose offset would be huge has none, and a subtraction
// comes first instead.
#pragma once

#include <jitops/device.h>

#include "params.h"

namespace attention {

inline constexpr float kInfinity = __builtin_huge_valf();

// Up to here the roundings change a weight by less than a float16's own.
JITOPS_DEVICE bool is_huge(float offset) { return fabsf(offset) > 1024; }

JITOPS_DEVICE float weight_of(float score, float unit, float offset) {
  return jitops::approximate_exp2(fmaf(score, unit * kLog2E, offset));
}

// Never contracted with a sum, so it has the same bits in the forward and the backward.
JITOPS_DEVICE float rounded_product(float a, float b) {
#if defined(JITOPS_CUDA)
  return __fmul_rn(a, b);
#else
#if defined(__clang__)
#pragma clang fp contract(off)
#endif
  return a * b;
#endif
}

// The weight of a score, where one that is no lower has a weight of 1. Under a tiny unit, scores whose
// difference overflows may still have like weights.
JITOPS_DEVICE float weight_beside(float score, float higher, float unit) {
  return jitops::approximate_exp2((score / 2 - higher / 2) * (2 * unit * kLog2E));
}

// In the forward, the score that has a weight of 1 in a row that arrives a step at a time.
class Peak {
 public:
  // Finite, so that a row of -inf has weights of 0.
  JITOPS_DEVICE Peak() : score_(-__FLT_MAX__) {}
  JITOPS_DEVICE explicit Peak(float highest) : score_(fmaxf(highest, -__FLT_MAX__)) {}

  JITOPS_DEVICE float score() const { return score_; }

  // Of use unless it is huge. The next two always are: scores lose the one, and then take the other.
  JITOPS_DEVICE float offset(float unit) const { return score_ * (unit * -kLog2E); }
  JITOPS_DEVICE float origin(float unit) const { return is_huge(offset(unit)) ? score_ : 0; }
  JITOPS_DEVICE float offset_from_origin(float unit) const {
    return is_huge(offset(unit)) ? 0 : offset(unit);
  }

  // If not, a step with this highest score needs neither follow() nor origin().
  JITOPS_DEVICE bool is_unsettled(float highest, float unit) const {
    return (fmaf(highest, unit * kLog2E, offset(unit)) > kSlack) | is_huge(offset(unit));
  }

  // Returns the factor for the earlier weights. Other rows have no say, so they do not change this one's
  // bits.
  JITOPS_DEVICE float follow(float highest, float unit) {
    const float old = score_;
    if (is_unsettled(highest, unit)) score_ = fmaxf(old, highest);
    return weight_beside(old, score_, unit);
  }

  // Where one key dominates, this is exactly the rounded_product() of its score and the unit.
  JITOPS_DEVICE float lse(float log_of_sum, float unit) const { return fmaf(score_, unit, log_of_sum); }

 private:
  // Weights may grow to 2^kSlack before the peak follows them, which spares most corrections.
  static constexpr float kSlack = 8;

  float score_;
};

// In the backward, the offset that makes a row's weights its probabilities. If that would be huge it is -0,
// as no other is, and the row's scores must go through less_lse().
JITOPS_DEVICE float offset_of_lse(float lse) {
  if (lse == -kInfinity) return -kInfinity;  // the row sees no key
  const float offset = 0 - lse * kLog2E;
  return is_huge(offset) ? -0.f : offset;
}

JITOPS_DEVICE bool needs_lse(float offset) { return jitops::bit_cast<uint32_t>(offset) == 0x80000000u; }

// No probability passes 1, however the LSE was rounded.
JITOPS_DEVICE float less_lse(float score, float unit, float lse) {
  const float logarithm = rounded_product(score, unit) - lse;
  return (logarithm > 0 ? 0 : logarithm) * jitops::approximate_reciprocal(unit);
}

}  // namespace attention
