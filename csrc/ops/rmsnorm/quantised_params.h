// What the host passes to the kernels that normalise and quantise.
#pragma once

#include "../quant/target.h"
#include "params.h"

struct QuantisedParams {
  NormParams norm;  // its `out` is optional
  quant::Target target;
  const float* given_scale;  // or null. With it, the target has only codes.
  bool rounds_first;         // to the rows' type, before a given scale applies
};
