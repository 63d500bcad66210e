// What quant's host code passes to its kernels.
#pragma once

#include "../activation/kinds.h"
#include "target.h"

using Element = jitops::DTYPE;

// The vectors that a thread of the tiled kernels holds.
inline constexpr int kTileVectors = 2;

// The same for rows in pieces: of a row that a block holds whole, and of a tile of groups.
constexpr int held_in_pieces(int piece) { return 2 * piece; }
constexpr int tile_in_pieces(bool activates) { return activates ? 1 : 2; }

struct DynamicParams {
  rows::View<const Element> input;  // with an activation, its rows are twice as wide as the extent's
  quant::Target target;
  rows::Extent extent;
  uint32_t tiles;  // blocks along a row
  int activation;
  const float* amax_ceiling;  // or null
  // If `row_limit` is given, a row is skipped unless its scale lies within *row_limit * scales_per_limit of
  // `first_scale`. That finds its number however its dimensions lie on the grid.
  const int32_t* row_limit;
  int64_t scales_per_limit;
  const float* first_scale;
};

struct PerTensorParams {
  rows::View<const Element> input;
  rows::View<quant::Code> codes;
  rows::Extent extent;
  uint32_t tiles;
  float* scale;
};
