// Decodes with tiles of a few rows.
#include "decode_schedule.h"
#include "decode_tiling.h"

#if defined(ATTENTION_DECODES_ON_MMA)
#include "mma/attend.h"
#else
#include "portable/attend.h"
#endif

namespace attention::paged {

extern "C" __global__ void __launch_bounds__(DecodeTiling::kThreads, portable::kOccupancy<DecodeTiling>)
    decode(Plan plan) {
  DecodeSchedule<DecodeTiling> schedule(plan);
  for (Piece piece; schedule.next(piece);) {
#if defined(ATTENTION_DECODES_ON_MMA)
    mma::attend(plan, piece);
#else
    portable::Attender<DecodeTiling>(plan, piece).run();
#endif
  }
}

}  // namespace attention::paged
