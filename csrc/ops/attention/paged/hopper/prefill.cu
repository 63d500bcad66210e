// Paged prefill on Hopper. Its consumers are those of the dense forward. A whole warpgroup loads for them,
// since the copy engine can follow neither pages of any size nor packed queries.
#include "../../hopper/forward_consumer.h"
#include "../prefill_schedule.h"
#include "fragments.h"
#include "gather.h"

namespace attention::paged::hopper {

using T = Prefill;

// See forward_consumer.h.
struct Job {
  static constexpr int kGroups = T::kGroups;

  struct Tile {
    Piece piece;
    Scoring scoring;
    int last_key, blocks;
    Range plain_starts[kGroups];
  };
  using Closed = jitops::Vector<Mass, 2>;

  const Plan& plan;

  JITOPS_DEVICE void await_loads() const {
#ifndef NO_FENCE
    publish_shared();
#endif
  }
  JITOPS_DEVICE float unit(const Tile& tile) const { return tile.scoring.unit(); }
  JITOPS_DEVICE Range plain_starts(const Tile& tile, int group) const { return tile.plain_starts[group]; }

  JITOPS_DEVICE void score(forward::BlockScores& dots, const Tile& tile, int group, int key) const {
    hopper::score<EXTRAS>(dots, plan, tile.piece, tile.scoring, group * kWarpgroupRows, key);
  }

  JITOPS_DEVICE Closed close(const OnlineSoftmax& softmax, const Tile&) const {
    return {{{softmax.peak(0).score(), softmax.sum(0)}, {softmax.peak(1).score(), softmax.sum(1)}}};
  }

  JITOPS_DEVICE void write(Fragment<kHeadV>& out, Closed masses, const Tile& tile, int warp,
                           forward::Staging& staging) const {
    // Two of the four lanes that share two rows end one each.
    const int first = warp / 4 * kWarpgroupRows, half = lane_index() % 2;
    const float factor = end_row(plan, tile.piece, first + out.row(half), half ? masses[1] : masses[0],
                                 unit(tile), lane_index() % 4 < 2);
    const float other = jitops::shuffle_xor(factor, 1);
    store(out, {half ? other : factor, half ? factor : other}, plan, tile.piece, first, 0, staging);
  }
};

using Shared = forward::SharedFor<Job>;

class Producer {
 public:
  JITOPS_DEVICE Producer(const Plan& plan, Shared& shared) : plan_(plan), shared_(shared) {}

  JITOPS_DEVICE void run() {
    PrefillSchedule<T> schedule(plan_, threadIdx.x == 0);
    for (Piece piece; schedule.next(piece, [&] { return claim(); }); ++tiles_) load(piece);
    if (step_) load_values();
    if (threadIdx.x == 0) tile().blocks = 0;
    for (int group = 0; group < T::kGroups; ++group) acquire_queries(group).arrive();
    await_gathers();
  }

 private:
  JITOPS_DEVICE Job::Tile& tile() const { return shared_.tiles[tiles_ % forward::kTileSlots]; }

  JITOPS_DEVICE int claim() const {
    constexpr int kBarrier = 1 + T::kGroups;  // the consumers' turns have those below
    int& claimed = shared_.claimed[tiles_ % 2];
    if (threadIdx.x == 0) claimed = atomicAdd(plan_.claimed, 1u);
    asm volatile("bar.sync %0, %1;" ::"n"(kBarrier), "n"(kWarpgroupThreads) : "memory");
    return claimed;
  }

  // The thread that wrote the tile arrives once more, since the arrival of its copies does not publish that.
  JITOPS_DEVICE Barrier& acquire_queries(int group) const {
    Barrier& loaded = shared_.queries[group].acquire(tiles_);
    if (threadIdx.x == 0) loaded.arrive();
    return loaded;
  }

  JITOPS_DEVICE void load(const Piece& piece) {
    const int blocks = larger(steps_in<T::kStep>(piece.keys), 1);  // with no keys, one masked block
    int key = piece.keys.begin + (blocks - 1) * T::kStep;
    const KeyFinder finder(plan_, piece);
    const CachedHead keys(plan_.p.k, piece.target.key_head), values(plan_.p.v, piece.target.key_head);
    Spot spot = finder.spot_of(key + own_row<T::kStep>());
    if (threadIdx.x == 0) describe(piece, key, blocks);

    JITOPS_NO_UNROLL
    for (int block = 0; block < blocks; ++block, ++step_) {
      gather(shared_.k[shared_.keys.stage(step_)], row_or_null(finder, keys, spot), plan_.p.head_qk,
             [&]() -> Barrier& { return shared_.keys.acquire(step_); });
      const Stored* next_values = row_or_null(finder, values, spot);
      key -= T::kStep;
      if (block + 1 < blocks) spot = finder.spot_of(key + own_row<T::kStep>());
      if (step_) load_values();
      values_ = next_values;
      if (block) continue;
      JITOPS_NO_UNROLL
      for (int group = 0; group < T::kGroups; ++group)
        gather_queries(shared_.q[group], plan_, piece.target, group * kWarpgroupRows,
                       [&]() -> Barrier& { return acquire_queries(group); });
    }
  }

  JITOPS_DEVICE void describe(const Piece& piece, int last_key, int blocks) const {
    Job::Tile& to = tile();
    to.piece = piece, to.scoring = Scoring::of(plan_.p, piece.target), to.last_key = last_key,
    to.blocks = blocks;
    JITOPS_NO_UNROLL
    for (int group = 0; group < T::kGroups; ++group)
      to.plain_starts[group] = plain_starts<T::kStep>(plan_, piece, to.scoring, group * kWarpgroupRows);
  }

  // They are needed one step after their keys.
  JITOPS_DEVICE void load_values() const {
    gather(shared_.v[shared_.values.stage(step_ - 1)], values_, plan_.p.head_v,
           [&]() -> Barrier& { return shared_.values.acquire(step_ - 1); });
  }

  const Plan& plan_;
  Shared& shared_;
  uint32_t step_ = 0, tiles_ = 0;
  const Stored* values_;
};

extern "C" __global__ void __launch_bounds__(T::kThreads, 1) prefill(const __grid_constant__ Plan plan) {
  Shared& shared = shared_layout<Shared>();
  if (threadIdx.x == 0) shared.init(kWarpgroupThreads + 1, kWarpgroupThreads);
  __syncthreads();
  jitops::await_previous_kernel();
  const int warp = warp_index();
  if (warp < 4) {
    shrink_registers<kIsQuantised ? 72 : T::kGroups == 2 ? 56 : 32>();
    Producer(plan, shared).run();
  } else {
    grow_registers<kIsQuantised ? 216 : T::kGroups == 2 ? 224 : 160>();
    forward::Consumer<Job>({plan}, shared, warp - 4).run();
  }
}

}  // namespace attention::paged::hopper
