// What the kernels that surround attention's own are told.
#pragma once

#include "params.h"

namespace attention {

inline constexpr int kPaddingThreads = 256, kPaddingRows = 64;  // of a block's step

struct PaddedTensor {
  Sequences sequences;
  Rows<Element> rows;
  Rows<float> lse;  // may be absent
  int heads, width;
};

// A grid has a row of blocks for each tensor.
struct PaddingParams {
  PaddedTensor tensors[3];
  int batch;
  bool everything;  // whether all rows count as padding
  bool aligned;
};

// Of queries, then of keys.
struct ShorteningParams {
  Sequences sequences[2];
  int longest[2];
  int32_t* offsets[2];
  int batch;
};

}  // namespace attention
