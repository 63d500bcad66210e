// Latent attention's decode on Hopper. One warpgroup loads. The next scores 64 rows against each step's keys,
// and shares the weights with the third. Each of those two sums half of the values' features.
#include <jitops/sm90/multiply.h>

#include "../../hopper/softmax.h"
#include "../decode_schedule.h"
#include "fragments.h"
#include "gather.h"

namespace attention::paged::hopper {

using T = Latent;
constexpr int kStages = 2, kWarps = 4 * T::kGroups, kOwnFeatures = kHeadV / T::kGroups;

struct Tile {
  Piece piece;
  int steps;  // 0 after the last tile
};

struct Shared {
  SharedTile<Element, T::kRows, kHeadQK> q;
  SharedTile<Element, T::kStep, kHeadQK> keys[kStages];
  SharedTile<Element, T::kRows, T::kStep> weights;
  // These come with the weights: factors for the earlier sums and, in a tile's last step, for the results.
  float corrections[T::kRows], factors[T::kRows];
  Tile tiles[2];  // each arrives with its queries
  Pipeline<1> queries, weighed;
  Pipeline<kStages> steps;
};
static_assert(sizeof(Shared) <= kSharedBytes);

// With two stages, a step has no time to come all the way from memory once its stage is free.
JITOPS_DEVICE void prefetch_row(const Stored* row) {
  if (row && lane_index() < T::kStep / 4)
    asm volatile(
        "cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"((reinterpret_cast<uintptr_t>(row) + 15) & ~15ull),
        "n"(kHeadQK * sizeof(Stored) - 16));
}

JITOPS_DEVICE void produce(const Plan& plan, Shared& shared) {
  uint32_t step = 0, tiles = 0;
  auto announce = [&](const Tile& tile) -> Barrier& {
    Barrier& loaded = shared.queries.acquire(tiles);
    if (threadIdx.x == 0) shared.tiles[tiles % 2] = tile, loaded.arrive();
    return loaded;
  };
  DecodeSchedule<T> schedule(plan, threadIdx.x == 0);
  for (Piece piece; schedule.next(piece); ++tiles) {
    const int steps = larger(steps_in<T::kStep>(piece.keys), 1);  // with no keys, one masked step
    const KeyFinder finder(plan, piece);
    const CachedHead keys(plan.p.k, 0);
    int key = piece.keys.begin + own_row<T::kStep>();
    Spot next = finder.spot_of(key + T::kStep);
    const Stored* row = row_or_null(finder, keys, finder.spot_of(key));
    prefetch_row(row);
    JITOPS_NO_UNROLL
    for (int i = 0; i < steps; ++i, ++step) {
      const Stored* next_row = row_or_null(finder, keys, next);
      prefetch_row(next_row);
      key += T::kStep, next = finder.spot_of(key + T::kStep);
      if (!i)
        gather_queries(shared.q, plan, piece.target, 0,
                       [&]() -> Barrier& { return announce({piece, steps}); });
      gather(shared.keys[shared.steps.stage(step)], row, kHeadQK,
             [&]() -> Barrier& { return shared.steps.acquire(step); });
      row = next_row;
    }
  }
  announce({}).arrive();
  await_gathers();
}

// The first consumer's work in a step, ahead of what both do.
class Weigher {
 public:
  JITOPS_DEVICE Weigher(const Plan& plan, Shared& shared, const Piece& piece)
      : plan_(plan),
        shared_(shared),
        piece_(piece),
        scoring_(Scoring::of(plan.p, piece.target)),
        plain_(plain_starts<T::kStep>(plan, piece, scoring_, 0)) {}

  JITOPS_DEVICE void weigh(uint32_t step, uint32_t tile, int index, bool is_last) {
    Fragment<T::kStep> scores;
    multiply(scores, shared_.q.view(), transposed(shared_.keys[shared_.steps.stage(step)].view()));
    await_products(scores);
    if (is_last) shared_.queries.release(tile);
    const int key = piece_.keys.begin + index * T::kStep;
    if (key < plain_.begin || key >= plain_.end) score<false>(scores, plan_, piece_, scoring_, 0, key);
    RowPair correction{1, 1};
    if (index)
      softmax_.extend(scores, correction);
    else
      softmax_.begin(scores, scoring_.unit());

    Barrier& weighed = shared_.weighed.acquire(step);
    put_rows(shared_.weights, threadIdx.x / 32 % 4 * kWarpRows, narrow<Element>(scores));
    const int half = lane_index() % 2, row = scores.row(half);
    const bool writes = lane_index() % 4 < 2;
    if (writes) shared_.corrections[row] = half ? correction[1] : correction[0];
    if (is_last) {
      const Mass upper{softmax_.peak(0).score(), softmax_.sum(0)},
          lower{softmax_.peak(1).score(), softmax_.sum(1)};
      const float factor = end_row(plan_, piece_, row, half ? lower : upper, scoring_.unit(), writes);
      if (writes) shared_.factors[row] = factor;
    }
    publish_shared();
    weighed.arrive_as_warp();
  }

 private:
  const Plan& plan_;
  Shared& shared_;
  const Piece& piece_;
  const Scoring scoring_;
  const Range plain_;
  OnlineSoftmax softmax_;
};

JITOPS_DEVICE void consume(const Plan& plan, Shared& shared, int warp) {
  const int group = warp / 4;
  uint32_t step = 0;
  for (uint32_t tiles = 0;; ++tiles) {
    shared.queries.await(tiles);
    const Tile& tile = shared.tiles[tiles % 2];
    const int steps = uniform(tile.steps);
    if (!steps) return;
    if (group) shared.queries.release(tiles);
    Weigher weigher(plan, shared, tile.piece);
    Fragment<kOwnFeatures> out;
    out.clear();
    RowPair factors;
    JITOPS_NO_UNROLL
    for (int i = 0;; ++i, ++step) {
      const auto& keys = shared.keys[shared.steps.await(step)];
      publish_shared();
      if (!group) weigher.weigh(step, tiles, i, i + 1 == steps);
      shared.weighed.await(step);
      const RowPair correction{shared.corrections[out.row(0)], shared.corrections[out.row(1)]};
      if (__any_sync(~0u, correction[0] != 1 || correction[1] != 1)) out.scale_rows(correction);
      multiply_add(out, shared.weights.view(), keys.view<T::kStep, kOwnFeatures>(0, group * kOwnFeatures));
      await_products(out);
      if (i + 1 == steps) break;
      shared.weighed.release(step), shared.steps.release(step);
    }

    // The results pass through this warpgroup's half of the last values, once all of its warps have read it.
    factors = {shared.factors[out.row(0)], shared.factors[out.row(1)]};
    asm volatile("bar.sync %0, %1;" ::"r"(1 + group), "n"(kWarpgroupThreads) : "memory");
    char* panel = shared.keys[shared.steps.stage(step)].panels[warp];
    store(out, factors, plan, tile.piece, 0, group * kOwnFeatures,
          *reinterpret_cast<SharedTile<Element, kWarpRows, kPanelColumns>*>(panel));
    shared.weighed.release(step), shared.steps.release(step);
    ++step;
  }
}

extern "C" __global__ void __launch_bounds__(T::kThreads, 1) latent(const __grid_constant__ Plan plan) {
  Shared& shared = shared_layout<Shared>();
  if (threadIdx.x == 0) {
    shared.queries.init(kWarpgroupThreads + 1, kWarps), shared.steps.init(kWarpgroupThreads, kWarps);
    shared.weighed.init(4, kWarps);
  }
  __syncthreads();
  jitops::await_previous_kernel();
  const int warp = warp_index();
  if (warp < 4) {
    shrink_registers<88>();
    produce(plan, shared);
  } else {
    grow_registers<208>();
    consume(plan, shared, warp - 4);
  }
}

}  // namespace attention::paged::hopper
