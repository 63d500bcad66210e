// Decodes with tiles of many rows, as latent attention's many heads make.
#include "../decode_schedule.h"
#include "attend.h"

namespace attention::paged::portable {

using T = Tiling<true>;

extern "C" __global__ void __launch_bounds__(T::kThreads, kOccupancy<T>) wide_decode(Plan plan) {
  DecodeSchedule<T> schedule(plan);
  for (Piece piece; schedule.next(piece);) Attender<T>(plan, piece).run();
}

}  // namespace attention::paged::portable
