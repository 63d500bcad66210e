// What activation's host code passes to its kernels.
#pragma once

#include <jitops/rows/layout.h>
#include "kinds.h"

namespace rows = jitops::rows;

using Element = jitops::DTYPE;
using Result = jitops::RESULT;

inline constexpr int kWidest = 16 / sizeof(Element);
// Of each input, what a thread holds.
inline constexpr int kTileVectors = 2, kTileVectorsInPieces = 1;

struct Inputs {
  rows::View<const Element> gate, up;
  rows::Extent extent;
  uint32_t tiles;  // blocks along a row
  float limit;     // infinite for none
  int kind;
};

struct ForwardParams {
  Inputs inputs;
  rows::View<Result> out;
};

struct BackwardParams {
  Inputs inputs;
  rows::View<const Element> grad_out;
  rows::View<Element> grad_gate, grad_up;
};
