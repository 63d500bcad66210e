// Where a sequence's queries and keys lie, and which of them a piece of work has.
#pragma once

#include "../sequences.h"
#include "plan.h"

namespace attention::paged {

JITOPS_DEVICE int smaller(int a, int b) { return a < b ? a : b; }
JITOPS_DEVICE int larger(int a, int b) { return a > b ? a : b; }
JITOPS_DEVICE int ceil_div(int a, int b) { return unsigned(a + b - 1) / unsigned(b); }

// The host cannot check lengths without waiting for the GPU, so they are held within the cache here.
JITOPS_DEVICE Span positions_of(const Positions& keys, int b) {
  auto read = [&](const int32_t* array, int i) -> int64_t { return array ? array[i] : 0; };
  auto held = [&](int64_t x) { return x < 0 ? 0 : x > keys.capacity ? keys.capacity : int(x); };
  const int start = held(keys.unit * read(keys.starts, b));
  const int end = held(keys.unit * read(keys.ends, b) + read(keys.offsets, b + 1) - read(keys.offsets, b) +
                       read(keys.tails, b) + keys.more);
  return {start, larger(end - start, 0)};
}

struct Mask {
  Band band;
  int shift;  // from a query's number to its place among the keys

  // The keys that any of the queries from `first` to `last` sees.
  JITOPS_DEVICE Range keys_of(const Params& p, int first, int last) const {
    const Range keys = band.keys_of(first, last - first + 1);
    if (!p.chunk) return keys;
    auto chunk_start = [&](int query) {
      return query + shift < 0 ? -p.chunk : (query + shift) / p.chunk * p.chunk;
    };
    return {larger(keys.begin, chunk_start(first)), smaller(keys.end, chunk_start(last) + p.chunk)};
  }
};

struct Sequence {
  int index;
  Span queries, positions;
  int rows;  // for each key head
  Mask mask;

  JITOPS_DEVICE Sequence(const Plan& plan, int b)
      : index(b),
        queries(span_of(plan.p.queries, b)),
        positions(positions_of(plan.p.keys, b)),
        rows(queries.length * plan.group.value) {
    const int shift = plan.p.top_left ? 0 : positions.length - queries.length;
    mask = {{queries.length, positions.length, shift - plan.p.left, shift + plan.p.right}, shift};
  }

  JITOPS_DEVICE Range seen_keys(const Params& p) const { return mask.keys_of(p, 0, queries.length - 1); }
};

template <int Step>
JITOPS_DEVICE int steps_in(Range keys) {
  return ceil_div(larger(keys.end - keys.begin, 0), Step);
}

struct Piece {
  Target target;
  Mask mask;
  Range keys;
  int first_position;
  int slot;  // -1 unless it is one part of several

  // A tile with all the keys that it sees.
  template <int TileRows>
  static JITOPS_DEVICE Piece of(const Plan& plan, const Sequence& sequence, int key_head, int tile) {
    const int first = tile * TileRows, rows = smaller(sequence.rows - first, TileRows);
    return {{sequence.index, key_head, sequence.queries.start, first, rows},
            sequence.mask,
            sequence.mask.keys_of(plan.p, plan.group.quotient(first), plan.group.quotient(first + rows - 1)),
            sequence.positions.start,
            -1};
  }

  // Makes it the part that has those of its keys that lie in `range`. One thread of the block `records` that.
  JITOPS_DEVICE void become_part(const Parts& parts, Part part, Range range, bool records) {
    keys = {larger(keys.begin, range.begin), smaller(keys.end, range.end)};
    slot = part.slot_of(part.index), part.target = target;
    if (records) parts.records[slot] = part;
  }

  JITOPS_DEVICE int query_of(const Plan& plan, int row) const {
    return plan.group.quotient(target.first_row + smaller(row, target.rows - 1));
  }
  // Those of its keys that each of the rows from `first` to `last` sees.
  JITOPS_DEVICE Range keys_of_all(const Plan& plan, int first, int last) const {
    const int top = query_of(plan, first), bottom = query_of(plan, last);
    return {mask.keys_of(plan.p, bottom, bottom).begin,
            smaller(mask.keys_of(plan.p, top, top).end, keys.end)};
  }
  JITOPS_DEVICE Range keys_of(const Plan& plan, int row) const { return keys_of_all(plan, row, row); }
};

// One row of a tile.
struct Row {
  int query, head;

  JITOPS_DEVICE Row(const Plan& plan, const Target& target, int row)
      : query(plan.group.quotient(target.first_row + row)),
        head(target.first_row + row + (target.key_head - query) * plan.group.value) {}

  template <class Type>
  JITOPS_DEVICE Type* in(const Rows<Type>& tensor, const Target& target) const {
    return tensor.at(target.first_query + query, target.sequence, head);
  }
};

// Null for a row past the tile's end.
template <class Type>
JITOPS_DEVICE Type* row_in(const Rows<Type>& tensor, const Plan& plan, const Target& target, int row) {
  return row < target.rows ? Row(plan, target, row).in(tensor, target) : nullptr;
}

// Where a key and its value are in the cache.
struct Spot {
  uint32_t block, row;
};

// Or nvcc works the address out anew for each use.
template <class Type>
JITOPS_DEVICE Type* kept(Type* address) {
#if defined(JITOPS_CUDA)
  asm("" : "+l"(address));
#endif
  return address;
}

// The way through the page table to a piece's keys. No other row is read, nor its entry of the table.
class KeyFinder {
 public:
  JITOPS_DEVICE KeyFinder(const Plan& plan, const Piece& piece)
      : plan_(plan), first_(piece.first_position), end_(piece.keys.end) {
    const Pages& pages = plan.p.pages;
    entry_ = pages.entries ? pages.entries[piece.target.sequence] : piece.target.sequence;
    if (entry_ >= uint32_t(pages.entry_count)) end_ = 0;
    table_ = kept(pages.table + entry_ * pages.stride);
  }

  JITOPS_DEVICE Spot spot_of(int key) const {
    const uint32_t position = first_ + key, page = plan_.page.quotient(position);
    uint32_t block = key < end_ ? entry_ : ~0u;
    if (key < end_ && plan_.p.pages.table) block = table_[page];
    return {block, position - page * plan_.page.value};
  }

  JITOPS_DEVICE bool exists(Spot spot) const { return spot.block < uint32_t(plan_.p.pages.block_count); }

 private:
  const Plan& plan_;
  const int32_t* table_;
  uint32_t entry_;
  int first_, end_;
};

// One head of the keys or of the values, from some column on.
class CachedHead {
 public:
  JITOPS_DEVICE CachedHead(const Rows<const Stored>& cache, int head, int column = 0)
      : cache_(cache), first_(kept(cache.at(0, 0, head) + column)) {}

  JITOPS_DEVICE const Stored* at(Spot spot) const {
    const uint64_t block_bytes = cache_.batch_stride * sizeof(Stored), row_bytes = cache_.row_stride * sizeof(Stored);
    return reinterpret_cast<const Stored*>(reinterpret_cast<const char*>(first_) + spot.block * block_bytes + spot.row * row_bytes);
  }

 private:
  const Rows<const Stored>& cache_;
  const Stored* first_;
};

}  // namespace attention::paged
