// Paged prefill on Hopper. Its consumers are those of the dense forward. A whole warpgroup loads for them,
// since the copy engine cannot follow packed queries, nor every page, nor widen fp8.
#include "../../hopper/forward_consumer.h"
#include "fragments.h"
#include "gather.h"

namespace attention::paged::hopper {

using T = Prefill;

// See forward_consumer.h.
struct Job : forward::PlainJob {
  static constexpr int kGroups = T::kGroups;
  static constexpr bool kUnitVaries = true, kHoldsQueries = kHeadQK == 128 && !kIsQuantised;

  struct Tile : Listed {
    int last_key, blocks;
  };

  const Plan& plan;

  JITOPS_DEVICE bool takes_turns() const { return true; }
  JITOPS_DEVICE void await_loads() const { publish_shared(); }
  JITOPS_DEVICE float unit(const Tile& tile) const { return tile.scoring.unit(); }
  JITOPS_DEVICE Range plain_starts(const Tile& tile, int) const {
    return hopper::plain_starts<T::kStep>(tile);
  }

  JITOPS_DEVICE void score(forward::BlockScores& dots, const Tile& tile, int group, int key) const {
    hopper::score<EXTRAS>(dots, plan, tile.piece, tile.scoring, group * kWarpgroupRows, key);
  }

  JITOPS_DEVICE void write(Fragment<kHeadV>& out, const OnlineSoftmax& softmax, const Tile& tile, int warp,
                           forward::Staging& staging) const {
    const Mass upper = softmax.mass(0), lower = softmax.mass(1);
    // Two of the four lanes that share two rows end one each.
    const int first = warp / 4 * kWarpgroupRows, half = lane_index() % 2;
    const float factor = end_row(plan, tile.piece, first + out.row(half), half ? lower : upper,
                                 tile.scoring.unit(), lane_index() % 4 < 2);
    const float other = jitops::shuffle_xor(factor, 1);
    store(out, {half ? other : factor, half ? factor : other}, plan, tile.piece, first, 0, staging);
  }
};

using Shared = forward::SharedFor<Job>;

class Producer {
 public:
  JITOPS_DEVICE Producer(const Plan& plan, const Maps& maps, Shared& shared)
      : plan_(plan), maps_(maps), shared_(shared) {}

  JITOPS_DEVICE void run() {
    const int listed = plan_.list.counts->listed;
    for (int place = blockIdx.x; place < listed; ++tiles_) place = load(plan_.list.pieces[place]);
    if (threadIdx.x == 0) tile().blocks = 0;
    for (auto& queries : shared_.queries) queries.acquire(tiles_).arrive_as_warp();
    await_gathers();
  }

 private:
  JITOPS_DEVICE Job::Tile& tile() const { return shared_.tiles[tiles_ % forward::kTileSlots]; }

  // Returns the place of the next piece, which it claims a step before it needs the answer.
  JITOPS_DEVICE int load(const Listed& listed) {
    const Piece piece = listed.piece;
    const int blocks = larger(steps_in<T::kStep>(piece.keys), 1);  // with no keys, one masked block
    int key = piece.keys.begin + (blocks - 1) * T::kStep;
    const KeyFinder finder(plan_, piece);
    Spot spot = finder.spot_of(key + own_row<T::kStep>());
    if (threadIdx.x == 0) tile() = {listed, key, blocks};
    prefetch_queries(piece.target);

    uint32_t next = 0;
    JITOPS_NO_UNROLL
    for (int block = 0; block < blocks; ++block, ++step_) {
      if (threadIdx.x == 0 && block == blocks - 1) next = atomicAdd(&plan_.list.counts->claimed, 1u);
      const Spot current = spot;
      key -= T::kStep;
      if (block + 1 < blocks) spot = finder.spot_of(key + own_row<T::kStep>());
      gather_cached(shared_.k[shared_.keys.stage(step_)], plan_.p, maps_, false, piece.target.key_head,
                    current, [&]() -> Barrier& { return shared_.keys.acquire(step_); });
      JITOPS_NO_UNROLL
      for (int group = 0; !block && group < T::kGroups; ++group)
        gather_queries(shared_.of_group[group].q, plan_, piece.target, group * kWarpgroupRows,
                       [&]() -> Barrier& { return shared_.queries[group].acquire(tiles_); });
      gather_cached(shared_.v[shared_.values.stage(step_)], plan_.p, maps_, true, piece.target.key_head,
                    current, [&]() -> Barrier& { return shared_.values.acquire(step_); });
    }

    constexpr int kBarrier = 1 + T::kGroups;  // the consumers' turns have those below
    if (threadIdx.x == 0) shared_.claimed[tiles_ % 2] = next;
    meet<kWarpgroupThreads>(kBarrier);
    return shared_.claimed[tiles_ % 2];
  }

  // Into L2, since their shared memory is in use until they are needed.
  JITOPS_DEVICE void prefetch_queries(const Target& target) const {
    for (int row = threadIdx.x; row < target.rows && plan_.p.q.data; row += kWarpgroupThreads) {
      const Element* from = row_in(plan_.p.q, plan_, target, row);
      JITOPS_UNROLL
      for (int column = 0; column < kHeadQK; column += kPanelColumns)
        if (column < plan_.p.head_qk) asm volatile("prefetch.global.L2 [%0];" ::"l"(from + column));
    }
  }

  const Plan& plan_;
  const Maps& maps_;
  Shared& shared_;
  uint32_t step_ = 0, tiles_ = 0;
};

extern "C" __global__ void __launch_bounds__(T::kThreads, 1)
    prefill(const __grid_constant__ Plan plan, const __grid_constant__ Maps maps) {
  Shared& shared = shared_layout<Shared>();
  if (threadIdx.x == 0) shared.init(4, 4);
  __syncthreads();
  jitops::await_previous_kernel();
  const int warp = warp_index();
  if (warp < 4) {
    shrink_registers<kIsQuantised ? 72 : T::kGroups == 2 ? 56 : 32>();
    Producer(plan, maps, shared).run();
  } else {
    grow_registers<kIsQuantised ? 216 : T::kGroups == 2 ? 224 : 160>();
    forward::Consumer<Job>({{}, plan}, shared, warp - 4).run();
  }
}

}  // namespace attention::paged::hopper
