// A softmax over rows that arrive a step at a time.
#pragma once

#include <jitops/tiles.h>

#include "../exponents.h"

namespace attention::portable {

using namespace jitops::tiles;

// Scores is a step's Tile, in which a score of 1 stands for `unit`.
template <class Scores>
class RunningSoftmax {
 public:
  JITOPS_DEVICE explicit RunningSoftmax(float unit) : unit_(unit) {
    repeat<kLaneRows>([&](int r) { sum_[r] = 0; });
  }

  // Turns scores into weights, and keeps `out`, the weighted sum so far, on the same scale.
  template <class Sums>
  JITOPS_DEVICE void weigh(Scores& tile, Sums& out) {
    EachRow highest;
    tile.each([&](float x, int r, int c) { highest[r] = c == 0 ? x : fmaxf(highest[r], x); });
    bool unsettled = false;
    EachRow offset;
    repeat<kLaneRows>([&](int r) {
      unsettled |= peaks_[r].is_unsettled(highest[r], unit_);
      offset[r] = peaks_[r].offset(unit_);
    });
    if (any_in_team(unsettled)) follow(highest, out), offset = move_huge_rows(tile);
    tile.each([&](float& x, int r, int) { sum_[r] += x = weight_of(x, unit_, offset[r]); });
  }

  JITOPS_DEVICE Peak peak(int r) const { return peaks_[r]; }
  // Of the whole row's weights. All of the team must ask.
  JITOPS_DEVICE float sum(int r) const { return across_row(sum_[r], jitops::Sum()); }

 private:
  static constexpr int kLaneRows = Scores::kLaneRows;
  using EachRow = jitops::Vector<float, kLaneRows>;

  template <class Sums>
  JITOPS_DEVICE void follow(const EachRow& highest, Sums& out) {
    EachRow factor;
    repeat<kLaneRows>([&](int r) {
      factor[r] = peaks_[r].follow(across_row(highest[r], jitops::Max()), unit_);
      sum_[r] *= factor[r];
    });
    out.each([&](float& x, int r, int) { x *= factor[r]; });
  }

  // Moves any row of huge scores to its origin. Returns the offsets that then apply.
  JITOPS_DEVICE EachRow move_huge_rows(Scores& tile) const {
    tile.each([&](float& x, int r, int) { x -= peaks_[r].origin(unit_); });
    EachRow offset;
    repeat<kLaneRows>([&](int r) { offset[r] = peaks_[r].offset_from_origin(unit_); });
    return offset;
  }

  const float unit_;
  Peak peaks_[kLaneRows];
  EachRow sum_;  // of this lane's columns only
};

}  // namespace attention::portable
