// The soft cap's tanh. The hardware's errs by up to 1.1e-5 of its result, which is more than an LSE may.
#pragma once

namespace attention {

// Up to kLimit, tanh(x) is x (1 - x²/3 + ...) to 2.2e-6 with four fitted terms. That polynomial takes four
// instructions in the form
//   unit * dot * (constant - v * (v² + linear)),  where v = dot² - centre
// and x is the dot product times into_cap.
struct TanhSeries {
  static constexpr double kLimit = 0.6, kTerms[] = {0.99999785, -0.33314037, 0.13057834, -0.040928926};

  float into_cap, unit, inverse_unit;
  float centre, linear, constant;
  float highest_v;  // that is within the limit, and negative

  // The seventh power of into_cap must be a float, and so must the factors that come of it.
  static constexpr bool serves(float scale, float cap) {
    return cap >= 0x1p-8f && cap <= 512 && scale / cap >= 0x1p-15f && scale / cap <= 0x1p8f;
  }

  static constexpr TanhSeries of(float scale, float cap) {
    const double into_cap = double(scale) / cap, square = into_cap * into_cap,
                 cube = square * square * square;
    const double lead = -kTerms[3], centre = kTerms[2] / (3 * lead), unit = lead * cube * into_cap;
    const double slope = kTerms[1] + centre * kTerms[2];
    const double value = kTerms[0] + centre * (kTerms[1] + centre * (kTerms[2] + centre * kTerms[3]));
    return {float(into_cap),
            float(unit),
            float(1 / unit),
            float(centre / square),
            float(-slope / (lead * square * square)),
            float(value / (lead * cube)),
            float((kLimit * kLimit - centre) / square)};
  }
};

}  // namespace attention
