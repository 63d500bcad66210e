// What the Hopper kernels and their launches agree on.
#pragma once

#include <jitops/sm90/tensor_map.h>
#include "../sequences.h"

namespace sm90 = jitops::sm90;

namespace attention {

// All that a block may have. Each kernel fills a multiprocessor anyway.
inline constexpr int kSharedBytes = 227 * 1024;

struct Schedule {
  int tiles;          // of all heads
  int section_tiles;  // about how many are sorted by weight together
  uint32_t* taken;    // counts the tiles that blocks have claimed, from 0. Null if they go round in turn.
};

namespace forward {

// Of consumers. Narrow heads have more softmax to hide behind each product, and the registers for a third.
inline constexpr int kGroups = kHeadQK == 64 ? 3 : 2;
inline constexpr int kThreads = (1 + kGroups) * sm90::kWarpgroupThreads;
inline constexpr int kTileQueries = kGroups * sm90::kWarpgroupRows;
inline constexpr int kBlockKeys = kHeadQK == 256 ? 64 : 128;

struct Plan {
  sm90::RowsMap<sm90::kWarpgroupRows> q;
  sm90::RowsMap<kBlockKeys> k, v;
  Problem problem;
  Rows<Element> out;
  Rows<float> lse;
  Sinks sinks;
  Schedule schedule;
};

}  // namespace forward

namespace backward {

inline constexpr int kGroups = 2;
inline constexpr int kThreads = (1 + kGroups) * sm90::kWarpgroupThreads;
inline constexpr int kTileKeys = kGroups * sm90::kWarpgroupRows;
inline constexpr int kBlockQueries = kHeadQK == 64 ? 128 : 64;
inline constexpr int kRowThreads = 256;  // of the kernels before and after

// Each warpgroup sums a share of a block's grad_q, 64 rows by this many columns.
inline constexpr int kShareColumns = kBlockQueries == 64 ? kHeadQK / kGroups : kHeadQK;

// A share lies as the threads of its Fragment hold it.
struct alignas(16) Share {
  float values[4][kShareColumns / 8][32][4];  // warp, eight columns, lane, value
};

struct alignas(16) Statistics {
  float offset[kBlockQueries];  // see offset_of_lse(); -inf for a row that does not exist
  float delta[kBlockQueries];   // the sum of out * grad_out, less grad_lse
  uint32_t has_huge_rows;       // whether any offset needs_lse()
};

// The scratch memory of one block of queries and one head.
struct QueryBlock {
  Share grad_q[kGroups];
  Statistics statistics;
  alignas(128) uint32_t added[kGroups];  // how many key tiles each share has, as far as any of them must know
};

struct Scratch {
  QueryBlock* blocks;
  int blocks_per_head;
};

struct Plan {
  sm90::RowsMap<kBlockQueries> q, grad_out;
  sm90::RowsMap<kTileKeys> k, v;
  Problem problem;
  Rows<const float> lse;
  Rows<Element> grad_k, grad_v;
  int grad_heads;
  bool deterministic;
  Scratch scratch;
  Schedule schedule;
};

}  // namespace backward

}  // namespace attention
