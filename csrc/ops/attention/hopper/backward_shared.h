// What the backward's warps hand each other in shared memory.
#pragma once

#include "schedule.h"

namespace attention::backward {

using namespace sm90;

constexpr int kStages = kHeadQK == 128 ? 3 : 2;
constexpr int kWarps = 4 * kGroups;
// Which schedule of backward.cu the consumers follow, and what it needs.
constexpr bool kIsWide = kHeadQK > 128;
constexpr int kExchangeStages = kIsWide ? 1 : 2;
constexpr int kConsumerRegisters = kIsWide ? 240 : 232;

struct Tile {
  RowsAt keys;  // the head is that of grad_k
  Band band;
  int first_key;
  int query_start;  // the sequence's row in the tensors
  int last_query;   // the first of the last block of queries. Blocks go from there down.
  int blocks;       // -1 after the last tile
  int heads;        // of queries, for each block
  QueryBlock* last_block;
};

struct Shared {
  SharedTile<Element, kTileKeys, kHeadQK> k;
  SharedTile<Element, kTileKeys, kHeadV> v;
  SharedTile<Element, kBlockQueries, kHeadQK> q[kStages];
  SharedTile<Element, kBlockQueries, kHeadV> grad_out[kStages];
  SharedTile<Element, kTileKeys, kBlockQueries> grad_scores[kExchangeStages];
  Share grad_q[kGroups];  // grad_k and grad_v leave through here too
  Statistics statistics[kStages];
  Tile tiles[2];
  Pipeline<2> work;
  Pipeline<1> keys, values, shares[kGroups];
  Pipeline<kStages> queries;
  Pipeline<kExchangeStages> exchange;
  Barrier landed;
};
static_assert(sizeof(Shared) <= kSharedBytes);

}  // namespace attention::backward
