// What the dense forward's consumers do with a tile: see forward_consumer.h.
#pragma once

#include <jitops/sm90/copy.h>

#include "../sinks.h"
#include "forward_consumer.h"
#include "scores.h"

namespace attention::forward {

// What the changes to the scores need to know of one block of keys.
struct alignas(16) KeyTerms {
  float bias[kBlockKeys];
  uint32_t hashes[kBlockKeys];
  uint32_t hides;  // whether any of that bias is -inf
};

// Shared memory that only a bias and dropout use.
struct Terms {
  using BiasTile = SharedTile<Element, kBiasRows, kBlockKeys>;
  // They are written after their keys' stage is acquired, and read until the next step's is released.
  static constexpr int kSlots = kStages + 1;

  KeyTerms of_keys[kSlots];
  Pipeline<1> biases[kGroups];
  BiasTile pair_bias[kGroups];  // last, since a variant with no bias has no room for it
};

struct Job {
  static constexpr int kGroups = forward::kGroups;
  // A third gives the producer time to find the next tile.
  static constexpr int kValueStages = kHeadQK <= 128 && !kHasBias ? 3 : kStages;
  static constexpr bool kUnitVaries = false;
  // Where the softmax takes about as long as the other's products, and the values have a stage to spare.
  static constexpr int kLateKeys = kGroups == 2 && kHeadQK <= 128 && !kHasChanges ? kBlockKeys / 2 : 0;
  // Where there are registers for them.
  static constexpr bool kHoldsQueries = kGroups == 2 && kHeadQK <= 128 && !kHasBias && !kHasDropout;

  // Its keys count from the first that the sequence's queries see.
  struct Tile {
    RowsAt queries;  // with the first head of the pack
    Band band;
    int first_query;
    int last_key, blocks;
    int part;
    int shift;  // from a query to the key at its position
    uint32_t query_salt;
    float sinks[kMostPacked];
  };

  const Plan& plan;
  Terms& terms;
  int groups = uniform(plan.groups);  // or ptxas would read it again ahead of each product

  // Two would mostly keep half a step apart by themselves. But once a late load has released both together
  // they stay together, and take up to half as long again.
  JITOPS_DEVICE bool takes_turns() const { return groups > 1; }
  JITOPS_DEVICE void await_loads() const {}
  JITOPS_DEVICE float unit(const Tile&) const { return plan.changes.unit; }

  JITOPS_DEVICE Range plain_starts(const Tile& tile, int group) const {
    const int query = first_query_of(tile, group);
    if (!has_rows(tile, group)) return {};
    return {query + plan.q.box_rows - 1 + tile.band.low,
            min(query + tile.band.high + 1, tile.band.keys) - kBlockKeys + 1};
  }

  JITOPS_DEVICE bool is_hidden(const Tile& tile, int group, int key) const {
    const int query = first_query_of(tile, group);
    return !has_rows(tile, group) | (key >= query + plan.q.box_rows + tile.band.high) |
           (key + kBlockKeys <= query + tile.band.low);
  }

  JITOPS_DEVICE Survivors<kBlockKeys> draw(const Tile& tile, int group, uint32_t step) const {
    Survivors<kBlockKeys> survivors;
    if (kHasDropout)
      survivors.draw(plan.changes,
                     {Dropout::hash(tile.query_salt, query_of(tile, group, 0)),
                      Dropout::hash(tile.query_salt, query_of(tile, group, 1))},
                     terms.of_keys[step % Terms::kSlots].hashes);
    return survivors;
  }

  JITOPS_DEVICE void drop(BlockScores& weights, const Survivors<kBlockKeys>& survivors) const {
    JITOPS_UNROLL
    for (int i = 0; i < weights.kCount; ++i) weights[i] = survivors.kept(i, weights[i]);
  }

  JITOPS_DEVICE void change(BlockScores& scores, const Tile& tile, int group, int key, uint32_t step) const {
    RowPair slopes;
    JITOPS_UNROLL
    for (int half = 0; kHasAlibi && half < 2; ++half)
      slopes[half] =
          __ldg(plan.changes.extras.slopes.at(0, tile.queries.batch, head_of(tile, scores.row(half))));
    if (kHasSoftCap) squash(scores, plan.changes.series);
    if (kHasBias) add_any_bias(scores, group, step);
    if (kHasAlibi)
      add_alibi(scores, plan.changes, slopes,
                {query_of(tile, group, 0) + tile.shift - key, query_of(tile, group, 1) + tile.shift - key});
  }

  JITOPS_DEVICE void score(BlockScores& scores, const Tile& tile, int group, int key) const {
    JITOPS_UNROLL
    for (int half = 0; half < 2; ++half) {
      const int query = query_of(tile, group, half);
      const Band& band = tile.band;
      scores.keep_columns(half, query + band.low - key, min(query + band.high + 1, band.keys) - key,
                          -INFINITY);
    }
  }

  JITOPS_DEVICE void write(Fragment<kHeadV>& out, const OnlineSoftmax& softmax, const Tile& tile, int warp,
                           Staging& staging) const {
    const RowsAt at = tile.queries.skip(warp / 4 * plan.q.box_rows);
    const int rows = min(at.count, plan.q.box_rows) * plan.pack.value, first = warp % 4 * kWarpRows;
    const Mass masses[] = {softmax.mass(0), softmax.mass(1)};
    if (plan.parts.count.value > 1) return write_part(out, masses, at, rows, tile.part);
    RowPair factors, lses;
    JITOPS_UNROLL
    for (int half = 0; half < 2; ++half) {
      const float sum = masses[half].sum, sink = tile.sinks[plan.pack.remainder(out.row(half))];
      const RowEnd end = end_row(sum, softmax.peak(half).lse(__logf(sum), unit(tile)), sink);
      factors[half] = kHasDropout ? end.factor * plan.changes.rescale : end.factor, lses[half] = end.lse;
    }
    out.scale_rows(factors);
    Element* const corner = plan.out.at(at.row, at.batch, at.head);
    scatter_rows([&](int row) { return corner + offset_of(first + row, plan.out); }, rows - first,
                 plan.problem.head_v, narrow<Element>(out), staging);
    const int half = lane_index() % 4, row = out.row(half);
    if (half < 2 && row < rows && plan.lse.data)
      plan.lse.at(at.row, at.batch, at.head)[offset_of(row, plan.lse)] = half ? lses[1] : lses[0];
  }

  JITOPS_DEVICE int first_query_of(const Tile& tile, int group) const {
    return tile.first_query + group * plan.q.box_rows;
  }
  JITOPS_DEVICE bool has_rows(const Tile& tile, int group) const {
    return tile.queries.count > group * plan.q.box_rows;
  }
  // Of one of this thread's two rows.
  JITOPS_DEVICE int query_of(const Tile& tile, int group, int half) const {
    return first_query_of(tile, group) + plan.pack.quotient(BlockScores::row(half));
  }
  // These two are of a warpgroup's row.
  JITOPS_DEVICE int head_of(const Tile& tile, int row) const {
    return tile.queries.head + plan.pack.remainder(row);
  }
  template <class Type>
  JITOPS_DEVICE int64_t offset_of(uint32_t row, const Rows<Type>& in) const {
    return uint32_t(plan.pack.quotient(row)) * in.row_stride +
           uint32_t(plan.pack.remainder(row)) * in.head_stride;
  }

  JITOPS_DEVICE void add_any_bias(BlockScores& scores, int group, uint32_t step) const {
    if (plan.changes.by_pair) {
      terms.biases[group].await(step);
      add_pair_bias<false>(scores, plan.changes, terms.pair_bias[group], threadIdx.x / 32 % 4 * kWarpRows, 0);
      return terms.biases[group].release(step);
    }
    const KeyTerms& of_keys = terms.of_keys[step % Terms::kSlots];
    auto bias = [&](int i) { return jitops::load<2>(of_keys.bias + scores.column(i & ~3))[i % 2]; };
    if (uniform(of_keys.hides)) return add_bias<true>(scores, plan.changes, bias);
    add_bias<false>(scores, plan.changes, bias);
  }

  JITOPS_DEVICE void write_part(const Fragment<kHeadV>& out, const Mass* masses, RowsAt at, int rows,
                                int part) const {
    const Problem& p = plan.problem;
    JITOPS_UNROLL
    for (int half = 0; half < 2; ++half) {
      const int row = out.row(half);
      if (row >= rows) continue;
      const uint32_t query = at.batch * p.queries.rows + at.row + plan.pack.quotient(row);
      const uint32_t index = part * plan.parts.rows + query * p.heads + at.head + plan.pack.remainder(row);
      if (lane_index() % 4 == 0) plan.parts.masses[index] = masses[half];
      float* sums = plan.parts.sums + uint64_t(index) * kHeadV + out.column(0);
      JITOPS_UNROLL
      for (int i = 2 * half; i < out.kCount; i += 4)
        *reinterpret_cast<float2*>(sums + i / 4 * 8) = {out[i], out[i + 1]};
    }
  }
};

struct Shared : SharedFor<Job> {
  JITOPS_DEVICE Terms& terms() {
    constexpr int kUsed = kHasBias ? sizeof(Terms) : kHasDropout ? sizeof(Terms::of_keys) : 0;
    static_assert(sizeof(Shared) + kUsed <= kSharedBytes);
    static_assert(!kIsNarrow || sizeof(Shared) - (kGroups - 1) * sizeof(OfGroup) <= kHalfSharedBytes);
    return *reinterpret_cast<Terms*>(this + 1);
  }
};

}  // namespace attention::forward
