// The backward's producer: one warp that claims tiles of keys, and loads them and the queries that see them.
#pragma once

#include "backward_shared.h"

namespace attention::backward {

// A tile waits only for tiles that were claimed before it, so running blocks never wait for one yet to start.
JITOPS_DEVICE void produce(const Plan& plan, Shared& shared) {
  const Problem& p = plan.problem;
  const int heads = p.heads / plan.grad_heads;
  uint32_t step = 0, tiles = 0;
  Loader loader(shared.landed);
  for (int index; (index = claim(plan.schedule.taken)) < plan.schedule.tiles;) {
    const Assignment work = assign<kTileKeys>(plan.schedule, index, p.keys, p.batch, plan.grad_heads);
    if (!work.ranks) continue;
    // Under wrong offsets a sequence may lose tiles to another, and its other tiles would wait for them.
    if (p.keys.starts &&
        sequence_of_tile<kTileKeys>(p.keys, p.batch,
                                    first_tile<kTileKeys>(p.keys, work.batch) + work.ranks - 1) != work.batch)
      continue;
    const Span queries = span_of(p.queries, work.batch), keys = span_of(p.keys, work.batch);
    const int first_key = (work.ranks - 1 - work.rank) * kTileKeys;
    if (first_key >= keys.length) continue;

    const Band band = Band::of(p, queries.length, keys.length);
    const Range blocks = blocks_of<kBlockQueries>(band.queries_of(first_key, kTileKeys));
    const Range seen = band.seen_keys(), seeing = band.seeing_queries();
    const RowsAt grads = RowsAt{work.batch, work.head, keys.start, keys.length}.skip(first_key);
    const RowsAt kv =
        RowsAt{work.batch, work.head / (plan.grad_heads / p.key_heads), keys.start, seen.end}.skip(first_key);
    QueryBlock* first_block = plan.scratch.blocks + first_tile<kBlockQueries>(p.queries, work.batch) +
                              int64_t(work.head * heads) * plan.scratch.blocks_per_head;
    Barrier& posted = shared.work.acquire(tiles);
    if (is_elected()) {
      shared.tiles[tiles % 2] = {grads,
                                 band,
                                 first_key,
                                 queries.start,
                                 (blocks.end - 1) * kBlockQueries,
                                 blocks.end - blocks.begin,
                                 heads,
                                 first_block + blocks.end - 1};
      posted.arrive();
      prefetch<kHeadQK>(plan.k, kv), prefetch<kHeadV>(plan.v, kv);
    }
    __syncwarp();

    JITOPS_NO_UNROLL
    for (int block = blocks.end - 1; block >= blocks.begin; --block) {
      JITOPS_NO_UNROLL
      for (int head = 0; head < heads; ++head, ++step) {
        const RowsAt at = RowsAt{work.batch, work.head * heads + head, queries.start, seeing.end}.skip(
            block * kBlockQueries);
        const int stage = shared.queries.stage(step);
        const QueryBlock& scratch = first_block[int64_t(head) * plan.scratch.blocks_per_head + block];
        loader.load_padded(shared.queries.acquire(step), at, seeing.begin - block * kBlockQueries,
                           into(shared.q[stage], plan.q), into(shared.grad_out[stage], plan.grad_out),
                           into(shared.statistics[stage], &scratch.statistics));
        // The first queries need not wait for the last tile to end.
        if (block == blocks.end - 1 && head == 0) {
          loader.load_padded(shared.values.acquire(tiles), kv, seen.begin - first_key,
                             into(shared.v, plan.v));
          loader.load_padded(shared.keys.acquire(tiles), kv, seen.begin - first_key, into(shared.k, plan.k));
        }
      }
    }
    if (blocks.begin == blocks.end) {
      loader.load(shared.values.acquire(tiles), kv, into(shared.v, plan.v));
      loader.load(shared.keys.acquire(tiles), kv, into(shared.k, plan.k));
    }
    ++tiles;
  }
  Barrier& posted = shared.work.acquire(tiles);
  if (is_elected()) shared.tiles[tiles % 2].blocks = -1, posted.arrive();
}

}  // namespace attention::backward
