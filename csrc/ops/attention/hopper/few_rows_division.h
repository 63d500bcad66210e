// Which calls few_rows.cu takes, and how it shares out their keys.
#pragma once

#include <jitops/rows/host.h>

#include "plan.h"

namespace attention::few_rows {

using jitops::rows::ceil_div, jitops::rows::smaller;

// Not with `num_splits=1`, since the warps of a block split keys too.
inline bool serves(const ForwardParams& p) {
  return kIsCompiled && !p.queries.offsets && !p.keys.offsets && p.splits != 1 &&
         int64_t(p.queries.rows) * (p.heads / p.key_heads) <= kMostRows;
}

// A tile is one key head of one sequence. Each of its parts has a block.
class Division {
 public:
  explicit Division(const ForwardParams& p)
      : tiles(int64_t(p.batch) * p.key_heads),
        steps_(ceil_div(smaller(p.keys.rows, int64_t(p.left) + p.right + p.queries.rows), kStep)),
        multiprocessors_(jitops::multiprocessors()) {
    const int64_t slots = multiprocessors_ * kResidentWarps;
    const int warps_of_a_part = 2 * tiles <= multiprocessors_ ? kResidentWarps / 2 : kFewWarps;
    const int64_t most = smaller(slots / (tiles * warps_of_a_part), ceil_div(steps_, warps_of_a_part));
    if (most > 1 && is_merging_worthwhile()) {
      warps = warps_of_a_part, parts = smaller(smaller(most, multiprocessors_), p.splits ? p.splits : most);
    } else {
      warps = kResidentWarps / most_tiles();
      if (warps < 2) warps = kFewWarps;  // too many to run at once, and the last should end soon
    }
    // No more than end in as many rounds, since each adds to the block's merge.
    warps = ceil_div(steps_, parts * ceil_div(steps_, warps * parts));
  }

  const int64_t tiles;
  int warps, parts = 1;

 private:
  static constexpr int kFewWarps = 4;
  // In microseconds on an H200: a multiprocessor's loads for one step, alone and while all others load.
  static constexpr float kStepAlone = 0.145f * kHeadQK / 128, kStepAmongAll = 0.25f * kHeadQK / 128;
  static constexpr float kMerge = 2.5f;

  int64_t most_tiles() const { return ceil_div(tiles, multiprocessors_); }

  bool is_merging_worthwhile() const {
    const float share = float(tiles) / multiprocessors_, idle = 1 - share / most_tiles();
    const float if_even = share * steps_ * kStepAmongAll;
    // The busy ones take up only some of the bandwidth that the idle ones leave.
    return most_tiles() * steps_ * kStepAlone > if_even + kMerge ||
           (idle > 0.1f && 0.7f * idle * if_even > kMerge);
  }

  const int64_t steps_, multiprocessors_;
};

}  // namespace attention::few_rows
