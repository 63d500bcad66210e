// Attends with the sequences that have too many rows to decode.
#include "../listed.h"
#include "attend.h"

namespace attention::paged::portable {

using T = Tiling<true>;

extern "C" __global__ void __launch_bounds__(T::kThreads, kOccupancy<T>) prefill(Plan plan) {
  jitops::await_previous_kernel();
  uint32_t& next = *shared_at<uint32_t>(T::kClaimAt);
  for (int place = blockIdx.x; place < plan.list.counts->listed; place = next) {
    const Piece piece = plan.list.pieces[place].piece;
    Attender<T>(plan, piece).run();
    if (threadIdx.x == 0) next = atomicAdd(&plan.list.counts->claimed, 1u);
    __syncthreads();
  }
}

}  // namespace attention::paged::portable
