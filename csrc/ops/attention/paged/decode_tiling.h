// Which kernel decodes a few rows on this arch.
#pragma once

#include "portable/tiling.h"

#if defined(JITOPS_TILES_MMA) && HEAD_QK <= 256
#define ATTENTION_DECODES_ON_MMA 1
#include "mma/tiling.h"
#endif

namespace attention::paged {

#if defined(ATTENTION_DECODES_ON_MMA)
using DecodeTiling = mma::Tiling;
#else
using DecodeTiling = portable::Tiling<false>;
#endif

}  // namespace attention::paged
