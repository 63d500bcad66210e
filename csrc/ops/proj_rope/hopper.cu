// The product and its epilogue in one persistent kernel. Two warpgroups take tiles in turn, so that each
// one's epilogue runs while the tensor cores work for the other.
#include <jitops/sm90/cluster.h>
#include <jitops/sm90/copy.h>
#include <jitops/sm90/multiply.h>
#include "epilogue.h"
#include "hopper_params.h"

namespace {

using namespace proj_rope;
using sm90::kWarpRows;
using sm90::SharedTile;
using Pipeline = sm90::Pipeline<kStages>;
using Sums = sm90::Fragment<kHeadDim>;
using Product = sm90::NarrowFragment<bfloat16, kHeadDim>;
using Staging = SharedTile<bfloat16, kWarpRows, kStripWidth>;

template <bool OutIn>
struct Stage {
  SharedTile<bfloat16, kTileTokens, kStageDepth> x;
  SharedTile<bfloat16, OutIn ? kHeadDim : kStageDepth, OutIn ? kStageDepth : kHeadDim> w;

  JITOPS_DEVICE auto weights() const {
    if constexpr (OutIn)
      return transposed(w.view());
    else
      return w.view();
  }
};

template <bool OutIn>
struct Shared {
  Stage<OutIn> stages[kStages];
  Staging staging[kWorkers * kWarpsPerWorker];
  Pipeline pipeline;
};

// The block's tile of that number.
struct Tile {
  uint32_t first_token, head;

  static JITOPS_DEVICE uint32_t in_grid(uint32_t number) {
    return number * (gridDim.x / kClusterBlocks) + blockIdx.x / kClusterBlocks;
  }
  static JITOPS_DEVICE bool exists(const Projection& p, uint32_t number) {
    return in_grid(number) < p.bands * p.epilogue.heads;
  }

  JITOPS_DEVICE Tile(const Projection& p, uint32_t number) {
    const uint32_t per_panel = p.bands_per_panel * p.epilogue.heads, in_panel = in_grid(number) % per_panel;
    const uint32_t first_band = in_grid(number) / per_panel * p.bands_per_panel;
    const uint32_t bands = min(p.bands_per_panel, p.bands - first_band);
    first_token = ((first_band + in_panel % bands) * kClusterBlocks + sm90::rank_in_cluster()) * kTileTokens;
    head = in_panel / bands;
  }
};

template <bool OutIn>
JITOPS_DEVICE void load_stage(const Projection& p, Tile tile, int k, Stage<OutIn>& stage,
                              sm90::Barrier& loaded) {
  loaded.arrive_expecting(sizeof stage);
  const int rows = sizeof stage.w.panels[0] / sm90::kPanelRowBytes / kClusterBlocks;
  const int row = sm90::rank_in_cluster() * rows, feature = tile.head * kHeadDim;
  JITOPS_UNROLL
  for (int column = 0; column < stage.w.kPanels * sm90::kPanelColumns; column += sm90::kPanelColumns)
    sm90::load_into_every_block<kClusterBlocks>(stage.w.view(row, column).address, p.w,
                                                (OutIn ? k : feature) + column, (OutIn ? feature : k) + row,
                                                loaded);
  sm90::load_box(stage.x.view().address, p.x, {k, 0, int(tile.first_token / kBlock), 0}, loaded);
}

template <bool OutIn>
JITOPS_DEVICE void load_tiles(const Projection& p, Shared<OutIn>& shared) {
  uint32_t step = 0;
  for (uint32_t number = 0; Tile::exists(p, number); ++number) {
    const Tile tile(p, number);
    JITOPS_NO_UNROLL
    for (uint32_t i = 0; i < p.stages_per_tile; ++i, ++step)
      load_stage(p, tile, i * kStageDepth, shared.stages[Pipeline::stage(step)],
                 shared.pipeline.acquire(step));
  }
  // The block must not end before the rest of the cluster has last arrived at its barriers.
  for (int i = 0; i < kStages; ++i) shared.pipeline.acquire(step + i);
}

template <bool OutIn>
JITOPS_DEVICE void multiply_tile(Sums (&sums)[kFragments], Shared<OutIn>& shared, uint32_t first_step,
                                 uint32_t steps, const sm90::Turns<kWorkers>& turns) {
  auto release = [&](uint32_t step) {
    sm90::arrive_in_every_block<kClusterBlocks>(shared.pipeline.vacancy(step));
  };
  // Left undefined, the sums would keep their registers through the epilogue.
  sums[0].clear(), sums[1].clear();
  sm90::await_products(sums[0], sums[1]);
  turns.take();
  uint32_t i = 0;
  JITOPS_NO_UNROLL
  do {
    const Stage<OutIn>& stage = shared.stages[shared.pipeline.await(first_step + i)];
    auto start = [&](int fragment) {
      constexpr int kRows = sm90::kWarpgroupRows;
      sm90::multiply_add(sums[fragment], without_rank(stage.x.template view<kRows>(fragment * kRows)),
                         without_rank(stage.weights()));
    };
    start(0);
    sm90::await_products<1>();
    if (i > 0) release(first_step + i - 1);
    start(1);
  } while (++i < steps);
  turns.pass();
  sm90::await_products(sums[0], sums[1]);
  release(first_step + steps - 1);
}

// The strip passes through shared memory, a fragment at a time, to reach the lanes that the epilogue wants.
JITOPS_DEVICE void finish_strip(const Projection& p, const Strip& strip, const Product (&product)[kFragments],
                                Staging& staging) {
  constexpr int kRunsPerFragment = kRun / kFragments;
  Patch patch;
  JITOPS_UNROLL
  for (int fragment = 0; fragment < kFragments; ++fragment) {
    __syncwarp();
    sm90::put_rows(staging, 0, product[fragment], strip.index * kStripWidth);
    __syncwarp();
    auto read = [&](int run, int column) {
      return staging.read_chunk(strip.seat.row(run) % kWarpRows, column);
    };
    const int first = fragment * kRunsPerFragment;
    if (p.post_gemm) {
      JITOPS_NO_UNROLL
      for (int i = first; i < first + kRunsPerFragment; ++i)
        jitops::store(p.post_gemm + strip.start_of_run(i, p.epilogue.heads), read(i, strip.seat.column()));
    }
    JITOPS_UNROLL
    for (int i = first; i < first + kRunsPerFragment; ++i) {
      if (strip.is_rotated()) {
        const jitops::Vector<Run, 2> pairs{read(i, strip.column_of_pairs()),
                                           read(i, strip.column_of_pairs() + kRun)};
        patch[i] = rotate(p.epilogue, strip, i, jitops::bit_cast<jitops::Packed<bfloat16, 2 * kRun>>(pairs));
      } else {
        patch[i] = jitops::to_float(read(i, strip.seat.column()));
      }
    }
  }
  write_outputs(p.epilogue, strip, patch);
}

template <bool OutIn>
JITOPS_DEVICE void compute_tiles(const Projection& p, Shared<OutIn>& shared, int warp) {
  const int worker = warp / kWarpsPerWorker;
  const sm90::Turns<kWorkers> turns(worker);
  for (uint32_t number = worker; Tile::exists(p, number); number += kWorkers) {
    Sums sums[kFragments];
    multiply_tile(sums, shared, number * p.stages_per_tile, p.stages_per_tile, turns);
    const Product product[] = {sm90::narrow<bfloat16>(sums[0]), sm90::narrow<bfloat16>(sums[1])};
    const Tile tile(p, number);
    // The last band may have tokens for one block only. The other still loads its share of the weights.
    if (tile.first_token >= p.epilogue.tokens) continue;
    JITOPS_UNROLL
    for (int index = 0; index < kStripsPerHead; ++index)
      finish_strip(p, {tile.first_token + warp % kWarpsPerWorker * kBlock, tile.head, index}, product,
                   shared.staging[warp]);
  }
}

template <bool OutIn>
JITOPS_DEVICE void project(const Projection& p) {
  static_assert(sizeof(Shared<OutIn>) == kSharedBytes);
  auto& shared = sm90::shared_layout<Shared<OutIn>>();
  if (threadIdx.x == 0) {
    sm90::prefetch_map(p.x), sm90::prefetch_map(p.w);
    shared.pipeline.init(1, kClusterBlocks * kWarpsPerWorker);
    sm90::publish_shared();
  }
  sm90::start_cluster();
  jitops::await_previous_kernel();
  if (const int warp = sm90::warp_index(); warp < kWorkers * kWarpsPerWorker) {
    sm90::grow_registers<232>();
    compute_tiles(p, shared, warp);
  } else {
    sm90::shrink_registers<40>();
    if (warp == kWorkers * kWarpsPerWorker && sm90::is_elected()) load_tiles(p, shared);
  }
}

}  // namespace

#define PROJECTION_KERNEL \
  extern "C" __global__ void __cluster_dims__(kClusterBlocks) __launch_bounds__(kThreads, 1)

PROJECTION_KERNEL project_out_in(const __grid_constant__ Projection p) { project<true>(p); }
PROJECTION_KERNEL project_in_out(const __grid_constant__ Projection p) { project<false>(p); }
