// The backward's producer: one warp that claims tiles of keys, and loads them and the queries that see them.
#pragma once

#include "backward_shared.h"
#include "key_bias.h"

namespace attention::backward {

// A step's tile of any bias by pair, which has its own place in its tensor.
struct BiasLoad {
  const Changes& changes;
  BiasTile& tile;
  int first_query, first_key;

  JITOPS_DEVICE bool exists() const { return kHasBias && changes.by_pair; }
  JITOPS_DEVICE int bytes() const { return exists() ? sizeof tile : 0; }
  JITOPS_DEVICE void start(RowsAt at, Barrier& loaded) const {
    if (exists()) into(tile, changes.pair_bias, first_key).start({at.batch, at.head, first_query}, loaded);
  }
  JITOPS_DEVICE uint32_t stray_rows(RowsAt) const { return 0; }
  JITOPS_DEVICE void clear_row(int) const {}
};

// Rows that take no part are loaded as zeros, since they may hold NaN.
class Producer {
 public:
  JITOPS_DEVICE Producer(const Plan& plan, Shared& shared)
      : plan_(plan), shared_(shared), loader_(shared.landed) {}

  // A tile waits only for tiles that were claimed before it, so running blocks never wait for one yet to
  // start.
  JITOPS_DEVICE void run() {
    const Problem& p = plan_.problem;
    const Schedule& schedule = plan_.schedule;
    for (int index; (index = uniform(claim(schedule.taken))) < schedule.tiles;) {
      const Assignment work = assign(schedule, index, p.keys, p.batch);
      if (!work.ranks) continue;
      // Under wrong offsets a sequence may lose tiles to another, and its other tiles would wait for them.
      if (p.keys.starts &&
          owner_of_tile(schedule, p.keys, p.batch,
                        first_packed_tile(schedule, p.keys, work.batch) + work.ranks - 1) != work.batch)
        continue;
      load_tile(work);
    }
    Barrier& posted = shared_.work.acquire(tiles_);
    if (is_elected()) shared_.tiles[tiles_ % 2].blocks = -1, posted.arrive();
  }

 private:
  JITOPS_DEVICE void load_tile(const Assignment& work) {
    const Problem& p = plan_.problem;
    const Span queries = span_of(p.queries, work.batch), keys = span_of(p.keys, work.batch);
    const int first_key = (work.ranks - 1 - work.rank) * kTileKeys;
    if (first_key >= keys.length) return;
    const int heads = p.heads / plan_.grad_heads, first_head = work.strand * heads;

    const Range shown = shown_keys(work.batch, first_head, heads, keys.length);
    Band band = Band::of(p, queries.length, keys.length);
    band.keys = shown.end;
    const int first_own = max(first_key, shown.begin),
              owned = min(first_key + kTileKeys, shown.end) - first_own;
    const Range blocks = blocks_of<kBlockQueries>(owned > 0 ? band.queries_of(first_own, owned) : Range{});
    const Range seen = band.seen_keys(), seeing = band.seeing_queries();
    const RowsAt grads = RowsAt{work.batch, work.strand, keys.start, keys.length}.skip(first_key);
    const int key_head = work.strand / (plan_.grad_heads / p.key_heads);
    const RowsAt kv = RowsAt{work.batch, key_head, keys.start, blocks.end ? seen.end : 0}.skip(first_key);
    QueryBlock* first_block = plan_.scratch.blocks + first_tile<kBlockQueries>(p.queries, work.batch) +
                              int64_t(first_head) * plan_.scratch.blocks_per_head;
    Barrier& posted = shared_.work.acquire(tiles_);
    if (is_elected()) {
      shared_.tiles[tiles_ % 2] = {grads,
                                   band,
                                   first_key,
                                   shown.begin,
                                   Band::shift(p, queries.length, keys.length),
                                   queries.start,
                                   (blocks.end - 1) * kBlockQueries,
                                   blocks.end - blocks.begin,
                                   heads,
                                   first_block + blocks.end - 1};
      posted.arrive();
      prefetch<kHeadQK>(plan_.k, kv), prefetch<kHeadV>(plan_.v, kv);
    }
    __syncwarp();
    const uint32_t unused_keys =
        rows_where<kTileKeys>([&](int row) { return first_key + row < seen.begin; }) |
        hidden_keys(kv, first_key, first_head, heads);

    JITOPS_NO_UNROLL
    for (int block = blocks.end - 1; block >= blocks.begin; --block) {
      JITOPS_NO_UNROLL
      for (int head = 0; head < heads; ++head, ++step_) {
        const int query = block * kBlockQueries, stage = shared_.queries.stage(step_);
        const RowsAt at = RowsAt{work.batch, first_head + head, queries.start, seeing.end}.skip(query);
        const QueryBlock& scratch = first_block[int64_t(head) * plan_.scratch.blocks_per_head + block];
        const uint32_t unused_queries = blind_queries(at, seeing.begin - query);
        loader_.load_without(unused_queries, shared_.queries.acquire(step_), at,
                             into(shared_.q[stage], plan_.q), into(shared_.grad_out[stage], plan_.grad_out),
                             into(shared_.statistics[stage], &scratch.statistics),
                             BiasLoad{plan_.changes, shared_.bias(stage), query, first_key});
        // The first queries need not wait for the last tile to end.
        if (block == blocks.end - 1 && head == 0) load_keys(kv, unused_keys);
      }
    }
    if (blocks.begin == blocks.end) load_keys(kv, 0);
    ++tiles_;
  }

  JITOPS_DEVICE void load_keys(RowsAt at, uint32_t unused) {
    loader_.load_without(unused, shared_.values.acquire(tiles_), at, into(shared_.v, plan_.v));
    loader_.load_without(unused, shared_.keys.acquire(tiles_), at, into(shared_.k, plan_.k));
  }

  // All but those at either end that a bias hides from these heads.
  JITOPS_DEVICE Range shown_keys(int batch, int first_head, int heads, int keys) const {
    const Changes& changes = plan_.changes;
    if (!kHasBias || changes.by_pair || (heads > 1 && changes.extras.bias.head_stride)) return {0, keys};
    return BiasRow(changes.extras, batch, first_head).trimmed({0, keys});
  }

  JITOPS_DEVICE uint32_t hidden_keys(RowsAt at, int first_key, int first_head, int heads) const {
    const Changes& changes = plan_.changes;
    if (!kHasBias || at.count <= 0) return 0;
    if (changes.by_pair) return spoilt_rows<kTileKeys>(changes, at);
    uint32_t hidden = ~0u;
    JITOPS_NO_UNROLL
    for (int head = 0; head < (changes.extras.bias.head_stride ? heads : 1); ++head) {
      const BiasRow bias(changes.extras, at.batch, first_head + head);
      hidden &=
          rows_where<kTileKeys>([&](int row) { return bias.hides(first_key + min(row, at.count - 1)); });
    }
    return hidden;
  }

  // Those that see no key: the rows before `first`, and any that a bias leaves none.
  JITOPS_DEVICE uint32_t blind_queries(RowsAt at, int first) const {
    const float* lse = plan_.lse.at(at.row, at.batch, at.head);
    return rows_where<kBlockQueries>([&](int row) {
      return (row < first) |
             (kHasBias && __ldg(lse + min(row, at.count - 1) * plan_.lse.row_stride) == -kInfinity);
    });
  }

  const Plan& plan_;
  Shared& shared_;
  Loader loader_;
  uint32_t step_ = 0, tiles_ = 0;
};

}  // namespace attention::backward
