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
  uint32_t* counter;  // zeroed if present, which saves a launch
  Sinks sinks;        // for the rows that are filled, but in a sequence
};

// Of queries, then of keys.
struct ShorteningParams {
  Sequences sequences[2];
  int longest[2];
  int32_t* offsets[2];
  int batch;
};

inline constexpr int kSumThreads = 256;

// A thread sums eight features.
struct SummedTensor {
  const Element* parts;  // [batch, row, key head, part, feature], contiguous
  Rows<Element> sums;
  uint32_t groups;   // of eight features, in a head
  uint32_t threads;  // in all
};

// A grid has a row of blocks for grad_k, and one for grad_v.
struct SumParams {
  SummedTensor tensors[2];
  uint32_t rows, key_heads;
  int parts;
  bool aligned;  // of the sums
};

}  // namespace attention
