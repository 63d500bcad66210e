// How a row-wise kernel finds its rows in tensors of any strides. Shared by host and device code.
#pragma once

#include <jitops/dtype.h>

namespace jitops::rows {

// Strides are in elements. A grid's x axis covers several rows a block, its y and z axes one.
template <class Element>
struct View {
  Element* data;  // null for an absent tensor
  int64_t x_stride, y_stride, z_stride;
  int64_t column_stride;
};

struct Extent {
  uint32_t count;  // of rows along the grid's x axis
  int64_t width;
};

// The elements of one of the vectors that rows::Pieces gathers.
inline constexpr int kGatheredWidth = 8;

}  // namespace jitops::rows
