// Narrow floating-point formats in software, for backends that lack the instruction. These handle magnitudes
// only: signs, infinities and NaNs differ by format.
#pragma once

#include <jitops/device.h>

namespace jitops::detail {

template <int MantissaBits, int Bias>
struct Minifloat {
  static constexpr int kDroppedBits = 23 - MantissaBits;
  static constexpr uint32_t kRebias = uint32_t(127 - Bias) << 23;
  // The float whose last place equals the format's smallest subnormal.
  static constexpr uint32_t kSubnormalGrid = uint32_t(127 + 1 - Bias + kDroppedBits) << 23;

  // Rounds to nearest even. Past the format's range the code just keeps counting.
  static JITOPS_DEVICE uint32_t encode(float magnitude) {
    uint32_t bits = bit_cast<uint32_t>(magnitude);
    if (bits < kRebias + (1u << 23))
      return bit_cast<uint32_t>(magnitude + bit_cast<float>(kSubnormalGrid)) - kSubnormalGrid;
    uint32_t below_half = (1u << (kDroppedBits - 1)) - 1;
    return (bits - kRebias + below_half + (bits >> kDroppedBits & 1)) >> kDroppedBits;
  }

  static JITOPS_DEVICE float decode(uint32_t code) {
    if (code >> MantissaBits) return bit_cast<float>((code << kDroppedBits) + kRebias);
    return bit_cast<float>(kSubnormalGrid + code) - bit_cast<float>(kSubnormalGrid);
  }
};

}  // namespace jitops::detail
