// The backward's accumulators: a thread for each consumer, which adds its shares of grad_q to global memory.
#pragma once

#include "backward_shared.h"

namespace attention::backward {

// Those that one copy takes.
constexpr int kAdjacentWarps = kIsWidest ? 2 : 4;
using AdjacentShares = WarpShare[kAdjacentWarps];

JITOPS_DEVICE void await_count(const uint32_t* counter, uint32_t least) {
  uint32_t count;
  do asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(count) : "l"(counter) : "memory");
  while (count < least);
  asm volatile("fence.proxy.async.global;" ::: "memory");
}

JITOPS_DEVICE void count_stores(uint32_t* counter) {
  await_stores_written();
  asm volatile("fence.proxy.async.global; red.release.gpu.global.add.u32 [%0], 1;" ::"l"(counter) : "memory");
}

// The first tile that a block of queries sees stores its share, so nothing has to be zeroed. The others add
// theirs after it, and in order if the result must be deterministic.
JITOPS_DEVICE void accumulate(const Plan& plan, Shared& shared, int group) {
  for (uint32_t tiles = 0, step = 0;; ++tiles) {
    const Tile& tile = shared.tiles[shared.work.await(tiles)];
    if (tile.blocks < 0) return;
    JITOPS_NO_UNROLL
    for (int i = 0; i < tile.blocks; ++i) {
      const int first_seen = tile.band.keys_of(tile.last_query - i * kBlockQueries, kBlockQueries).begin;
      const int turn = tile.first_key / kTileKeys - max(first_seen, tile.first_shown) / kTileKeys;
      JITOPS_NO_UNROLL
      for (int head = 0; head < tile.heads; ++head, ++step) {
        QueryBlock& block = tile.last_block[int64_t(head) * plan.scratch.blocks_per_head - i];
        if (turn) await_count(&block.added[group], plan.deterministic ? turn : 1);
        shared.shares[group].await(step);
        JITOPS_UNROLL
        for (int warp = 0; warp < 4; warp += kAdjacentWarps) {
          auto* to = reinterpret_cast<AdjacentShares*>(block.grad_q[group].warps + warp);
          const auto& from =
              reinterpret_cast<AdjacentShares&>(shared.share(group, warp, shared.queries.stage(step)));
          turn ? add_object(to, from) : store_object(to, from);
        }
        await_stores_read();
        shared.shares[group].vacancy(step).arrive();
        if (kIsWidest) shared.queries.vacancy(step).arrive();
        if (!turn || plan.deterministic) count_stores(&block.added[group]);
      }
    }
    shared.work.vacancy(tiles).arrive();
  }
}

}  // namespace attention::backward
