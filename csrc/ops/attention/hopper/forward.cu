// Attention's forward on Hopper. A block takes one tile of queries after another. One warp loads their keys
// and values, and each consumer warpgroup attends with 64 of the queries.
#include <jitops/sm90/multiply.h>
#include "../padding_rows.h"
#include "schedule.h"
#include "softmax.h"

namespace attention::forward {

using namespace sm90;

constexpr int kStages = kHeadQK == 64 ? 3 : 2;
// Two warpgroups fall into step by themselves.
constexpr bool kTakeTurns = kGroups > 2;
constexpr int kWarps = 4 * kGroups;
// A tile is read until the next one's first product is done, while the producer may be two further.
constexpr int kTileSlots = 4;

struct Tile {
  RowsAt queries;
  Band band;
  int first_query;
  int last_key;  // the first of the last block of keys. Blocks go from there down.
  int blocks;    // 0 after the last tile
  float sink;
};

struct Shared {
  SharedTile<Element, kWarpgroupRows, kHeadQK> q[kGroups];
  SharedTile<Element, kBlockKeys, kHeadQK> k[kStages];
  SharedTile<Element, kBlockKeys, kHeadV> v[kStages];
  SharedTile<Element, kWarpRows, kPanelColumns> out[kWarps];
  Tile tiles[kTileSlots];  // each arrives with its queries
  Pipeline<1> queries[kGroups];
  Pipeline<kStages> keys, values;
  Barrier landed;
};
static_assert(sizeof(Shared) <= kSharedBytes);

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

// The blocks of all tiles form one stream. Each step multiplies the queries by new keys and the last step's
// weights by their values, and the softmax of the former runs beside the latter, across tiles too.
class Consumer {
 public:
  JITOPS_DEVICE Consumer(const Plan& plan, Shared& shared, int warp)
      : plan_(plan),
        shared_(shared),
        warp_(warp),
        group_(warp / 4),
        turns_(group_),
        softmax_(plan.problem.scale) {}

  JITOPS_DEVICE void run() {
    if (!open_tile()) return;
    {
      Scores scores;
      start_scores(scores);
      if (kTakeTurns) turns_.pass();
      finish_scores<0>(scores);
      softmax_.begin(scores);
      weights_ = narrow<Element>(scores);
      out_.clear();
    }
    for (;;) {
      while (blocks_left_) {
        Scores scores;
        RowPair correction;
        start_scores(scores), start_output();
        finish_scores<1>(scores);
        const bool moved = softmax_.extend(scores, correction);
        finish_output(scores);
        if (moved) out_.scale_rows(correction);
        weights_ = narrow<Element>(scores);
      }
      ++tiles_;
      if (!open_tile()) break;
      Scores scores;
      start_scores(scores), start_output();
      const OnlineSoftmax::Totals totals = softmax_.totals(tile(tiles_ - 1).sink);
      finish_scores<1>(scores);
      softmax_.begin(scores);
      finish_output(scores);
      weights_ = narrow<Element>(scores);
      write(totals);
      out_.clear();
    }
    multiply_add(out_, weights_, shared_.v[shared_.values.await(step_ - 1)].view());
    await_products(out_);
    write(softmax_.totals(tile(tiles_ - 1).sink));
  }

 private:
  using Scores = Fragment<kBlockKeys>;

  JITOPS_DEVICE const Tile& tile(uint32_t index) const { return shared_.tiles[index % kTileSlots]; }

  JITOPS_DEVICE bool open_tile() {
    shared_.queries[group_].await(tiles_);
    const Tile& next = tile(tiles_);
    blocks_left_ = uniform(next.blocks);
    if (!blocks_left_) return false;
    key_ = uniform(next.last_key);
    const int query = next.first_query + group_ * kWarpgroupRows;
    first_whole_ = uniform(query + kWarpgroupRows - 1 + next.band.low);
    last_whole_ = uniform(min(query + next.band.high + 1, next.band.keys) - kBlockKeys);
    return true;
  }

  JITOPS_DEVICE void start_scores(Scores& scores) {
    const auto keys = shared_.k[shared_.keys.await(step_)].view();
    if (kTakeTurns) turns_.take();
    multiply(scores, shared_.q[group_].view(), transposed(keys));
  }

  JITOPS_DEVICE void start_output() {
    multiply_add(out_, weights_, shared_.v[shared_.values.await(step_ - 1)].view());
    if (kTakeTurns) turns_.pass();
  }

  template <int Running>
  JITOPS_DEVICE void finish_scores(Scores& scores) {
    await_products<Running>(scores);
    shared_.keys.release(step_++);
    if (--blocks_left_ == 0) shared_.queries[group_].release(tiles_);
    if (key_ < first_whole_ || key_ > last_whole_) {
      const Tile& current = tile(tiles_);
      JITOPS_UNROLL
      for (int half = 0; half < 2; ++half) {
        const int query = current.first_query + group_ * kWarpgroupRows + scores.row(half);
        const Band& band = current.band;
        scores.keep_columns(half, query + band.low - key_, min(query + band.high + 1, band.keys) - key_,
                            -INFINITY);
      }
    }
    key_ -= kBlockKeys;
  }

  JITOPS_DEVICE void finish_output(Scores& new_weights) {
    compute_now(new_weights);
    await_products(out_);
    shared_.values.release(step_ - 2);
  }

  // Of the tile before the open one.
  JITOPS_DEVICE void write(OnlineSoftmax::Totals totals) {
    const RowsAt at = tile(tiles_ - 1).queries.skip(warp_ * kWarpRows);
    out_.scale_rows(totals.normaliser);
    store_rows(rows_at(plan_.out, at, plan_.problem.head_v), narrow<Element>(out_), shared_.out[warp_]);
    const int half = lane_index() % 4, row = lane_index() / 4 + 8 * half;
    const GlobalRows<float> lse = rows_at(plan_.lse, at);
    if (half < 2 && row < lse.rows && plan_.lse.data)
      lse.data[row * lse.stride] = half ? totals.lse[1] : totals.lse[0];
    __syncwarp();  // or the compiler takes the whole loop for divergent
  }

  const Plan& plan_;
  Shared& shared_;
  const int warp_, group_;
  const Turns<kGroups> turns_;
  uint32_t step_ = 0, tiles_ = 0;
  int blocks_left_, key_;
  int first_whole_, last_whole_;  // blocks that start within these keys need no mask
  OnlineSoftmax softmax_;
  NarrowFragment<Element, kBlockKeys> weights_;
  Fragment<kHeadV> out_;
};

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
    shared.landed.init(1);
    for (auto& queries : shared.queries) queries.init(1, 4);
    shared.keys.init(1, kWarps), shared.values.init(1, kWarps);
    publish_shared();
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
    Consumer(plan, shared, warp - 4).run();
  }
}

extern "C" __global__ void attention_reset(uint32_t* taken) {
  jitops::await_previous_kernel();
  *taken = 0;
}

}  // namespace attention::forward
