// Attention's backward on Hopper. A block takes one tile of keys after another, and each consumer warpgroup
// sums grad_k and grad_v for 64 of them over the queries that one warp loads. Scores are kept transposed, a
// row to a key. Two more threads add each step's grad_q to sums in global memory.
#include <jitops/sm90/multiply.h>
#include "../exponents.h"
#include "schedule.h"

namespace attention::backward {

using namespace sm90;

constexpr int kStages = kHeadQK == 128 ? 3 : 2;
constexpr int kWarps = 4 * kGroups;
// Otherwise grad_k leaves registers for one block of scores at a time, and fewer products overlap.
constexpr bool kRoomy = kHeadQK <= 128;
constexpr int kExchangeStages = kRoomy ? 2 : 1;
constexpr int kConsumerRegisters = kRoomy ? 232 : 240;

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
      const int turn = tile.first_key / kTileKeys - first_seen / kTileKeys;
      JITOPS_NO_UNROLL
      for (int head = 0; head < tile.heads; ++head, ++step) {
        QueryBlock& block = tile.last_block[int64_t(head) * plan.scratch.blocks_per_head - i];
        if (turn) await_count(&block.added[group], plan.deterministic ? turn : 1);
        shared.shares[group].await(step);
        if (turn)
          add_object(&block.grad_q[group], shared.grad_q[group]);
        else
          store_object(&block.grad_q[group], shared.grad_q[group]);
        await_stores_read();
        shared.shares[group].vacancy(step).arrive();
        if (!turn || plan.deterministic) count_stores(&block.added[group]);
      }
    }
    shared.work.vacancy(tiles).arrive();
  }
}

class Consumer {
 public:
  JITOPS_DEVICE Consumer(const Plan& plan, Shared& shared, int warp)
      : plan_(plan), shared_(shared), warp_(warp), group_(warp / 4) {}

  JITOPS_DEVICE void run() {
    for (;; ++tiles_) {
      const Tile& tile = shared_.tiles[shared_.work.await(tiles_)];
      const int blocks = uniform(tile.blocks), heads = uniform(tile.heads);
      if (blocks < 0) return;
      // Blocks that start within these queries need no mask.
      const int key = tile.first_key + group_ * kWarpgroupRows, last_key = key + kWarpgroupRows - 1;
      const int first_whole = uniform(last_key < tile.band.keys ? last_key - tile.band.high : INT32_MAX);
      const int last_whole = uniform(key - tile.band.low - (kBlockQueries - 1));
      int query = uniform(tile.last_query), head = 0;

      grad_k_.clear(), grad_v_.clear();
      shared_.values.await(tiles_), shared_.keys.await(tiles_);
      JITOPS_NO_UNROLL
      for (int left = blocks * heads; left; --left, ++step_) {
        step(tile, query, head, query < first_whole || query > last_whole, left == 1);
        if (++head == heads) head = 0, query -= kBlockQueries;
      }
      if (!blocks) shared_.values.release(tiles_), shared_.keys.release(tiles_);
      write(tile.keys.skip(warp_ * kWarpRows));
      shared_.work.release(tiles_);
    }
  }

 private:
  using Scores = Fragment<kBlockQueries>;
  using NarrowScores = NarrowFragment<Element, kBlockQueries>;

  JITOPS_DEVICE void step(const Tile& tile, int query, int head, bool masked, bool last) {
    const int stage = shared_.queries.await(step_);
    const auto q = shared_.q[stage].view();
    const auto grad_out = shared_.grad_out[stage].view();
    const auto k = shared_.k.view<kWarpgroupRows>(group_ * kWarpgroupRows);
    const auto v = shared_.v.view<kWarpgroupRows>(group_ * kWarpgroupRows);
    const Statistics& statistics = shared_.statistics[stage];

    Scores scores, grads;
    multiply(scores, k, transposed(q));
    if (kRoomy) multiply(grads, v, transposed(grad_out));
    const bool huge = uniform(statistics.has_huge_rows);
    await_products<kRoomy>(scores);
    if (masked || huge) {
      mask(scores, tile, query);
      if (huge) move_huge_rows(scores, statistics, tile, query, head);
    }
    weigh(scores, statistics);
    NarrowScores weights = narrow<Element>(scores);

    if (!kRoomy) multiply(grads, v, transposed(grad_out)), multiply_add(grad_v_, weights, grad_out);
    await_products(grads);
    if (last) shared_.values.release(tiles_);
    differentiate(grads, scores, weights, statistics);
    NarrowScores grad_scores = narrow<Element>(grads);
    if (kRoomy) multiply_add(grad_v_, weights, grad_out);

    const auto of_all_keys = exchange(grad_scores);
    if (!kRoomy) multiply_add(grad_k_, grad_scores, q);
    shared_.exchange.await(step_);
    Fragment<64> share;
    Fragment<32> rest;  // of a share of 96 columns
    multiply(share, of_all_keys, shared_.k.view<kTileKeys, 64>(0, kBlockQueries == 64 ? 64 * group_ : 0));
    if (kRoomy) {
      multiply_add(grad_k_, grad_scores, q);
    } else {
      await_products<1>(grad_k_, grad_v_);
      shared_.queries.release(step_);
      multiply(rest, of_all_keys, shared_.k.view<kTileKeys, 32>(0, 128 + 32 * group_));
    }

    Barrier& handed_over = shared_.shares[group_].acquire(step_);
    if (kRoomy)
      await_products<1>(share, grad_v_);
    else
      await_products(share, rest);
    shared_.exchange.release(step_);
    if (last) shared_.keys.release(tiles_);
    put_share(share, 0);
    if (!kRoomy) put_share(rest, 64);
    publish_shared();
    handed_over.arrive_as_warp();
    if (kRoomy) await_products(grad_k_), shared_.queries.release(step_);
  }

  // A share of grad_q sums over the keys of both warpgroups. Gives its left factor, once that is awaited.
  JITOPS_DEVICE SharedView<Element, kWarpgroupRows, kTileKeys, kTileKeys * kPanelRowBytes, true> exchange(
      const NarrowScores& grad_scores) {
    Barrier& written = shared_.exchange.acquire(step_);
    auto& tile = shared_.grad_scores[shared_.exchange.stage(step_)];
    put_rows(tile, warp_ * kWarpRows, grad_scores);
    publish_shared();
    written.arrive_as_warp();
    return transposed(tile.view<kTileKeys, 64>(0, kBlockQueries == 64 ? 0 : 64 * group_));
  }

  JITOPS_DEVICE void mask(Scores& scores, const Tile& tile, int query) const {
    JITOPS_UNROLL
    for (int half = 0; half < 2; ++half) {
      const int key = tile.first_key + group_ * kWarpgroupRows + scores.row(half);
      const Band& band = tile.band;
      scores.keep_columns(half, key - band.high - query, key < band.keys ? key - band.low + 1 - query : 0,
                          -INFINITY);
    }
  }

  JITOPS_DEVICE void move_huge_rows(Scores& scores, const Statistics& statistics, const Tile& tile, int query,
                                    int head) const {
    const float* lse = plan_.lse.at(tile.query_start, tile.keys.batch, tile.keys.head * tile.heads + head);
    JITOPS_UNROLL
    for (int pair = 0; pair < scores.kCount / 2; ++pair) {
      const int i = pair / 2 * 4 + pair % 2, column = scores.column(i);  // value i + 2 has the same column
      // Under wrong offsets the statistics may be another sequence's.
      const float total = __ldg(lse + min(query + column, tile.band.queries - 1) * plan_.lse.row_stride);
      if (needs_lse(statistics.offset[column]))
        scores[i] = less_lse(scores[i], plan_.problem.scale, total),
        scores[i + 2] = less_lse(scores[i + 2], plan_.problem.scale, total);
    }
  }

  JITOPS_DEVICE void weigh(Scores& scores, const Statistics& statistics) const {
    JITOPS_UNROLL
    for (int i = 0; i < scores.kCount; ++i)
      scores[i] = weight_of(scores[i], plan_.problem.scale,
                            jitops::load<2>(statistics.offset + scores.column(i & ~3))[i % 2]);
  }

  // From the gradients of the weights to those of the scores.
  static JITOPS_DEVICE void differentiate(Scores& grads, const Scores& weights, const NarrowScores& rounded,
                                          const Statistics& statistics) {
    JITOPS_UNROLL
    for (int i = 0; i < grads.kCount; ++i) {
      const float weight =
          kRoomy ? weights[i] : to_float(jitops::Packed<Element, 2>{rounded.words[i / 2]})[i % 2];
      grads[i] = weight * (grads[i] - jitops::load<2>(statistics.delta + grads.column(i & ~3))[i % 2]);
    }
  }

  template <int Columns>
  JITOPS_DEVICE void put_share(const Fragment<Columns>& share, int first_column) {
    JITOPS_UNROLL
    for (int i = 0; i < share.kCount; i += 4)
      *reinterpret_cast<float4*>(
          shared_.grad_q[group_].values[warp_ % 4][first_column / 8 + i / 4][lane_index()]) = {
          share[i], share[i + 1], share[i + 2], share[i + 3]};
  }

  JITOPS_DEVICE void write(RowsAt at) {
    shared_.shares[group_].acquire(step_);
    auto& staging = reinterpret_cast<SharedTile<Element, kWarpRows, kPanelColumns>&>(
        shared_.grad_q[group_].values[warp_ % 4]);
    const Problem& p = plan_.problem;
    store_rows(rows_at(plan_.grad_v, at, p.head_v), narrow<Element>(grad_v_), staging);
    grad_k_.scale_rows({p.scale, p.scale});
    store_rows(rows_at(plan_.grad_k, at, p.head_qk), narrow<Element>(grad_k_), staging);
  }

  const Plan& plan_;
  Shared& shared_;
  const int warp_, group_;
  uint32_t step_ = 0, tiles_ = 0;
  Fragment<kHeadQK> grad_k_;
  Fragment<kHeadV> grad_v_;
};

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    attention_backward(const __grid_constant__ Plan plan) {
  Shared& shared = shared_layout<Shared>();
  if (threadIdx.x == 0) {
    prefetch_map(plan.q.map), prefetch_map(plan.k.map), prefetch_map(plan.v.map),
        prefetch_map(plan.grad_out.map);
    shared.landed.init(1);
    shared.work.init(1, kWarps + kGroups);
    shared.keys.init(1, kWarps), shared.values.init(1, kWarps), shared.queries.init(1, kWarps);
    shared.exchange.init(kWarps, kWarps);
    for (auto& shares : shared.shares) shares.init(4, 1);
    publish_shared();
  }
  __syncthreads();
  jitops::await_previous_kernel();
  const int warp = warp_index();
  if (warp < 4) {
    shrink_registers<504 - kGroups * kConsumerRegisters>();
    if (warp == 0) produce(plan, shared);
    if (warp >= 4 - kGroups && is_elected()) accumulate(plan, shared, 3 - warp);
  } else {
    grow_registers<kConsumerRegisters>();
    Consumer(plan, shared, warp - 4).run();
  }
}

}  // namespace attention::backward
