// The backward's consumers: a warpgroup's walk over tiles and steps, and how its results leave.
#pragma once

#include <jitops/sm90/multiply.h>

#include "backward_weighing.h"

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
      const int key = tile.first_key + first_row(), last_key = key + kWarpgroupRows - 1;
      const int first_whole = uniform(last_key < tile.band.keys ? last_key - tile.band.high : INT32_MAX);
      const int last_seeing =
          kHasBias ? min(key - tile.band.low, tile.band.queries - 1) : key - tile.band.low;
      const int last_whole = uniform(last_seeing - (kBlockQueries - 1));
      int query = uniform(tile.last_query), head = 0;

      grad_k_.clear(), grad_v_.clear();
      shared_.values.await(tiles_), shared_.keys.await(tiles_);
      JITOPS_NO_UNROLL
      for (int left = blocks * heads; left; --left, ++step_) {
        step({tile, query, head, query < first_whole || query > last_whole, left == 1});
        if (++head == heads) head = 0, query -= kBlockQueries;
      }
      if (!blocks) shared_.values.release(tiles_), shared_.keys.release(tiles_);
      write(tile.keys.skip(first_row() + warp_ % 4 * kWarpRows));
      shared_.work.release(tiles_);
    }
  }

 private:
  // Of grad_k and grad_v, in a warpgroup.
  static constexpr int kColumnsQK = kIsWidest ? kHeadQK / kGroups : kHeadQK;
  static constexpr int kColumnsV = kIsWidest ? kHeadV / kGroups : kHeadV;

  // backward.cu has one for each width of heads.
  JITOPS_DEVICE void step(const Step& step);

  JITOPS_DEVICE int first_row() const { return first_row_of(group_); }

  // The factors of this warpgroup's scores and grads.
  struct Factors {
    SharedView<Element, kStepQueries, kHeadQK, kBlockQueries * kPanelRowBytes> q;
    SharedView<Element, kStepQueries, kHeadV, kBlockQueries * kPanelRowBytes> grad_out;
    SharedView<Element, kWarpgroupRows, kHeadQK, kTileKeys * kPanelRowBytes> k;
    SharedView<Element, kWarpgroupRows, kHeadV, kTileKeys * kPanelRowBytes> v;
    int stage;
  };

  JITOPS_DEVICE Factors await_factors() {
    const int stage = shared_.queries.await(step_), query = first_column_of(group_);
    return {shared_.q[stage].view<kStepQueries>(query), shared_.grad_out[stage].view<kStepQueries>(query),
            shared_.k.view<kWarpgroupRows>(first_row()), shared_.v.view<kWarpgroupRows>(first_row()), stage};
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

  template <int Columns>
  JITOPS_DEVICE void put_share(const Fragment<Columns>& share, int stage, int first_column = 0) {
    WarpShare& to = shared_.share(group_, warp_ % 4, stage);
    JITOPS_UNROLL
    for (int i = 0; i < share.kCount; i += 4)
      *reinterpret_cast<float4*>(to.values[first_column / 8 + i / 4][lane_index()]) = {
          share[i], share[i + 1], share[i + 2], share[i + 3]};
  }

  JITOPS_DEVICE void write(RowsAt at) {
    const Problem& p = plan_.problem;
    auto store = [&](const Rows<Element>& to, int width, auto& sums, float factor) {
      const int column = kIsWidest ? group_ * 2 * sums.kCount : 0;
      sums.scale_rows({factor, factor});
      store_rows(GlobalRows<Element>{to.at(at.row, at.batch, at.head) + column, to.row_stride, at.count,
                                     width - column},
                 narrow<Element>(sums), shared_.staging(warp_));
    };
    // Until the room for staging is free.
    kIsWidest ? shared_.exchange.acquire(step_) : shared_.shares[group_].acquire(step_);
    const float rescale = kHasDropout ? plan_.changes.rescale : 1;
    store(plan_.grad_v, p.head_v, grad_v_, rescale);
    store(plan_.grad_k, p.head_qk, grad_k_, p.scale * rescale);
    if (kIsWidest) meet<kGroups * kWarpgroupThreads>(1 + kGroups);
  }

  const Plan& plan_;
  Shared& shared_;
  const int warp_, group_;
  uint32_t step_ = 0, tiles_ = 0;
  Fragment<kColumnsQK> grad_k_;
  Fragment<kColumnsV> grad_v_;
};

}  // namespace attention::backward
