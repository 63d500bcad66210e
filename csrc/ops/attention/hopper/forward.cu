// Attention's forward on Hopper. A block takes one tile of queries after another. One warp loads their keys
// and values, and each consumer warpgroup attends with 64 of the queries.
#include "../padding_rows.h"
#include "../sinks.h"
#include "forward_consumer.h"
#include "schedule.h"

namespace attention::forward {

// See forward_consumer.h.
struct Job {
  static constexpr int kGroups = forward::kGroups;
  static constexpr bool kUnitVaries = false;

  struct Tile {
    RowsAt queries;
    Band band;
    int first_query;
    int last_key, blocks;
    float sink;
  };
  struct Closed {
    RowPair factor, lse;
  };

  const Plan& plan;

  JITOPS_DEVICE void await_loads() const {}
  JITOPS_DEVICE float unit(const Tile&) const { return plan.problem.scale; }

  JITOPS_DEVICE Range plain_starts(const Tile& tile, int group) const {
    const int query = tile.first_query + group * kWarpgroupRows;
    return {query + kWarpgroupRows - 1 + tile.band.low,
            min(query + tile.band.high + 1, tile.band.keys) - kBlockKeys + 1};
  }

  JITOPS_DEVICE void score(BlockScores& scores, const Tile& tile, int group, int key) const {
    JITOPS_UNROLL
    for (int half = 0; half < 2; ++half) {
      const int query = tile.first_query + group * kWarpgroupRows + scores.row(half);
      const Band& band = tile.band;
      scores.keep_columns(half, query + band.low - key, min(query + band.high + 1, band.keys) - key,
                          -INFINITY);
    }
  }

  JITOPS_DEVICE Closed close(const OnlineSoftmax& softmax, const Tile& tile) const {
    Closed closed;
    JITOPS_UNROLL
    for (int row = 0; row < 2; ++row) {
      const float sum = softmax.sum(row);
      const RowEnd end = end_row(sum, softmax.peak(row).lse(__logf(sum), unit(tile)), tile.sink);
      closed.factor[row] = end.factor, closed.lse[row] = end.lse;
    }
    return closed;
  }

  JITOPS_DEVICE void write(Fragment<kHeadV>& out, Closed closed, const Tile& tile, int warp,
                           Staging& staging) const {
    const RowsAt at = tile.queries.skip(warp * kWarpRows);
    out.scale_rows(closed.factor);
    store_rows(rows_at(plan.out, at, plan.problem.head_v), narrow<Element>(out), staging);
    const int half = lane_index() % 4, row = lane_index() / 4 + 8 * half;
    const GlobalRows<float> lse = rows_at(plan.lse, at);
    if (half < 2 && row < lse.rows && plan.lse.data)
      lse.data[row * lse.stride] = half ? closed.lse[1] : closed.lse[0];
  }
};

using Shared = SharedFor<Job>;

JITOPS_DEVICE void produce(const Plan& plan, Shared& shared) {
  const Problem& p = plan.problem;
  const Schedule& schedule = plan.schedule;
  uint32_t step = 0, tiles = 0;
  Loader loader(shared.landed);
  RowsAt values;  // they are needed one step after their keys
  auto load_values = [&] {
    loader.load_padded(shared.values.acquire(step - 1), values, 0,
                       into(shared.v[shared.values.stage(step - 1)], plan.v));
  };
  for (int index = blockIdx.x; index < schedule.tiles;
       index = gridDim.x + (schedule.taken ? claim(schedule.taken) : index)) {
    const Assignment work = assign<kTileQueries>(schedule, index, p.queries, p.batch, p.heads);
    const Span queries = span_of(p.queries, work.batch), keys = span_of(p.keys, work.batch);
    // Tiles count from the sequence's end, which makes the incomplete one the lightest.
    const int end_query = queries.length - (work.ranks - 1 - work.rank) * kTileQueries;
    const int first_query = max(end_query - kTileQueries, 0);
    if (!work.ranks || end_query <= 0) continue;

    // The tile is told of no key that the sequence's queries all miss: a weight of 0 does not undo a NaN.
    const Band whole = Band::of(p, queries.length, keys.length);
    const Range seen = whole.seen_keys();
    const Band band = whole.over_keys(seen);
    Range blocks = blocks_of<kBlockKeys>(band.keys_of(first_query, end_query - first_query));
    blocks.end = max(blocks.end, 1);  // queries that see nothing attend to one masked block
    const RowsAt q = RowsAt{work.batch, work.head, queries.start, end_query}.skip(first_query);
    const RowsAt kv{work.batch, work.head / (p.heads / p.key_heads), keys.start + seen.begin, band.keys};
    if (is_elected()) {
      shared.tiles[tiles % kTileSlots] = {q,
                                          band,
                                          first_query,
                                          (blocks.end - 1) * kBlockKeys,
                                          blocks.end - blocks.begin,
                                          sink_of(plan.sinks, work.head)};
      for (int group = 0; group < kGroups; ++group) prefetch<kHeadQK>(plan.q, q.skip(group * kWarpgroupRows));
    }
    __syncwarp();

    JITOPS_NO_UNROLL
    for (int block = blocks.end - 1; block >= blocks.begin; --block, ++step) {
      loader.load(shared.keys.acquire(step), kv.skip(block * kBlockKeys),
                  into(shared.k[shared.keys.stage(step)], plan.k));
      if (step) load_values();
      values = kv.skip(block * kBlockKeys);
      if (block < blocks.end - 1) continue;
      for (int group = 0; group < kGroups; ++group)
        loader.load(shared.queries[group].acquire(tiles), q.skip(group * kWarpgroupRows),
                    into(shared.q[group], plan.q));
    }
    ++tiles;
  }
  if (step) load_values();
  if (!is_elected()) return;
  shared.tiles[tiles % kTileSlots].blocks = 0;
  for (auto& queries : shared.queries) queries.acquire(tiles).arrive();
}

// In a call too small for a counter, the producer's three idle warps do this, which saves a launch.
JITOPS_DEVICE void fill_padding(const Plan& plan, int idle_warp) {
  const Problem& p = plan.problem;
  const uint32_t rows = p.queries.rows, total = rows * (p.queries.starts ? 1 : p.batch),
                 warps = 3 * gridDim.x;
  JITOPS_NO_UNROLL
  for (uint32_t first = 3 * blockIdx.x + idle_warp; first < total; first += 32 * warps) {
    const uint32_t own = first + lane_index() * warps;
    const bool is_padded = own < total && is_padding(p.queries, p.batch, own / rows, own % rows);
    JITOPS_NO_UNROLL
    for (uint32_t lanes = __ballot_sync(~0u, is_padded); lanes; lanes &= lanes - 1) {
      const uint32_t index = first + (__ffs(lanes) - 1) * warps;
      fill_row({p.queries, plan.out, plan.lse, p.heads, p.head_v}, true, index / rows, index % rows,
               lane_index(), 32);
    }
  }
}

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    attention_forward(const __grid_constant__ Plan plan) {
  Shared& shared = shared_layout<Shared>();
  if (threadIdx.x == 0) {
    prefetch_map(plan.q.map), prefetch_map(plan.k.map), prefetch_map(plan.v.map);
    shared.init(1, 1);
  }
  __syncthreads();
  jitops::await_previous_kernel();
  const int warp = warp_index();
  if (warp < 4) {
    shrink_registers<kGroups == 2 ? 40 : 32>();
    if (warp == 0)
      produce(plan, shared);
    else if (plan.problem.queries.offsets && !plan.schedule.taken)
      fill_padding(plan, warp - 1);
  } else {
    grow_registers<kGroups == 2 ? 232 : 160>();
    Consumer<Job>({plan}, shared, warp - 4).run();
  }
}

extern "C" __global__ void attention_reset(uint32_t* taken) {
  jitops::await_previous_kernel();
  *taken = 0;
}

}  // namespace attention::forward
