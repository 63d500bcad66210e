// Where a sequence's queries and keys lie, and which of them a piece of work has.
#pragma once

#include "../sequences.h"
#include "plan.h"

namespace attention::paged {

// A kernel's first load waits for all of this arithmetic, so it has no division of integers.
JITOPS_DEVICE int smaller(int a, int b) { return a < b ? a : b; }
JITOPS_DEVICE int larger(int a, int b) { return a > b ? a : b; }
template <int By>
JITOPS_DEVICE int ceil_div(int n) {
  return unsigned(n + By - 1) / By;
}

// Exact where the quotient is below 2^20.
template <class Integer>
JITOPS_DEVICE int small_quotient(Integer n, Integer by) {
  const int near = int(float(n) * jitops::approximate_reciprocal(float(by)));
  const Integer rest = n - near * by;
  return near + (rest >= by) - (rest < 0);
}

// The host cannot check lengths without waiting for the GPU, so they are held within the cache here.
JITOPS_DEVICE Span positions_of(const Positions& keys, int b) {
  auto read = [&](const int32_t* array, int i) -> uint32_t { return array ? array[i] : 0; };
  const int start = clamp(keys.unit * read(keys.starts, b), 0, keys.capacity);
  const int end = keys.unit * uint32_t(smaller(read(keys.ends, b), kUnbounded)) + read(keys.offsets, b + 1) -
                  read(keys.offsets, b) + read(keys.tails, b) + keys.more;
  return {start, clamp(end, start, keys.capacity) - start};
}

struct Mask {
  Band band;
  int shift;  // from a query's number to its place among the keys

  // The keys that any of the queries from `first` to `last` sees.
  JITOPS_DEVICE Range keys_of(const Plan& plan, int first, int last) const {
    const Range keys = band.keys_of(first, last - first + 1);
    if (!plan.p.chunk) return keys;
    auto chunk_start = [&](int place) {
      return (place < 0 ? -1 : plan.chunk.quotient(place)) * plan.chunk.value;
    };
    return {larger(keys.begin, chunk_start(first + shift)),
            smaller(keys.end, chunk_start(last + shift) + plan.chunk.value)};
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

  JITOPS_DEVICE Range seen_keys(const Plan& plan) const { return mask.keys_of(plan, 0, queries.length - 1); }
};

template <int Step>
JITOPS_DEVICE int steps_in(Range keys) {
  return ceil_div<Step>(larger(keys.end - keys.begin, 0));
}

struct Piece {
  Target target;
  Mask mask;
  Range keys;
  int first_position;
  int slot;  // -1 unless it is one part of several

  // A tile with all the keys that it sees.
  static JITOPS_DEVICE Piece of(const Plan& plan, const Sequence& sequence, int key_head, int tile,
                                int tile_rows) {
    const int first = tile * tile_rows, rows = smaller(sequence.rows - first, tile_rows);
    return {{sequence.index, key_head, sequence.queries.start, first, rows},
            sequence.mask,
            sequence.mask.keys_of(plan, plan.group.quotient(first), plan.group.quotient(first + rows - 1)),
            sequence.positions.start,
            -1};
  }

  // Makes it the part that has those of its keys that lie in `range`. Returns what to record in its slot.
  JITOPS_DEVICE Part become_part(Part part, Range range) {
    keys = {larger(keys.begin, range.begin), smaller(keys.end, range.end)};
    slot = part.slot_of(part.index), part.target = target;
    return part;
  }

  JITOPS_DEVICE int query_of(const Plan& plan, int row) const {
    return plan.group.quotient(target.first_row + smaller(row, target.rows - 1));
  }
  // Those of its keys that each of the rows from `first` to `last` sees.
  JITOPS_DEVICE Range keys_of_all(const Plan& plan, int first, int last) const {
    const int top = query_of(plan, first), bottom = query_of(plan, last);
    return {mask.keys_of(plan, bottom, bottom).begin, smaller(mask.keys_of(plan, top, top).end, keys.end)};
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

}  // namespace attention::paged
