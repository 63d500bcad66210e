// Attends with the sequences that have too many rows to decode.
#include "../prefill_schedule.h"
#include "attend.h"

namespace attention::paged::portable {

using T = Tiling<true>;

extern "C" __global__ void __launch_bounds__(T::kThreads, T::kResident) prefill(Plan plan) {
  jitops::await_previous_kernel();
  auto claim = [&] {
    int& claimed = *shared_at<int>(T::kClaimAt);
    __syncthreads();
    if (threadIdx.x == 0) claimed = atomicAdd(plan.claimed, 1u);
    __syncthreads();
    return claimed;
  };
  PrefillSchedule<T> schedule(plan, threadIdx.x == 0);
  for (Piece piece; schedule.next(piece, claim);) Attender<T>(plan, piece).run();
}

}  // namespace attention::paged::portable
