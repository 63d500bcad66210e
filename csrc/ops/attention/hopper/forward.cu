// Attention's forward on Hopper. A block takes one tile of queries after another. One warp loads their keys
// and values, and each consumer warpgroup attends with 64 of its rows.
#include "../padding_rows.h"
#include "forward_producer.h"

namespace attention::forward {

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
    for (int group = 0; kHasBias && group < kGroups; ++group) shared.terms().biases[group].init(1, 4);
    shared.init(1, 1, plan.groups);
  }
  __syncthreads();
  jitops::await_previous_kernel();
  const int warp = warp_index();
  if (warp < 4) {
    shrink_registers<kIsNarrow ? 32 : 40>();
    if (warp == 0)
      Producer(plan, shared).run();
    else if (plan.problem.queries.offsets && !plan.schedule.taken)
      fill_padding(plan, warp - 1);
  } else {
    grow_registers<kIsNarrow ? 160 : 232>();
    Consumer<Job>({plan, shared.terms()}, shared, warp - 4).run();
  }
}

extern "C" __global__ void attention_reset(uint32_t* taken) {
  jitops::await_previous_kernel();
  *taken = 0;
}

}  // namespace attention::forward
