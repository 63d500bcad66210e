// What the quantiser and its inverse pass to their kernels.
#pragma once

#include "blocks.h"

namespace mxfp8 {

using Element = jitops::DTYPE;

inline constexpr int kThreads = 128;
inline constexpr int kRunsPerThread = 4;  // of blocks that lie along the last dimension

// The values and codes are [slabs, kBlock, width], and the scales [slabs, width].
struct Params {
  Element* values;
  Code* codes;
  uint8_t* scales;
  int64_t slabs, width;
};

}  // namespace mxfp8
