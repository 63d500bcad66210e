// Deals the tiles of prefilling sequences to blocks.
//
// A tile with more than twice a block's fair share of all the work is split evenly, so there are no more
// parts than blocks. Each block first takes one of those, and then claims whole tiles until none is left.
#pragma once

#include "walk.h"

namespace attention::paged {

// T gives a tile's kRows, and the keys of a kStep.
template <class T>
class PrefillSchedule {
 public:
  // One thread of the block `records` its part, whose slot is blockIdx.x.
  JITOPS_DEVICE PrefillSchedule(const Plan& plan, bool records)
      : plan_(plan), records_(records), phase_(plan.parts.slots ? kMeasuring : kWhole) {
    if (records && plan.parts.slots) plan.parts.records[blockIdx.x].count = 0;
  }

  // claim() gives all threads the same number from Plan::claimed.
  template <class Claim>
  JITOPS_DEVICE bool next(Piece& piece, Claim claim) {
    auto weigh = [&](const Sequence& sequence) { return weight_of(sequence); };
    int place;
    JITOPS_NO_UNROLL
    for (;; phase_ = Phase(phase_ + 1)) {
      if (phase_ != kClaiming) walk_.begin(plan_, weigh);
      if (phase_ == kMeasuring) {
        const int64_t fair = walk_.total() / gridDim.x + 1;
        part_steps_ = larger(fair < kUnbounded ? fair : kUnbounded, kLeastPrefillPart / T::kStep);
        continue;
      }
      place = phase_ == kParts ? blockIdx.x : claim();
      if (place < walk_.total()) break;
      if (phase_ != kParts) return false;
    }

    const auto found = walk_.find(plan_, place, weigh);
    const Sequence sequence(plan_, found.sequence);
    const int count = phase_ == kParts ? parts_of(sequence) : 1, index = (place - int(found.start)) % count;
    const int tiles = ceil_div(sequence.rows, T::kRows), heads = plan_.p.key_heads;
    const Ranked tile =
        rank_in_sections(tiles * heads - 1 - (place - int(found.start)) / count, tiles, heads, 2 * gridDim.x);
    piece = Piece::of<T::kRows>(plan_, sequence, tile.column, tile.rank);
    if (phase_ == kParts) {
      const int length = ceil_div(steps_in<T::kStep>(piece.keys), count) * T::kStep;
      const int first = piece.keys.begin + index * length;
      piece.become_part(plan_.parts, {count, index, place - index, place - index, 1}, {first, first + length},
                        records_);
    }
    phase_ = phase_ == kParts ? kWhole : kClaiming;
    return true;
  }

 private:
  enum Phase { kMeasuring, kParts, kWhole, kClaiming };

  // The most that a tile has.
  JITOPS_DEVICE int steps_of(const Sequence& sequence) const {
    const Range seen = sequence.seen_keys(plan_.p);
    const int widest = plan_.p.left + plan_.p.right + T::kRows;
    return steps_in<T::kStep>({seen.begin, smaller(seen.end, seen.begin + widest)});
  }

  JITOPS_DEVICE int parts_of(const Sequence& sequence) const {
    const int parts = larger(steps_of(sequence) / part_steps_, 1);
    return plan_.p.splits ? smaller(parts, plan_.p.splits) : parts;
  }

  JITOPS_DEVICE int64_t weight_of(const Sequence& sequence) const {
    if (sequence.rows <= plan_.decode_rows) return 0;
    const int64_t tiles = int64_t(ceil_div(sequence.rows, T::kRows)) * plan_.p.key_heads;
    if (phase_ == kMeasuring) return tiles * steps_of(sequence);
    const int parts = parts_of(sequence);
    return (parts > 1) == (phase_ == kParts) ? tiles * parts : 0;
  }

  const Plan& plan_;
  const bool records_;
  Phase phase_;
  int part_steps_ = kUnbounded;
  Walk walk_;
};

}  // namespace attention::paged
