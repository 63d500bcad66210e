// What rmsnorm's host code passes to its kernels.
#pragma once

#include "../common/rows.h"

using Element = jitops::DTYPE;

struct NormParams {
  rows::View<const Element> input, residual_in;
  rows::View<Element> out, residual_out;
  const Element* weight;
  int64_t weight_stride;
  rows::Extent extent;
  float epsilon;
  float inverse_width;
  float weight_offset;   // 1 for Gemma
  bool model_sensitive;  // rounds where an eager model in this dtype would
};
