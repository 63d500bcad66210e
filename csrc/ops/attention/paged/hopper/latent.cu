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

struct Tile : Listed {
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

JITOPS_DEVICE void produce(const Plan& plan, const Maps& maps, Shared& shared) {
  uint32_t step = 0, tiles = 0;
  auto announce = [&](const Tile& tile) -> Barrier& {
    Barrier& loaded = shared.queries.acquire(tiles);
    if (threadIdx.x == 0) shared.tiles[tiles % 2] = tile;
    return loaded;
  };
  DecodeSchedule<T> schedule(plan);
  for (Piece piece; schedule.next(piece); ++tiles) {
    const int steps = larger(steps_in<T::kStep>(piece.keys), 1);  // with no keys, one masked step
    const KeyFinder finder(plan, piece);
    int key = piece.keys.begin + own_row<T::kStep>();
    Spot next = finder.spot_of(key);
    // The first tile's queries load while the table is read. A later one's must wait for their room.
    JITOPS_NO_UNROLL
    for (int i = -1; i < steps; ++i) {
      if (i >= 0) {
        const Spot spot = next;
        key += T::kStep, next = finder.spot_of(key);
        gather_cached(shared.keys[shared.steps.stage(step)], plan.p, maps, false, 0, spot,
                      [&]() -> Barrier& { return shared.steps.acquire(step); });
        ++step;
      }
      if (i == (tiles ? 0 : -1))
        gather_queries(shared.q, plan, piece.target, 0,
                       [&]() -> Barrier& { return announce({Listed::of(plan, piece), steps}); });
    }
  }
  announce({}).arrive_as_warp();
  await_gathers();
}

using Sums = Fragment<kOwnFeatures>;

// The first consumer's steps. It starts its own product before it hands over the weights, so that its next
// scores queue up behind the other's product. Returns the factors for the results.
JITOPS_DEVICE RowPair weigh_and_sum(const Plan& plan, Shared& shared, uint32_t tiles, uint32_t& step,
                                    int steps, Sums& out) {
  const Tile& tile = shared.tiles[tiles % 2];
  const Range plain = plain_starts<T::kStep>(tile);
  const int half = lane_index() % 2, row = out.row(half);
  const bool writes = lane_index() % 4 < 2;
  OnlineSoftmax softmax;
  softmax.restart(tile.scoring.unit());
  JITOPS_NO_UNROLL
  for (int i = 0, key = tile.piece.keys.begin;; ++i, ++step, key += T::kStep) {
    const bool is_last = i + 1 == steps;
    const auto& keys = shared.keys[shared.steps.await(step)];
    publish_shared();
    Fragment<T::kStep> scores;
    multiply(scores, shared.q.view(), transposed(keys.view()));
    Barrier& weighed = shared.weighed.acquire(step);
    await_products(scores);
    if (is_last) shared.queries.release(tiles);
    if (key < plain.begin || key >= plain.end) score<false>(scores, plan, tile.piece, tile.scoring, 0, key);
    RowPair correction{1, 1};
    NarrowFragment<Element, T::kStep> weights;
    auto keep = [&](auto weights_of, const RowPair&) { weights = narrow<Element>(weights_of(scores)); };
    softmax.weigh(scores, keep, [&](RowPair factors) {
      if (i) out.scale_rows(correction = factors);
    });

    put_rows(shared.weights, threadIdx.x / 32 % 4 * kWarpRows, weights);
    if (writes) shared.corrections[row] = half ? correction[1] : correction[0];
    if (is_last) {
      const Mass upper = softmax.mass(0), lower = softmax.mass(1);
      const float factor = end_row(plan, tile.piece, row, half ? lower : upper, tile.scoring.unit(), writes);
      if (writes) shared.factors[row] = factor;
      __syncwarp();
    }
    multiply_add(out, weights, keys.view<T::kStep, kOwnFeatures>());
    publish_shared();
    weighed.arrive_as_warp();
    await_products(out);
    if (is_last) return {shared.factors[out.row(0)], shared.factors[out.row(1)]};
    shared.steps.release(step);
  }
}

// The second consumer's steps.
JITOPS_DEVICE RowPair sum(Shared& shared, uint32_t tiles, uint32_t& step, int steps, Sums& out) {
  shared.queries.release(tiles);
  JITOPS_NO_UNROLL
  for (int i = 0;; ++i, ++step) {
    const auto& keys = shared.keys[shared.steps.await(step)];
    publish_shared();
    shared.weighed.await(step);
    const RowPair correction{shared.corrections[out.row(0)], shared.corrections[out.row(1)]};
    if (__any_sync(~0u, correction[0] != 1 || correction[1] != 1)) out.scale_rows(correction);
    multiply_add(out, shared.weights.view(), keys.view<T::kStep, kOwnFeatures>(0, kOwnFeatures));
    await_products(out);
    if (i + 1 == steps) break;
    shared.weighed.release(step), shared.steps.release(step);
  }
  const RowPair factors{shared.factors[out.row(0)], shared.factors[out.row(1)]};
  shared.weighed.release(step);
  return factors;
}

JITOPS_DEVICE void consume(const Plan& plan, Shared& shared, int warp) {
  const int group = warp / 4;
  for (uint32_t tiles = 0, step = 0;; ++tiles, ++step) {
    shared.queries.await(tiles);
    const Tile& tile = shared.tiles[tiles % 2];
    const int steps = uniform(tile.steps);
    if (!steps) return;
    Sums out;
    out.clear();
    const RowPair factors =
        group ? sum(shared, tiles, step, steps, out) : weigh_and_sum(plan, shared, tiles, step, steps, out);

    // The results pass through this warpgroup's half of the last values, once all of its warps have read it.
    asm volatile("bar.sync %0, %1;" ::"r"(1 + group), "n"(kWarpgroupThreads) : "memory");
    char* panel = shared.keys[shared.steps.stage(step)].panels[warp];
    store(out, factors, plan, tile.piece, 0, group * kOwnFeatures,
          *reinterpret_cast<SharedTile<Element, kWarpRows, kPanelColumns>*>(panel));
    publish_shared();  // ahead of the copy engine's next write there
    shared.steps.release(step);
  }
}

extern "C" __global__ void __launch_bounds__(T::kThreads, 1)
    latent(const __grid_constant__ Plan plan, const __grid_constant__ Maps maps) {
  Shared& shared = shared_layout<Shared>();
  if (threadIdx.x == 0) {
    shared.queries.init(4, kWarps), shared.steps.init(4, kWarps);
    shared.weighed.init(4, 4);
    publish_shared();
  }
  __syncthreads();
  jitops::await_previous_kernel();
  const int warp = warp_index();
  if (warp < 4) {
    shrink_registers<88>();
    produce(plan, maps, shared);
  } else {
    grow_registers<208>();
    consume(plan, shared, warp - 4);
  }
}

}  // namespace attention::paged::hopper
