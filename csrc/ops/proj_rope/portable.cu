// The epilogue as a kernel of its own, after a product that is already in memory.
#include "epilogue.h"

using namespace proj_rope;

extern "C" __global__ void __launch_bounds__(JITOPS_WAVE_SIZE* kHeadsPerBlock)
    rope_mxfp8(const bfloat16* product, Epilogue p) {
  jitops::await_previous_kernel();
  const uint32_t head_groups = (p.heads + kHeadsPerBlock - 1) / kHeadsPerBlock;
  const uint32_t group = blockIdx.x / kStripsPerHead;
  const Strip strip{group / head_groups * kTokensPerWave + threadIdx.x / mxfp8::kTeam * kBlock,
                    group % head_groups * kHeadsPerBlock + threadIdx.y, int(blockIdx.x % kStripsPerHead)};
  if (strip.head >= p.heads) return;

  Patch patch;
  if (strip.is_rotated()) {
    JITOPS_UNROLL
    for (int i = 0; i < kRun; ++i) {
      const int64_t at = strip.start_of_run(i, p.heads) - strip.seat.column() + strip.column_of_pairs();
      patch[i] = rotate(p, strip, i, jitops::load<2 * kRun>(product + at));
    }
  } else {
    JITOPS_UNROLL
    for (int i = 0; i < kRun; ++i)
      patch[i] = jitops::to_float(jitops::load<kRun>(product + strip.start_of_run(i, p.heads)));
  }
  write_outputs(p, strip, patch);
}
