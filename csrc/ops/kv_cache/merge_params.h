// What merge_attn_states passes to its kernels. Strides are in elements.
#pragma once

#include "storage.h"

namespace kv_cache {

inline constexpr int kMergeThreads = 128;

// How many accesses of `width` elements a thread makes to each part at a time.
constexpr int merged_at_once(int width) { return width == kWidest ? 2 : 8 / width; }

// [token, head, feature]; a log-sum-exp has no features.
struct Strides {
  int64_t token, head, feature;
};

struct Part {
  const Element* values;
  const float* lse;
  Strides value_strides, lse_strides;
};

struct MergeParams {
  Part prefix, suffix;
  void* output;
  float* output_lse;  // or null
  Strides output_strides, lse_strides;
  const float* output_scale;  // or null
  Storage storage;
  uint32_t first_row, rows, heads, head_size;  // a row is one head of one token
  uint32_t tokens_with_prefix;
};

}  // namespace kv_cache
