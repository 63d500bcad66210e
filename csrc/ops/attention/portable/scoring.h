// From the dot products of queries and keys to probabilities: the scale, the extras and the mask.
#pragma once

#include "../dropout.h"
#include "../exponents.h"
#include "place.h"

namespace attention::portable {

// What scoring a tile gives besides its scores.
template <class T>
struct Scored {
  ScoreTile<T> derivatives;  // of the soft cap
  // Whether the call has a bias and some pair is hidden. The band alone cannot then tell which rows no pair
  // uses, and those may hold NaN.
  bool hides = false;

  // Zeroes the gradients of hidden pairs' probabilities.
  JITOPS_DEVICE void forget_hidden(const ScoreTile<T>& scores, ScoreTile<T>& grads) {
    if (!hides) return;
    grads.each([&](float& grad, int r, int c) {
      if (scores(r, c) == -kInfinity) grad = derivatives(r, c) = 0;
    });
  }
};

// For one head of queries. `first` is always the first streamed row of the tile's step.
//
// The fast kernel leaves its scores unscaled, since the scale costs nothing in the exponent's multiply-add.
// The general one keeps true scores: a bias as low as the lowest float must survive.
template <class T>
class Scoring {
 public:
  JITOPS_DEVICE Scoring(const Problem& p, const Extras& extras, const Place<T>& at, int head)
      : extras_(extras),
        at_(at),
        head_(head),
        scale_(p.scale),
        shift_(Band::shift(p, at.queries.length, at.keys.length)),
        dropout_(T::kGeneral ? extras : Extras{}, at.batch, head) {
    const auto& slopes = extras.slopes;
    if (T::kGeneral && slopes.data)
      slope_ = slopes.data[at.batch * slopes.batch_stride + head * slopes.head_stride];
  }

  // What a score of 1 stands for.
  JITOPS_DEVICE float unit() const { return T::kGeneral ? 1 : scale_; }

  // Turns dot products into scores, of -inf where they are masked.
  JITOPS_DEVICE Scored<T> score(ScoreTile<T>& tile, int first) const {
    Scored<T> scored;
    scored.derivatives.each([](float& derivative, int, int) { derivative = 1; });
    if constexpr (T::kGeneral) {
      const float factor = bias_takes_scale() ? 1 : scale_;
      tile.each([&](float& x, int, int) { x = rounded_product(x, factor); });
      if (extras_.soft_cap != 0) cap(tile, scored.derivatives);
      if (extras_.bias.data) {
        const bool hides = extras_.float_bias ? add_bias<float>(tile, first) : add_bias<Element>(tile, first);
        scored.hides = any_in_team(hides) || is_cut(first);
      }
      if (extras_.slopes.data) add_alibi(tile, first);
    }
    if (is_cut(first)) mask(tile, first);
    return scored;
  }

  // What dropout multiplies each probability by, apart from rescale(): 0 or 1.
  JITOPS_DEVICE ScoreTile<T> survivors(int first) const {
    ScoreTile<T> kept;
    kept.each([](float& x, int, int) { x = 1; });
    if (T::kGeneral && extras_.dropout > 0)
      each_pair(kept, first, [&](float& x, int query, int key) { x = dropout_.keeps(query, key); });
    return kept;
  }
  JITOPS_DEVICE float rescale() const { return T::kGeneral ? dropout_.rescale : 1; }

  JITOPS_DEVICE void write_grad_bias(const Scores<float>& to, ScoreTile<T>& grad_scores, int first) const {
    if (!T::kGeneral || !to.data) return;
    each_pair(grad_scores, first, [&](float x, int query, int key) {
      if (query < at_.queries.length && key < at_.keys.length) to.data[index(to, query, key)] = x;
    });
  }

 private:
  // In one rounding, as on Hopper, whose forward this backward may follow.
  JITOPS_DEVICE bool bias_takes_scale() const { return extras_.bias.data && extras_.soft_cap == 0; }

  template <class Visit>
  JITOPS_DEVICE void each_pair(ScoreTile<T>& tile, int first, Visit visit) const {
    tile.each([&](float& x, int r, int c) {
      const int held = at_.team_row + row_of(r), streamed = first + column_of(c);
      visit(x, T::kHoldsKeys ? streamed : held, T::kHoldsKeys ? held : streamed);
    });
  }

  template <class Type>
  JITOPS_DEVICE int64_t index(const Scores<Type>& in, int query, int key) const {
    return at_.batch * in.batch_stride + head_ * in.head_stride + query * in.query_stride +
           key * in.key_stride;
  }

  JITOPS_DEVICE void cap(ScoreTile<T>& tile, ScoreTile<T>& derivatives) const {
    const float inverse = 1 / extras_.soft_cap;
    tile.each([&](float& x, int r, int c) {
      const float squashed = tanhf(x * inverse);
      x = rounded_product(extras_.soft_cap, squashed), derivatives(r, c) = 1 - squashed * squashed;
    });
  }

  // Pairs past the end read the last query's or key's bias, which spares each load a branch. Returns whether
  // it hid any of this lane's pairs.
  template <class Type>
  JITOPS_DEVICE bool add_bias(ScoreTile<T>& tile, int first) const {
    const Type* bias = static_cast<const Type*>(extras_.bias.data);
    const int last_query = at_.queries.length - 1, last_key = at_.keys.length - 1;
    const float factor = bias_takes_scale() ? scale_ : 1;
    float lowest = 0;
    each_pair(tile, first, [&](float& x, int query, int key) {
      const float term = jitops::to_float(bias[index(extras_.bias, query < last_query ? query : last_query,
                                                     key < last_key ? key : last_key)]);
      x = term == -kInfinity ? term : fmaf(x, factor, term);
      lowest = fminf(lowest, term);
    });
    return lowest == -kInfinity;
  }

  JITOPS_DEVICE void add_alibi(ScoreTile<T>& tile, int first) const {
    each_pair(tile, first, [&](float& x, int query, int key) {
      x = fmaf(-slope_, fabsf(float(query + shift_ - key)), x);
    });
  }

  JITOPS_DEVICE bool is_cut(int first) const {
    // Streamed queries past the end are zeros and add nothing, unless extras make their weights overflow.
    if (T::kGeneral && T::kHoldsKeys && first + T::kStep > at_.queries.length) return true;
    return T::kHoldsKeys ? at_.band.cuts(first, T::kStep, at_.team_row, T::kTeamRows)
                         : at_.band.cuts(at_.team_row, T::kTeamRows, first, T::kStep);
  }

  JITOPS_DEVICE void mask(ScoreTile<T>& tile, int first) const {
    tile.each([&](float& x, int r, int c) {
      // Counted from this lane's first column, so that each comparison is with a constant.
      const Range seen = at_.reach(at_.team_row + row_of(r), 1);
      const int origin = first + column_of(0), column = column_of(c) - column_of(0);
      if (column < seen.begin - origin || column >= seen.end - origin) x = -kInfinity;
    });
  }

  const Extras& extras_;
  const Place<T>& at_;
  int head_;
  float scale_, slope_ = 0;
  int shift_;
  Dropout dropout_;
};

}  // namespace attention::portable
