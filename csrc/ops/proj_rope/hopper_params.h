// What the Hopper kernel is told, and how it divides the product.
#pragma once

#include <jitops/sm90/tensor_map.h>
#include "params.h"

namespace sm90 = jitops::sm90;

namespace proj_rope {

// A tile is one head of this many tokens. The blocks of a cluster take the same head, and share its weights.
inline constexpr int kTileTokens = kTokenMultiple;
inline constexpr int kClusterBlocks = 2;
inline constexpr int kStageDepth = sm90::kPanelColumns;
inline constexpr int kStages = 5;

// Warpgroups that multiply. One more loads.
inline constexpr int kWorkers = 2;
inline constexpr int kThreads = (kWorkers + 1) * sm90::kWarpgroupThreads;
inline constexpr int kWarpsPerWorker = sm90::kWarpgroupRows / sm90::kWarpRows;
inline constexpr int kFragments = kTileTokens / sm90::kWarpgroupRows;
inline constexpr int kSharedBytes = 217 * 1024;

struct Projection {
  // x's map deals the rows out so that a warp's fragments together hold a whole block of tokens.
  sm90::TensorMap x, w;
  Epilogue epilogue;
  jitops::bfloat16* post_gemm;  // null unless wanted
  uint32_t stages_per_tile;
  // A cluster's tokens are a band. A panel of bands stays in L2 while all the heads pass over it.
  uint32_t bands, bands_per_panel;
};

}  // namespace proj_rope
