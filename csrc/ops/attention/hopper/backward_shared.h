// What the backward's warps hand each other in shared memory.
#pragma once

#include "schedule.h"

namespace attention::backward {

using namespace sm90;

constexpr int kStages = kBlockQueries == 64 && kHeadQK <= (kHasBias ? 64 : 128) ? 3 : 2;
constexpr int kWarps = 4 * kGroups;
// Which schedule of backward.cu the consumers follow, and what it needs.
constexpr bool kIsWide = kHeadQK == 192;
constexpr int kExchangeStages = kIsWide || kIsWidest ? 1 : 2;
constexpr int kConsumerRegisters = kIsWide ? 240 : 232;

struct Tile {
  RowsAt keys;  // the head is that of grad_k
  Band band;
  int first_key;
  int first_shown;  // the sequence's first key that a bias does not hide
  int shift;        // from a query to the key at its position
  int query_start;  // the sequence's row in the tensors
  int last_query;   // the first of the last block of queries. Blocks go from there down.
  int blocks;       // -1 after the last tile
  int heads;        // of queries, for each block
  QueryBlock* last_block;
};

using ScoresTile = SharedTile<Element, kTileKeys, kBlockQueries>;
using BiasTile = SharedTile<Element, kBiasRows, kTileKeys>;
using Staging = SharedTile<Element, kWarpRows, kPanelColumns>;

struct Shared {
  static constexpr int kHandedBytes = kIsWidest ? sizeof(ScoresTile) : kGroups * sizeof(Share);

  SharedTile<Element, kTileKeys, kHeadQK> k;
  SharedTile<Element, kTileKeys, kHeadV> v;
  SharedTile<Element, kBlockQueries, kHeadQK> q[kStages];
  SharedTile<Element, kBlockQueries, kHeadV> grad_out[kStages];
  ScoresTile grad_scores[kExchangeStages];
  // The shares of grad_q, or with the widest heads the weights. Then a bias for each stage.
  alignas(1024) char room[kHandedBytes + kHasBias * kStages * sizeof(BiasTile)];
  Statistics statistics[kStages];
  Tile tiles[2];
  Pipeline<2> work;
  Pipeline<1> keys, values, shares[kGroups];
  Pipeline<kStages> queries;
  Pipeline<kExchangeStages> exchange;
  Barrier landed;

  JITOPS_DEVICE ScoresTile& weights() { return reinterpret_cast<ScoresTile&>(room); }
  JITOPS_DEVICE BiasTile& bias(int stage) { return reinterpret_cast<BiasTile*>(room + kHandedBytes)[stage]; }

  // With the widest heads a warpgroup's share replaces the columns of q and grad_out that only it still
  // reads.
  JITOPS_DEVICE WarpShare& share(int group, int warp, int stage) {
    if (!kIsWidest) return reinterpret_cast<Share*>(room)[group].warps[warp];
    void* tile = warp < 2 ? static_cast<void*>(&q[stage]) : &grad_out[stage];
    return static_cast<WarpShare*>(tile)[2 * group + warp % 2];
  }

  // What a warp's grad_k and grad_v leave through.
  JITOPS_DEVICE Staging& staging(int warp) {
    if (!kIsWidest) return reinterpret_cast<Staging&>(share(warp / 4, warp % 4, 0));
    return reinterpret_cast<Staging*>(warp < 4 ? grad_scores : &weights())[warp % 4];
  }
};
static_assert(sizeof(Shared) <= kSharedBytes);

}  // namespace attention::backward
