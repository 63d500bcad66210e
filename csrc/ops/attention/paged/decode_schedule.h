// Gives each block an equal share of all decoding sequences' keys, however their lengths differ.
//
// The tiles lie end to end, each as long as its steps of keys and a fixed cost, and that line is cut into
// shares. A tile that a cut crosses has a part in each share. Blocks for different key heads, and for a
// sequence's different tiles, take the same share side by side, so they read adjacent memory at one time.
#pragma once

#include "walk.h"

namespace attention::paged {

// T gives a tile's kRows, the keys of a kStep, and in steps the kTileCost and the kLeastShare.
template <class T>
class DecodeSchedule {
 public:
  // One thread of the block `records` its parts. It has the slots blockIdx.x, for a tile that an earlier
  // share began, and gridDim.x + blockIdx.x for one that it begins.
  JITOPS_DEVICE DecodeSchedule(const Plan& plan, bool records) : plan_(plan), records_(records) {
    if (records && plan.parts.slots)
      plan.parts.records[blockIdx.x].count = plan.parts.records[gridDim.x + blockIdx.x].count = 0;
    if (records && plan.claimed && blockIdx.x == 0) *plan.claimed = 0;
    int tiles = 0;
    walk_.begin(plan, [&](const Sequence& sequence) {
      tiles += rounds_of(sequence);
      return weight_of(sequence);
    });
    total_ = walk_.total();
    shares_ = shares_for(jitops::wave_reduce(tiles, jitops::Sum()));
    place_ = start_of(share()), end_ = share() < shares_ ? start_of(share() + 1) : 0;
  }

  JITOPS_DEVICE bool next(Piece& piece) {
    while (place_ < end_) {
      const auto found = walk_.find(plan_, place_, [&](const Sequence& s) { return weight_of(s); });
      const Sequence sequence(plan_, found.sequence);
      const Range seen = sequence.seen_keys(plan_.p);
      const int steps = steps_of(sequence), length = steps + T::kTileCost;
      const int round = sequence.rows <= T::kRows ? 0 : (place_ - found.start) / length;
      const int64_t first_step = found.start + int64_t(round) * length + T::kTileCost;
      place_ = first_step + steps;
      const int column = blockIdx.x % columns();
      const int tile = round * plan_.tile_columns + column % plan_.tile_columns;
      if (first_step >= end_ || tile * T::kRows >= sequence.rows) continue;

      piece = Piece::of<T::kRows>(plan_, sequence, column / plan_.tile_columns, tile);
      const int first_share = share_at(first_step), spanned = share_at(place_ - 1) - first_share + 1;
      const int count = plan_.p.splits ? smaller(spanned, plan_.p.splits) : spanned;
      const int index = share() - first_share;
      if (index >= count) continue;
      if (count == 1) return true;
      auto cut = [&](int part) {
        const int64_t step =
            count < spanned ? ceil_div(steps, count) * part : start_of(first_share + part) - first_step;
        return seen.begin + T::kStep * int(step < 0 ? 0 : step > steps ? steps : step);
      };
      const int base = first_share * columns() + column;
      piece.become_part(plan_.parts, {count, index, int(gridDim.x) + base, base, columns()},
                        {cut(index), cut(index + 1)}, records_);
      return true;
    }
    return false;
  }

 private:
  JITOPS_DEVICE int columns() const { return plan_.p.key_heads * plan_.tile_columns; }
  JITOPS_DEVICE int share() const { return blockIdx.x / columns(); }

  // A round is one tile for each column. A tile with no keys still has a step, in which it writes zeros.
  JITOPS_DEVICE int rounds_of(const Sequence& sequence) const {
    if (sequence.rows > plan_.decode_rows) return 0;
    const int tiles = ceil_div(sequence.rows, T::kRows);
    return tiles <= plan_.tile_columns ? tiles > 0 : ceil_div(tiles, plan_.tile_columns);
  }
  JITOPS_DEVICE int steps_of(const Sequence& sequence) const {
    return larger(steps_in<T::kStep>(sequence.seen_keys(plan_.p)), 1);
  }
  JITOPS_DEVICE int64_t weight_of(const Sequence& sequence) const {
    return int64_t(rounds_of(sequence)) * (steps_of(sequence) + T::kTileCost);
  }

  // Leaves a few blocks idle if the cuts then fall between tiles of equal lengths, which spares merging them.
  JITOPS_DEVICE int shares_for(int tiles) const {
    const int64_t affordable = total_ / T::kLeastShare + 1;
    const int most = gridDim.x / columns(), shares = affordable < most ? int(affordable) : most;
    if (!tiles) return shares;
    const int even = tiles <= shares ? shares / tiles * tiles : ceil_div(tiles, ceil_div(tiles, shares));
    return even >= shares - shares / 16 ? even : shares;
  }

  JITOPS_DEVICE int64_t start_of(int share) const { return uint64_t(total_) * share / uint32_t(shares_); }
  JITOPS_DEVICE int share_at(int64_t place) const {
    return (uint64_t(place + 1) * shares_ - 1) / uint64_t(total_);
  }

  const Plan& plan_;
  const bool records_;
  Walk walk_;
  int64_t total_, place_, end_;
  int shares_;
};

}  // namespace attention::paged
