// The arithmetic between a step's products: from scores to weights, and from their gradients to the scores'.
#pragma once

#include "backward_shared.h"
#include "key_bias.h"
#include "scores.h"

namespace attention::backward {

// The scores of a warpgroup have 64 keys and this many queries.
constexpr int kStepQueries = kIsWidest ? kBlockQueries / kGroups : kBlockQueries;
using Scores = Fragment<kStepQueries>;
using NarrowScores = NarrowFragment<Element, kStepQueries>;

// Where a warpgroup's scores start, among the tile's keys and the block's queries.
JITOPS_DEVICE int first_row_of(int group) { return kIsWidest ? 0 : group * kWarpgroupRows; }
JITOPS_DEVICE int first_column_of(int group) { return kIsWidest ? group * kStepQueries : 0; }

// One block of queries of one head.
struct Step {
  const Tile& tile;
  int query, head;  // the block's first query, and its head among the tile's
  bool masked, last;
};

// Make it while the scores are multiplied, since it does all that needs none of them.
class Weighing {
 public:
  JITOPS_DEVICE Weighing(const Plan& plan, Shared& shared, int stage, const Step& step, int group)
      : plan_(plan),
        step_(step),
        statistics_(shared.statistics[stage]),
        bias_tile_(shared.bias(stage)),
        first_row_(first_row_of(group)),
        first_column_(first_column_of(group)),
        is_any_huge_(uniform(statistics_.has_huge_rows)) {
    if (kHasBias && !plan.changes.by_pair) {
      const BiasRow bias(plan.changes.extras, step.tile.keys.batch, head());
      key_bias_ = {bias[min(key(0), step.tile.band.keys - 1)], bias[min(key(1), step.tile.band.keys - 1)]};
    }
    if (kHasDropout)
      survivors_.draw(
          plan.changes,
          {Dropout::hash(statistics_.key_salt, key(0)), Dropout::hash(statistics_.key_salt, key(1))},
          statistics_.hashes + first_column_);
  }

  // Returns the weights that dropout keeps. The dot products become the factors for differentiate().
  JITOPS_DEVICE NarrowScores weigh(Scores& dots) const {
    // A few columns at a time leave registers for the soft cap's derivatives.
    constexpr int kColumns = kHasSoftCap ? 16 : kStepQueries;
    NarrowScores weights;
    JITOPS_UNROLL
    for (int first = 0; first < kStepQueries; first += kColumns) {
      Fragment<kColumns> part;
      JITOPS_UNROLL
      for (int i = 0; i < part.kCount; ++i) part[i] = dots[first / 2 + i];
      if (kHasSoftCap) squash(part, plan_.changes.series);
      const Fragment<kColumns> squashed = part;
      score(part, first_column_ + first);
      JITOPS_UNROLL
      for (int i = 0; i < part.kCount; ++i) {
        const float weight =
            weight_of(part[i], plan_.changes.unit, of_column(statistics_.offset, first / 2 + i));
        const float tanh = squashed[i] * plan_.changes.series.unit;
        dots[first / 2 + i] = kHasSoftCap ? weight * fmaf(-tanh, tanh, 1) : weight;
        part[i] = survivors_.kept(first / 2 + i, weight);
      }
      const auto narrowed = narrow<Element>(part);
      JITOPS_UNROLL
      for (int i = 0; i < kColumns / 4; ++i) weights.words[first / 4 + i] = narrowed.words[i];
    }
    return weights;
  }

  // From the gradients of the weights to those of the dot products, but for the scale and dropout's rescale.
  template <class Factors>
  JITOPS_DEVICE NarrowScores differentiate(Scores& grads, const Factors& factors) const {
    JITOPS_UNROLL
    for (int i = 0; i < grads.kCount; ++i)
      grads[i] = factor_at(factors, i) * (survivors_.kept(i, grads[i]) - of_column(statistics_.delta, i));
    if (kHasBias && plan_.grad_bias.data) write_grad_bias(grads);
    return narrow<Element>(grads);
  }

 private:
  JITOPS_DEVICE int head() const { return step_.tile.keys.head * step_.tile.heads + step_.head; }
  JITOPS_DEVICE int key(int half) const { return step_.tile.first_key + first_row_ + Scores::row(half); }

  // What the statistics say of value i's query.
  JITOPS_DEVICE float of_column(const float* values, int i) const {
    return jitops::load<2>(values + first_column_ + Scores::column(i & ~3))[i % 2];
  }

  static JITOPS_DEVICE float factor_at(const Scores& factors, int i) { return factors[i]; }
  static JITOPS_DEVICE float factor_at(const NarrowScores& factors, int i) {
    return to_float(jitops::Packed<Element, 2>{factors.words[i / 2]})[i % 2];
  }

  // `column` is the part's first in the block.
  template <int Columns>
  JITOPS_DEVICE void score(Fragment<Columns>& part, int column) const {
    const Changes& changes = plan_.changes;
    const int query = step_.query + column;
    if (kHasBias && changes.by_pair)
      add_pair_bias<true>(part, changes, bias_tile_, column, first_row_ + threadIdx.x / 32 % 4 * kWarpRows);
    else if (kHasBias)
      add_bias<false>(part, changes, [&](int i) { return key_bias_[part.half(i)]; });
    if (kHasAlibi)
      add_alibi(part, changes, {statistics_.slope, statistics_.slope},
                {key(0) - step_.tile.shift - query, key(1) - step_.tile.shift - query});
    if (step_.masked || is_any_huge_) {
      mask(part, query);
      if (is_any_huge_) move_huge_rows(part, column);
    }
  }

  // Queries past the end are zeros and add nothing, unless they meet a wild bias.
  template <int Columns>
  JITOPS_DEVICE void mask(Fragment<Columns>& part, int query) const {
    const Band& band = step_.tile.band;
    JITOPS_UNROLL
    for (int half = 0; half < 2; ++half) {
      const int end = kHasBias ? min(key(half) - band.low + 1, band.queries) : key(half) - band.low + 1;
      part.keep_columns(half, key(half) - band.high - query, key(half) < band.keys ? end - query : 0,
                        -INFINITY);
    }
  }

  template <int Columns>
  JITOPS_DEVICE void move_huge_rows(Fragment<Columns>& part, int first) const {
    const Tile& tile = step_.tile;
    const float* lse = plan_.lse.at(tile.query_start, tile.keys.batch, head());
    JITOPS_UNROLL
    for (int pair = 0; pair < part.kCount / 2; ++pair) {
      const int i = pair / 2 * 4 + pair % 2, column = first + part.column(i);  // value i + 2 has the same
      // Under wrong offsets the statistics may be another sequence's.
      const float total =
          __ldg(lse + min(step_.query + column, tile.band.queries - 1) * plan_.lse.row_stride);
      if (needs_lse(statistics_.offset[column]))
        part[i] = less_lse(part[i], plan_.changes.unit, total),
        part[i + 2] = less_lse(part[i + 2], plan_.changes.unit, total);
    }
  }

  JITOPS_DEVICE void write_grad_bias(const Scores& grads) const {
    const auto& to = plan_.grad_bias;
    const int query = step_.query + first_column_ + grads.column(0);
    const int queries = step_.tile.band.queries - query;
    float* corner = to.data + step_.tile.keys.batch * to.batch_stride + head() * to.head_stride;
    JITOPS_UNROLL
    for (int half = 0; half < 2; ++half) {
      if (key(half) >= step_.tile.band.keys) continue;
      float* next = corner + query * to.query_stride + key(half) * to.key_stride;
      JITOPS_UNROLL
      for (int i = 2 * half; i < grads.kCount; i += 4, next += 8 * to.query_stride) {
        if (i / 4 * 8 < queries) next[0] = grads[i] * plan_.changes.rescale;
        if (i / 4 * 8 + 1 < queries) next[to.query_stride] = grads[i + 1] * plan_.changes.rescale;
      }
    }
  }

  const Plan& plan_;
  const Step& step_;
  const Statistics& statistics_;
  const BiasTile& bias_tile_;
  const int first_row_, first_column_;
  const bool is_any_huge_;
  ByRow<float> key_bias_;
  Survivors<kStepQueries> survivors_;
};

}  // namespace attention::backward
