// From the dot products of a tile to its scores.
#pragma once

#include "../exponents.h"
#include "piece.h"

namespace attention::paged {

JITOPS_DEVICE float descale_of(const Rows<const float>& descales, const Target& target) {
  return descales.data ? *descales.at(0, target.sequence, target.key_head) : 1;
}

JITOPS_DEVICE float slope_of(const Params& p, const Target& target, const Row& row) {
  return *p.slopes.at(0, target.sequence, row.head);
}

// Scores mostly stay dot products, since the scale costs nothing in the exponent's multiply-add.
struct Scoring {
  float scale;
  bool is_plain;

  static JITOPS_DEVICE Scoring of(const Params& p, const Target& target) {
    const float scale = p.scale * descale_of(p.descales.q, target) * descale_of(p.descales.k, target);
    return {scale, is_usual_scale(scale) && p.soft_cap == 0 && !p.slopes.data};
  }

  // What a score of 1 stands for.
  JITOPS_DEVICE float unit() const { return is_plain ? scale : 1; }

  // Unless is_plain, turns one row's dot products with the keys from `key` on into true scores.
  // each(visit) calls visit(value, column) for each. Without Extras the call has no soft cap and no ALiBi.
  template <bool Extras, class Each>
  JITOPS_DEVICE void change(const Plan& plan, const Piece& piece, int row, int key, Each each) const {
    const Params& p = plan.p;
    each([&](float& x, int) { x = rounded_product(x, scale); });
    if (Extras && p.soft_cap != 0) {
      const float inverse = 1 / p.soft_cap;
      each([&](float& x, int) { x = rounded_product(p.soft_cap, tanhf(x * inverse)); });
    }
    if (Extras && p.slopes.data) {
      const Row at(plan, piece.target, smaller(row, piece.target.rows - 1));
      const float slope = slope_of(p, piece.target, at);
      const int ahead = at.query + piece.mask.shift - key;
      each([&](float& x, int column) { x = fmaf(-slope, fabsf(float(ahead - column)), x); });
    }
  }
};

}  // namespace attention::paged
