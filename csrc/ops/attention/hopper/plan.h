// What the Hopper kernels and their launches agree on.
#pragma once

#include "../divisor.h"
#include "../merging.h"
#include "../sequences.h"
#include "changes.h"

namespace attention {

// All that a block may have, alone on its multiprocessor or as one of two.
inline constexpr int kSharedBytes = 227 * 1024, kHalfSharedBytes = 113 * 1024;

// A strand is the tiles of one sequence and one head, or of what else a kernel takes in place of a head.
struct Schedule {
  int tiles;          // in all
  int section_tiles;  // about how many are sorted by weight together
  uint32_t* taken;    // counts the tiles that blocks have claimed, from 0. Null if they take turns.
  Divisor tile_rows;
  Divisor strands;  // of a sequence
};

namespace forward {

// Narrow heads have more softmax to hide behind each product. They also have registers to spare, unless
// changes to the scores take those.
inline constexpr bool kIsNarrow = kHeadQK == 64 && !kHasChanges;
inline constexpr int kGroups = kIsNarrow ? 3 : 2;  // of consumers
inline constexpr int kThreads = (1 + kGroups) * sm90::kWarpgroupThreads;
inline constexpr int kBlockKeys = kHeadQK == 256 ? 64 : 128;
inline constexpr int kMostPacked = 32;

// If a tile's keys are split, each part leaves its sums here, for a last kernel to merge.
struct Parts {
  Divisor count;
  uint32_t rows;  // batch x queries x heads
  Mass* masses;   // [part, row]
  float* sums;    // [part, row, kHeadV]
};

// A warpgroup's rows may be a pack of heads that share their keys: row r is then head r % pack of query
// r / pack. Each part of each pack is a strand.
struct Plan {
  sm90::CountedRowsMap<sm90::kWarpgroupRows> q;
  sm90::CountedRowsMap<kBlockKeys> k, v;
  Changes changes;
  Problem problem;
  Rows<Element> out;
  Rows<float> lse;
  int groups;           // that work: all, or just one
  Divisor pack, group;  // the latter counts the heads of a key head
  Parts parts;
  Schedule schedule;
};

struct Merge {
  Parts parts;
  Divisor heads, queries;
  int group_bits;  // among how many groups of a block's threads the parts are shared out
  int head_v;
  float unit, rescale;
  Sinks sinks;
  Rows<Element> out;
  Rows<float> lse;
};

}  // namespace forward

namespace few_rows {

// Wider heads do not fit in registers.
inline constexpr bool kIsCompiled = kHeadQK <= 128 && !kHasChanges;
inline constexpr int kMostRows = 8, kStep = 16;
inline constexpr int kResidentWarps = kHeadQK == 64 ? 16 : 12;  // that a multiprocessor has the registers for

// Row r is head r % group of query r / group.
struct Plan {
  Problem problem;
  forward::Merge merge;
  Divisor group, key_heads;
  int rows;
};

}  // namespace few_rows

namespace backward {

inline constexpr int kGroups = 2;
inline constexpr int kThreads = (1 + kGroups) * sm90::kWarpgroupThreads;
// A warpgroup cannot hold both gradients of 64 of the widest keys, so the two then have the same keys.
inline constexpr bool kIsWidest = kHeadQK == 256;
inline constexpr int kTileKeys = (kIsWidest ? 1 : kGroups) * sm90::kWarpgroupRows;
inline constexpr int kBlockQueries = kHeadQK == 64 && !kHasSoftCap && !kHasBias && !kHasDropout ? 128 : 64;
inline constexpr int kRowThreads = 256;  // of the kernels before and after

// Each warpgroup sums a share of a block's grad_q, 64 rows by this many columns.
inline constexpr int kShareColumns = kBlockQueries == 64 ? kHeadQK / kGroups : kHeadQK;

// A share lies as the threads of its Fragment hold it.
struct alignas(16) WarpShare {
  float values[kShareColumns / 8][32][4];  // eight columns, lane, value
};
struct Share {
  WarpShare warps[4];
};

struct alignas(16) Statistics {
  float offset[kBlockQueries];  // see offset_of_lse(); -inf for a row that does not exist
  float delta[kBlockQueries];   // the sum of out * grad_out, less grad_lse, over dropout's rescale
  uint32_t hashes[kHasDropout ? kBlockQueries : 1];
  uint32_t has_huge_rows;  // whether any offset needs_lse()
  uint32_t key_salt;
  float slope;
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
  sm90::CountedRowsMap<kBlockQueries> q, grad_out;
  sm90::CountedRowsMap<kTileKeys> k, v;
  Changes changes;
  Problem problem;
  Rows<const float> lse;
  Rows<Element> grad_k, grad_v;
  Scores<float> grad_bias;
  int grad_heads;
  bool deterministic;
  Scratch scratch;
  Schedule schedule;
};

}  // namespace backward

}  // namespace attention
