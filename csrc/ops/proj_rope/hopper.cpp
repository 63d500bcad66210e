// The export of the fused kernel.
#include "arguments.h"
#include "hopper_params.h"

namespace {

using namespace proj_rope;
using rows::ceil_div;
using sm90::kWarpRows;

// Of x. Each half of an H100's L2 keeps a copy, beside the weights and results that stream through.
constexpr int64_t kPanelBytes = 12 << 20;

sm90::TensorMap map_of_x(Tensor x, int64_t tokens, int64_t depth) {
  return sm90::encode_map(aligned<bfloat16>("x", x, {tokens, depth}),
                          {{depth, 1, kStageDepth},
                           {kWarpRows, depth, kWarpRows},
                           {tokens / mxfp8::kBlock, mxfp8::kBlock * depth, kWarpsPerWorker},
                           {kFragments, kWarpRows * depth, kFragments}});
}

// A box is one block's share of a stage's rows.
sm90::TensorMap map_of_w(Tensor w, int64_t rows, int64_t columns, int stage_rows) {
  return sm90::encode_map(aligned<bfloat16>("w", w, {rows, columns}),
                          {{columns, 1, sm90::kPanelColumns}, {rows, columns, stage_rows / kClusterBlocks}});
}

// The last two arguments shaped the outputs and chose this library.
void project(MutTensor row_codes, MutTensor row_scales, MutTensor column_codes, MutTensor column_scales,
             MutTensor post_gemm, MutTensor post_rope, Tensor x, Tensor w, Tensor cos, Tensor sin,
             bool w_out_in, bool, int) {
  static jitops::Kernel<Projection> out_in("hopper", "project_out_in"), in_out("hopper", "project_in_out");
  Projection p;
  p.epilogue = epilogue_of(row_codes, row_scales, column_codes, column_scales, post_rope, cos, sin);
  const int64_t tokens = p.epilogue.tokens, heads = p.epilogue.heads, depth = x.size(1);
  JITOPS_CHECK(depth > 0 && depth % 8 == 0 && depth <= INT32_MAX / 2,
               "K must be a positive multiple of 8 below 2^30, and is ", depth);
  if (tokens == 0 || heads == 0) return;
  p.post_gemm = intermediate<bfloat16>("post_gemm", post_gemm, tokens, heads);
  p.x = map_of_x(x, tokens, depth);
  p.w = w_out_in ? map_of_w(w, heads * kHeadDim, depth, kHeadDim)
                 : map_of_w(w, depth, heads * kHeadDim, kStageDepth);
  p.stages_per_tile = ceil_div(depth, kStageDepth);

  constexpr int kBandTokens = kClusterBlocks * kTileTokens;
  p.bands = ceil_div(tokens, kBandTokens);
  // However long the rows, the clusters that run together should share both factors.
  constexpr int64_t kLeastBandsPerPanel = 8;
  const int64_t fitting = kPanelBytes / (kBandTokens * depth * int64_t(sizeof(bfloat16)));
  p.bands_per_panel =
      ceil_div(p.bands, ceil_div(p.bands, fitting > kLeastBandsPerPanel ? fitting : kLeastBandsPerPanel));

  const int64_t clusters = rows::smaller(p.bands * heads, jitops::multiprocessors() / kClusterBlocks);
  (w_out_in ? out_in : in_out)({clusters * kClusterBlocks, kThreads, kSharedBytes, true}, p);
}
JITOPS_EXPORT(project);

}  // namespace
