// The changes to the scores that a variant is compiled for, and what its kernels are told of them.
#pragma once

#include <jitops/sm90/tensor_map.h>

#include "../params.h"
#include "soft_cap.h"

// The plain variants leave these macros out.
#if !defined(SOFT_CAP)
#define SOFT_CAP 0
#define BIAS 0
#define ALIBI 0
#define DROPOUT 0
#endif

namespace sm90 = jitops::sm90;

namespace attention {

inline constexpr bool kHasSoftCap = SOFT_CAP, kHasBias = BIAS, kHasAlibi = ALIBI, kHasDropout = DROPOUT;
// If not, the last factor of a score costs nothing in its exponent's multiply-add.
inline constexpr bool kAddsToScores = kHasBias || kHasAlibi;
inline constexpr bool kHasChanges = kHasSoftCap || kAddsToScores || kHasDropout;

inline constexpr int kBiasRows = 64, kSurveyKeys = 128;

// A bias is "by key" if all queries have the same, and else "by pair". The latter comes in tiles.
struct Changes {
  sm90::RowsMap<kBiasRows> pair_bias;
  Extras extras;
  bool by_pair;
  Rows<const uint8_t> spoilt_keys;  // by pair: see bias.cu
  TanhSeries series;
  float factor;   // from the squashed value, or else from the dot product, to a score
  float unit;     // what a score of 1 stands for, once changed
  float rescale;  // of the probabilities that dropout keeps
};

}  // namespace attention
