// How the forward divides a call into tiles, and deals those out.
#pragma once

#include <jitops/rows/host.h>

#include "plan.h"

namespace attention::forward {

using jitops::rows::ceil_div, jitops::rows::smaller;

class Division {
 public:
  // One warpgroup alone takes less time over a step. That pays where tiles are few, or have few rows.
  static Division of(const ForwardParams& p) {
    const Division whole(p, kGroups);
    if (whole.has_offsets()) return whole;
    if (whole.tiles_ >= whole.blocks_ && int64_t(p.queries.rows) * whole.pack > sm90::kWarpgroupRows)
      return whole;
    const Division alone(p, 1);
    return alone.time_ < whole.time_ ? alone : whole;
  }

  int groups, pack = 1, parts = 1;

  int tile_queries() const { return queries_in_a_tile(pack); }

  // Whether the lightest tile has most of the keys of the heaviest.
  bool tiles_are_alike() const {
    const bool is_unmasked = p_.left == kUnbounded && p_.right == kUnbounded;
    return !has_offsets() && (is_unmasked || (!p_.top_left && p_.queries.rows <= p_.keys.rows / 8));
  }

  // If so they are all sorted by weight, and need no counter. Their keys stay in L2 in any order.
  bool tiles_are_few() const { return !has_offsets() && tiles_ * parts <= kFewRounds * blocks_; }

  bool needs_counter() const { return !tiles_are_alike() && !tiles_are_few() && tiles_ * parts > blocks_; }

 private:
  static constexpr int kFewRounds = 4, kMostParts = 256;
  // In microseconds on an H100. The last is for the sums of as many parts as fill each block's tile.
  static constexpr float kStep = 1.55f, kStepAlone = kIsNarrow ? 0.8f : 1.0f;
  static constexpr float kTile = 0.75f, kMerge = 1.7f, kFullParts = 3.5f;

  Division(const ForwardParams& p, int working) : groups(working), p_(p), blocks_(jitops::multiprocessors()) {
    tiles_ = tiles_with(1);
    choose_pack();
    if (!has_offsets()) choose_parts();
  }

  bool has_offsets() const { return p_.queries.offsets || p_.keys.offsets; }
  int queries_in_a_tile(int heads) const { return groups * (sm90::kWarpgroupRows / heads); }
  int64_t tiles_with(int heads) const {
    return tile_count(p_.queries, p_.batch, queries_in_a_tile(heads)) * (p_.heads / heads);
  }

  // The one that makes the fewest tiles. The rows of a tile share one row of any bias, and dropout's salts.
  void choose_pack() {
    const Scores<const void>& bias = p_.extras.bias;
    const int group = p_.heads / p_.key_heads;
    if (group == 1 || kHasDropout || (kHasBias && (bias.head_stride || bias.query_stride))) return;
    for (const int heads : {int(smaller(group & -group, kMostPacked)), group})
      if (heads <= kMostPacked && tiles_with(heads) < tiles_) pack = heads, tiles_ = tiles_with(heads);
  }

  // The count that ends soonest, of those that just fill a few rounds of blocks.
  void choose_parts() {
    const int64_t keys = smaller(p_.keys.rows, int64_t(p_.left) + p_.right + tile_queries());
    const int64_t steps = ceil_div(keys, kBlockKeys);
    const float step = groups == 1 ? kStepAlone : kStep;
    time_ = ceil_div(tiles_, blocks_) * (steps * step + kTile);
    if (tiles_ >= (tiles_are_alike() ? kFewRounds : 1) * blocks_) return;
    const float fullness = float(p_.batch) * p_.queries.rows * p_.heads * kHeadV / (128 * 128 * blocks_);
    const int limit = p_.splits ? smaller(p_.splits, kMostParts) : kMostParts;
    for (int rounds = 1; rounds <= kFewRounds; ++rounds) {
      const int most = smaller(rounds * blocks_ / tiles_, limit);
      if (most < 2 || steps * step < kMerge) continue;
      const int64_t each = ceil_div(steps, most), count = ceil_div(steps, each);
      const float time = 1.05f * rounds * (each * step + kTile) + kMerge + count * fullness * kFullParts;
      if (time < time_) time_ = time, parts = count;
    }
  }

  const ForwardParams& p_;
  int blocks_;
  int64_t tiles_;  // before any split
  float time_ = 0;
};

}  // namespace attention::forward
