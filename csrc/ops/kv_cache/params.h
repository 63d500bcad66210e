// What the exports that write a cache pass to their one kernel. Strides are in elements.
#pragma once

#include "../rope/params.h"
#include "storage.h"

namespace kv_cache {

inline constexpr int kThreads = 128;
inline constexpr int kMaxChannels = 4;

// Narrow accesses need more of them in flight.
constexpr int heads_per_thread(int width) { return width == kWidest ? 2 : 4; }

// An axis of a cache. Some layouts cut one into runs of 2^shift elements.
struct Axis {
  int64_t run_stride, stride_in_run;
  uint32_t shift;
};

// Divides what is stored.
struct Scale {
  const float* data;  // null for 1
  int64_t sequence_stride, head_stride;
};

struct Cache {
  void* data;  // null for a channel that is not cached
  int64_t block_stride, head_stride;
  Axis row, feature;
  Scale scale;
  Storage storage;
};

// Queries, keys or values.
struct Channel {
  rope::Heads<const Element> input;  // null for zeros
  rope::Heads<Element> output;       // or null
  Cache cache;
  rope::Features features;
  uint32_t heads, steps, tokens;  // token t is step t % steps of batch entry t / steps
  rope::Indices cu_seqlens;       // or else each batch entry is a sequence
  uint32_t first_part;
  bool advances;        // whether a sequence's tokens take successive rotary rows, or all the first
  bool only_if_cached;  // whether a token without a slot is left out of `output` too
};

// Each token names its slot and its rotary row.
struct ByToken {
  rope::Indices slots, positions, offsets;
  uint32_t slot_count;
};

// Each sequence's tokens follow those that its cache holds.
struct BySequence {
  rope::Indices lengths, rotary_lengths, cache_rows;
  int64_t length;       // of all, without `lengths`
  rope::Indices table;  // as [page, cache row]; without one, a cache row is a block
  int64_t table_rows, table_width;
  uint32_t count;
};

struct Params {
  Channel channels[kMaxChannels];
  uint32_t parts;  // blocks that share a group of tokens; each takes some heads of one channel
  uint32_t first_token;
  uint32_t blocks, page_size;
  bool appends;
  ByToken by_token;
  BySequence by_sequence;
  rope::Tables tables;
  rope::Style style;
  bool rounds_each_step;  // Rounding::native, and not fp32
};

}  // namespace kv_cache
