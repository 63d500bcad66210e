// The way through the page table to a piece's keys. No other row is read, nor its entry of the table.
#pragma once

#include <jitops/wave.h>

#include "piece.h"

namespace attention::paged {

// Where a key and its value are in the cache.
struct Spot {
  uint32_t block, row;
};

JITOPS_DEVICE bool exists(const Params& p, Spot spot) { return spot.block < uint32_t(p.pages.block_count); }

// Of the keys or the values. Null if there is no such row.
JITOPS_DEVICE const Stored* row_at(const Params& p, const Rows<const Stored>& cache, int head, Spot spot) {
  const Stored* row = cache.at(spot.row, spot.block, head);
  return exists(p, spot) ? row : nullptr;
}

class KeyFinder {
 public:
  JITOPS_DEVICE KeyFinder(const Plan& plan, const Piece& piece)
      : plan_(plan), first_(piece.first_position), end_(piece.keys.end), key_head_(piece.target.key_head) {
    const Pages& pages = plan.p.pages;
    entry_ = pages.entries ? pages.entries[piece.target.sequence] : piece.target.sequence;
    if (entry_ >= uint32_t(pages.entry_count)) end_ = 0;
  }

  JITOPS_DEVICE Spot spot_of(int key) const {
    Spot spot = spot_of(key, 0);
    if (is_in_table(key)) spot.block = *in_table(key);
    return spot;
  }

  // The same in two steps, for a kernel that reads the table in the background.
  JITOPS_DEVICE bool is_in_table(int key) const { return key < end_ && plan_.p.pages.table; }
  JITOPS_DEVICE const int32_t* in_table(int key) const {
    return plan_.p.pages.table + entry_ * plan_.p.pages.stride + uint32_t(plan_.page.quotient(first_ + key));
  }
  JITOPS_DEVICE Spot spot_of(int key, uint32_t from_table) const {
    const uint32_t position = first_ + key;
    return {key >= end_           ? ~0u
            : plan_.p.pages.table ? from_table
                                  : entry_,
            position - plan_.page.quotient(position) * plan_.page.value};
  }

  JITOPS_DEVICE const Stored* row_at(const Rows<const Stored>& cache, Spot spot) const {
    return paged::row_at(plan_.p, cache, key_head_, spot);
  }

 private:
  const Plan& plan_;
  uint32_t entry_;
  int first_, end_, key_head_;
};

// Each lane finds one row, and then gives it to the lanes that read it.
template <class Type>
JITOPS_DEVICE const Type* row_of_lane(const Type* own, int lane) {
  return reinterpret_cast<const Type*>(jitops::shuffle(reinterpret_cast<int64_t>(own), lane));
}

}  // namespace attention::paged
