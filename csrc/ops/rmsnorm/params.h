// What rmsnorm's host code passes to its kernels.
#pragma once

#include <jitops/rows/layout.h>

namespace rows = jitops::rows;

using Element = jitops::DTYPE;
#if defined(WEIGHT)
using Weight = jitops::WEIGHT;
#else
using Weight = Element;
#endif

inline constexpr int kWidest = 16 / sizeof(Element);

// The vectors that a thread holds of a row in pieces: sixteen loads' worth, or what fits beside a residual.
constexpr int held_in_pieces(int piece, bool adds) { return adds ? 2 : 2 * piece; }

// Short rows have teams just wide enough for this many vectors, so that a warp has several rows in flight.
inline constexpr int kShortWidth = 512, kHeldOfShortRows = 2;

inline constexpr int kLongRowThreads = 512;  // for a row in pieces that a block cannot hold

struct NormParams {
  rows::View<const Element> input, residual_in;
  rows::View<Element> out, residual_out;
  const Weight* weight;
  int64_t weight_stride;
  rows::Extent extent;
  float epsilon;
  float inverse_width;
  float weight_offset;   // 1 for Gemma
  bool model_sensitive;  // rounds where an eager model of the rows' dtype would
};

// The kernel that adds the weight gradient's partial sums: a block takes 32 columns, 4 to a thread. Rows of
// partial sums are padded to whole threads.
inline constexpr int kSummedWidth = 4, kSummingThreads = 8, kMaxSummingRows = 128;

// The backward kernels that hold rows in registers: their largest block, and the elements of a thread.
inline constexpr int kBackwardThreads = 512, kBackwardHeld = 16, kBackwardHeldWide = 32;

struct BackwardParams {
  rows::View<const Element> grad_out, input;
  rows::View<Element> grad_input;
  const Weight* weight;
  int64_t weight_stride;
  int64_t row_count, width;
  float* partials;  // a row for each y of each block
  int64_t partial_stride;
  float epsilon;
  bool model_sensitive;
};

struct WeightGradientParams {
  const float* partials;
  int64_t partial_count, partial_stride;
  Weight* grad_weight;
  int64_t width;
};
