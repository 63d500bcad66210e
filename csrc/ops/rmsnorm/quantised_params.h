// What the host passes to the kernels that normalise and quantise.
#pragma once

#include "../quant/target.h"
#include "params.h"

struct QuantisedParams {
  NormParams norm;  // its `out` is optional
  quant::Target target;
};
