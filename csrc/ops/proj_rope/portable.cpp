// The export of the epilogue alone.
#include "arguments.h"

namespace {

using namespace proj_rope;

// The last two arguments shaped the outputs and chose this library.
void epilogue(MutTensor row_codes, MutTensor row_scales, MutTensor column_codes, MutTensor column_scales,
              MutTensor post_rope, Tensor post_gemm, Tensor cos, Tensor sin, bool, int) {
  static jitops::Kernel<const bfloat16*, Epilogue> kernel("portable", "rope_mxfp8");
  const Epilogue p = epilogue_of(row_codes, row_scales, column_codes, column_scales, post_rope, cos, sin);
  const int64_t blocks = p.tokens / kTokensPerWave * rows::ceil_div(p.heads, kHeadsPerBlock) * kStripsPerHead;
  kernel({blocks, {JITOPS_WAVE_SIZE, kHeadsPerBlock}, 0, true},
         aligned<bfloat16>("post_gemm", post_gemm, {p.tokens, p.heads, kHeadDim}), p);
}
JITOPS_EXPORT(epilogue);

}  // namespace
