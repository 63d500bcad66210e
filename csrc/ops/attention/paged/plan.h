// What the paged kernels and their launches agree on.
//
// The queries of one sequence and one key head are packed into rows: row r is query r / group of the group's
// head r % group. A piece of work is a tile of such rows and a range of keys. Where it does not have all of
// the tile's keys, it is one part of several, which a last kernel merges.
#pragma once

#include "../divisor.h"
#include "../merging.h"
#include "params.h"

namespace attention::paged {

// No prefill is split into parts of fewer keys, and no decode at all if the cache holds no more.
inline constexpr int kLeastPrefillPart = 512, kShortCache = 128;

// The rows of a tile.
struct Target {
  int sequence, key_head;
  int first_query;  // of the sequence, as a row of q
  int first_row, rows;
};

// What a block tells the merge of a part that it has done.
struct alignas(16) Part {
  int count, index;  // of the tile's parts. A count of 0 means that there is nothing to merge.
  int first_slot, base_slot, slot_stride;
  Target target;

  constexpr int slot_of(int part) const { return part ? base_slot + part * slot_stride : first_slot; }
};

// Scratch memory with a slot for each part that one kernel may make.
struct Parts {
  Part* records;  // [slot]
  Mass* masses;   // [slot, row]
  float* sums;    // [slot, row, kHeadV], of weighted values
  int slots;      // 0 if nothing may be split
  int rows;
};

struct Listed;
inline constexpr int kListedBytes = 80;

// The prefill kernel's work, which an earlier kernel lists. Each block starts with the piece of its own
// number.
struct List {
  struct alignas(8) Counts {
    int listed;
    uint32_t claimed;
  };

  Listed* pieces;
  Counts* counts;
  int capacity;
  int per_wave;      // how many pieces a wave lists at once
  int blocks, step;  // of the prefill kernel. The latter is a power of two.
  Divisor tile_rows;
};

struct Plan {
  Params p;
  Divisor group, page, chunk;
  int decode_rows;       // sequences of more rows are left to the prefill kernel
  Divisor tile_columns;  // of a decoding sequence's tiles, how many different blocks take
  bool reads_lengths;    // whether any sequence is described on the device
  bool whole_chunks;     // whether the rows of k and v are whole, aligned runs of 16 bytes
  Parts parts;
  List list;
};

}  // namespace attention::paged
