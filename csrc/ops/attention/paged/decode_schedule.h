// Gives each block an equal share of all decoding sequences' keys, however their lengths differ.
//
// The tiles lie end to end, each as long as its steps of keys and a fixed cost, and that line is cut into
// shares. A tile that a cut crosses has a part in each share. Blocks for different key heads, and for a
// sequence's different tiles, take the same share side by side, so they read adjacent memory at one time.
#pragma once

#include "walk.h"

namespace attention::paged {

// T gives a tile's kRows, the keys of a kStep, and in steps the kTileCost and the kLeastShare. The grid is
// tile columns x key heads x shares.
template <class T>
class DecodeSchedule {
 public:
  // It awaits the previous kernel, as late as it can: shapes alone give some calls their first piece.
  JITOPS_DEVICE explicit DecodeSchedule(const Plan& plan) : plan_(plan) {
    if (plan.reads_lengths) jitops::await_previous_kernel();
    int tiles = 0;
    walk_.begin(plan, [&](const Sequence& sequence) {
      tiles += smaller(rounds_of(sequence), kManyTiles);
      return weight_of(sequence);
    });
    const int shares = shares_for(Walk::sum(smaller(tiles, kManyTiles)));
    // Rounded up, so that the shares reach the end.
    length_ = int64_t(float(walk_.total()) * jitops::approximate_reciprocal(shares) *
                      ((1 << kFraction) * (1 + 0x1p-20f))) +
              1;
    place_ = start_of(share()), end_ = start_of(share() + 1);
    if (end_ > walk_.total()) end_ = walk_.total();
  }

  // Thread 0 records the block's parts. It has a slot for a tile that an earlier share began, and one in the
  // second half for a tile that it begins.
  JITOPS_DEVICE bool next(Piece& piece) {
    Part part;
    const bool found = find(piece, part);
    Part* records = plan_.parts.records;
    if (is_first_) {
      jitops::await_previous_kernel();
      if (threadIdx.x == 0 && plan_.parts.slots)
        records[slot_in(share())].count = records[slot_in(gridDim.z + share())].count = 0;
    }
    is_first_ = false;
    if (found && piece.slot >= 0 && threadIdx.x == 0) records[piece.slot] = part;
    return found;
  }

 private:
  static constexpr int kFraction = 12;  // bits of a share's length
  static constexpr int kManyTiles = 1 << 14;

  JITOPS_DEVICE bool find(Piece& piece, Part& part) {
    while (place_ < end_) {
      const auto found = walk_.find(plan_, place_, [&](const Sequence& s) { return weight_of(s); });
      const Sequence sequence(plan_, found.sequence);
      const int steps = steps_of(sequence), length = steps + T::kTileCost;
      const int round = place_ - found.start < length ? 0 : (place_ - found.start) / length;
      const int64_t first_step = found.start + int64_t(round) * length + T::kTileCost;
      place_ = first_step + steps;
      const int tile = round * gridDim.x + blockIdx.x;
      if (first_step >= end_ || tile * T::kRows >= sequence.rows) continue;

      piece = Piece::of(plan_, sequence, blockIdx.y, tile, T::kRows);
      const int first_share = share_at(first_step), spanned = share_at(place_ - 1) - first_share + 1;
      const int count = plan_.p.splits ? smaller(spanned, plan_.p.splits) : spanned;
      const int index = share() - first_share;
      if (index >= count) continue;
      if (count == 1) return true;

      const int64_t before = start_of(share()) - first_step;
      Range own{before < 0 ? 0 : int(before), end_ < place_ ? int(end_ - first_step) : steps};
      if (count < spanned)
        own.begin = index * ((steps + count - 1) / count), own.end = own.begin + (steps + count - 1) / count;
      const int base = slot_in(first_share), first_key = sequence.seen_keys(plan_).begin;
      part = piece.become_part({count, index, slot_in(gridDim.z + first_share), base, slot_in(1) - column()},
                               {first_key + own.begin * T::kStep, first_key + own.end * T::kStep});
      return true;
    }
    return false;
  }

  static JITOPS_DEVICE int share() { return blockIdx.z; }
  static JITOPS_DEVICE int column() { return blockIdx.y * gridDim.x + blockIdx.x; }
  static JITOPS_DEVICE int slot_in(int share) { return share * gridDim.x * gridDim.y + column(); }

  // A round is one tile for each column. A tile with no keys still has a step, in which it writes zeros.
  JITOPS_DEVICE int rounds_of(const Sequence& sequence) const {
    const int tiles = sequence.rows > plan_.decode_rows ? 0 : ceil_div<T::kRows>(sequence.rows);
    return plan_.tile_columns.quotient(tiles + plan_.tile_columns.value - 1);
  }
  JITOPS_DEVICE int steps_of(const Sequence& sequence) const {
    return larger(steps_in<T::kStep>(sequence.seen_keys(plan_)), 1);
  }
  JITOPS_DEVICE int64_t weight_of(const Sequence& sequence) const {
    return int64_t(rounds_of(sequence)) * (steps_of(sequence) + T::kTileCost);
  }

  // Leaves a few blocks idle if the cuts then fall between tiles of equal lengths, which spares merging them.
  JITOPS_DEVICE int shares_for(int tiles) const {
    const int most = gridDim.z;
    const int shares =
        walk_.total() < most * T::kLeastShare ? uint32_t(walk_.total()) / T::kLeastShare + 1 : most;
    const int each = small_quotient(tiles + shares - 1, shares);
    const int even =
        each > 1 ? small_quotient(tiles + each - 1, each) : small_quotient(shares, larger(tiles, 1)) * tiles;
    return even >= shares - shares / 16 ? even : shares;
  }

  JITOPS_DEVICE int64_t start_of(int share) const { return length_ * share >> kFraction; }
  JITOPS_DEVICE int share_at(int64_t place) const {
    return small_quotient(((place + 1) << kFraction) - 1, length_);
  }

  const Plan& plan_;
  bool is_first_ = true;
  Walk walk_;
  int64_t length_, place_, end_;
};

}  // namespace attention::paged
