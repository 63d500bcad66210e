// The backward's consumers: a warpgroup's walk over tiles and steps, and the pieces that a step is made of.
#pragma once

#include <jitops/sm90/multiply.h>

#include "../exponents.h"
#include "backward_shared.h"

namespace attention::backward {

class Consumer {
 public:
  JITOPS_DEVICE Consumer(const Plan& plan, Shared& shared, int warp)
      : plan_(plan), shared_(shared), warp_(warp), group_(warp / 4) {}

  JITOPS_DEVICE void run() {
    for (;; ++tiles_) {
      const Tile& tile = shared_.tiles[shared_.work.await(tiles_)];
      const int blocks = uniform(tile.blocks), heads = uniform(tile.heads);
      if (blocks < 0) return;
      // Blocks that start within these queries need no mask.
      const int key = tile.first_key + group_ * kWarpgroupRows, last_key = key + kWarpgroupRows - 1;
      const int first_whole = uniform(last_key < tile.band.keys ? last_key - tile.band.high : INT32_MAX);
      const int last_whole = uniform(key - tile.band.low - (kBlockQueries - 1));
      int query = uniform(tile.last_query), head = 0;

      grad_k_.clear(), grad_v_.clear();
      shared_.values.await(tiles_), shared_.keys.await(tiles_);
      JITOPS_NO_UNROLL
      for (int left = blocks * heads; left; --left, ++step_) {
        const Step step{tile, query, head, query < first_whole || query > last_whole, left == 1};
        if constexpr (kIsWide)
          step_for_wide_heads(step);
        else
          step_for_narrow_heads(step);
        if (++head == heads) head = 0, query -= kBlockQueries;
      }
      if (!blocks) shared_.values.release(tiles_), shared_.keys.release(tiles_);
      write(tile.keys.skip(warp_ * kWarpRows));
      shared_.work.release(tiles_);
    }
  }

 private:
  using Scores = Fragment<kBlockQueries>;
  using NarrowScores = NarrowFragment<Element, kBlockQueries>;

  // One block of queries of one head.
  struct Step {
    const Tile& tile;
    int query, head;  // the block's first query, and its head among the tile's
    bool masked, last;
  };

  // The two schedules, which backward.cu defines.
  JITOPS_DEVICE void step_for_narrow_heads(const Step& step);
  JITOPS_DEVICE void step_for_wide_heads(const Step& step);

  // The factors of a step's products. Those of k and v are this warpgroup's rows.
  struct Factors {
    SharedView<Element, kBlockQueries, kHeadQK, kBlockQueries * kPanelRowBytes> q;
    SharedView<Element, kBlockQueries, kHeadV, kBlockQueries * kPanelRowBytes> grad_out;
    SharedView<Element, kWarpgroupRows, kHeadQK, kTileKeys * kPanelRowBytes> k;
    SharedView<Element, kWarpgroupRows, kHeadV, kTileKeys * kPanelRowBytes> v;
    const Statistics& statistics;
  };

  JITOPS_DEVICE Factors await_factors() {
    const int stage = shared_.queries.await(step_);
    return {shared_.q[stage].view(), shared_.grad_out[stage].view(),
            shared_.k.view<kWarpgroupRows>(group_ * kWarpgroupRows),
            shared_.v.view<kWarpgroupRows>(group_ * kWarpgroupRows), shared_.statistics[stage]};
  }

  // Turns scores into the softmax's weights.
  JITOPS_DEVICE void weigh(Scores& scores, const Statistics& statistics, const Step& step, bool huge) const {
    if (step.masked || huge) {
      mask(scores, step.tile, step.query);
      if (huge) move_huge_rows(scores, statistics, step.tile, step.query, step.head);
    }
    JITOPS_UNROLL
    for (int i = 0; i < scores.kCount; ++i)
      scores[i] = weight_of(scores[i], plan_.problem.scale,
                            jitops::load<2>(statistics.offset + scores.column(i & ~3))[i % 2]);
  }

  // A share of grad_q sums over the keys of both warpgroups. Gives its left factor, once that is awaited.
  JITOPS_DEVICE SharedView<Element, kWarpgroupRows, kTileKeys, kTileKeys * kPanelRowBytes, true> exchange(
      const NarrowScores& grad_scores) {
    Barrier& written = shared_.exchange.acquire(step_);
    auto& tile = shared_.grad_scores[shared_.exchange.stage(step_)];
    put_rows(tile, warp_ * kWarpRows, grad_scores);
    publish_shared();
    written.arrive_as_warp();
    return transposed(tile.view<kTileKeys, 64>(0, kBlockQueries == 64 ? 0 : 64 * group_));
  }

  JITOPS_DEVICE void mask(Scores& scores, const Tile& tile, int query) const {
    JITOPS_UNROLL
    for (int half = 0; half < 2; ++half) {
      const int key = tile.first_key + group_ * kWarpgroupRows + scores.row(half);
      const Band& band = tile.band;
      scores.keep_columns(half, key - band.high - query, key < band.keys ? key - band.low + 1 - query : 0,
                          -INFINITY);
    }
  }

  JITOPS_DEVICE void move_huge_rows(Scores& scores, const Statistics& statistics, const Tile& tile, int query,
                                    int head) const {
    const float* lse = plan_.lse.at(tile.query_start, tile.keys.batch, tile.keys.head * tile.heads + head);
    JITOPS_UNROLL
    for (int pair = 0; pair < scores.kCount / 2; ++pair) {
      const int i = pair / 2 * 4 + pair % 2, column = scores.column(i);  // value i + 2 has the same column
      // Under wrong offsets the statistics may be another sequence's.
      const float total = __ldg(lse + min(query + column, tile.band.queries - 1) * plan_.lse.row_stride);
      if (needs_lse(statistics.offset[column]))
        scores[i] = less_lse(scores[i], plan_.problem.scale, total),
        scores[i + 2] = less_lse(scores[i + 2], plan_.problem.scale, total);
    }
  }

  static JITOPS_DEVICE float weight_at(const Scores& weights, int i) { return weights[i]; }
  static JITOPS_DEVICE float weight_at(const NarrowScores& weights, int i) {
    return to_float(jitops::Packed<Element, 2>{weights.words[i / 2]})[i % 2];
  }

  // From the gradients of the weights to those of the scores.
  template <class Weights>
  static JITOPS_DEVICE void differentiate(Scores& grads, const Weights& weights,
                                          const Statistics& statistics) {
    JITOPS_UNROLL
    for (int i = 0; i < grads.kCount; ++i) {
      const float weight = weight_at(weights, i);
      grads[i] = weight * (grads[i] - jitops::load<2>(statistics.delta + grads.column(i & ~3))[i % 2]);
    }
  }

  template <int Columns>
  JITOPS_DEVICE void put_share(const Fragment<Columns>& share, int first_column) {
    JITOPS_UNROLL
    for (int i = 0; i < share.kCount; i += 4)
      *reinterpret_cast<float4*>(
          shared_.grad_q[group_].values[warp_ % 4][first_column / 8 + i / 4][lane_index()]) = {
          share[i], share[i + 1], share[i + 2], share[i + 3]};
  }

  JITOPS_DEVICE void write(RowsAt at) {
    shared_.shares[group_].acquire(step_);
    auto& staging = reinterpret_cast<SharedTile<Element, kWarpRows, kPanelColumns>&>(
        shared_.grad_q[group_].values[warp_ % 4]);
    const Problem& p = plan_.problem;
    store_rows(rows_at(plan_.grad_v, at, p.head_v), narrow<Element>(grad_v_), staging);
    grad_k_.scale_rows({p.scale, p.scale});
    store_rows(rows_at(plan_.grad_k, at, p.head_qk), narrow<Element>(grad_k_), staging);
  }

  const Plan& plan_;
  Shared& shared_;
  const int warp_, group_;
  uint32_t step_ = 0, tiles_ = 0;
  Fragment<kHeadQK> grad_k_;
  Fragment<kHeadV> grad_v_;
};

}  // namespace attention::backward
