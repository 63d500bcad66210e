// What the epilogue is told, on either path.
#pragma once

#include "mxfp8/blocks.h"

namespace proj_rope {

inline constexpr int kHeadDim = 192;
inline constexpr int kRotated = 64;  // a head's last features
inline constexpr int kTokenMultiple = 128;

// The rotated features are a head's last strip.
inline constexpr int kStripsPerHead = kHeadDim / mxfp8::kStripWidth;
static_assert(kRotated == mxfp8::kStripWidth);

struct Epilogue {
  mxfp8::Code *row_codes, *column_codes;
  uint8_t *row_scales, *column_scales;
  float* post_rope;  // null unless wanted
  const jitops::bfloat16 *cos, *sin;
  uint32_t tokens, heads;
};

// The portable kernel's waves take a head each, and share the tables' rows through the cache.
inline constexpr int kHeadsPerBlock = 4;
inline constexpr int kTokensPerWave = JITOPS_WAVE_SIZE / mxfp8::kTeam * mxfp8::kBlock;

}  // namespace proj_rope
