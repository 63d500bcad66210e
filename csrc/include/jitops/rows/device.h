// The device's side of a row-wise kernel. A block's x axis runs along a row, and its y axis over rows.
#pragma once

#include <jitops/gpu.h>

#include <jitops/rows/layout.h>

// Defines a code object's kernel, for blocks from rows::block_for, that passes its parameters to a function.
#define JITOPS_ROW_KERNEL(name, Params, ...) \
  extern "C" __global__ void __launch_bounds__(1024) name(Params p) { __VA_ARGS__(p); }

namespace jitops::rows {

// One tensor's row, accessed `Width` columns at a time. More than one needs rows::is_vectorised.
template <class Element, int Width>
struct Span {
  Element* data;
  int64_t stride;

  JITOPS_DEVICE auto read(int64_t column) const { return jitops::load<Width>(at(column)); }
  JITOPS_DEVICE void write(int64_t column, jitops::Vector<float, Width> values) const {
    jitops::store(at(column), jitops::from_float<Element>(values));
  }
  JITOPS_DEVICE Element* at(int64_t column) const { return data + (Width == 1 ? column * stride : column); }
};

// This thread's row. The last block's spare threads, which reductions need, read the last row and have no
// width.
struct Row {
  uint32_t index;
  int64_t width;

  JITOPS_DEVICE explicit Row(Extent extent, uint32_t block = blockIdx.x)
      : index(block * blockDim.y + threadIdx.y), width(extent.width) {
    if (index >= extent.count) index = extent.count - 1, width = 0;
  }

  template <int Width, class Element>
  JITOPS_DEVICE Span<Element, Width> of(const View<Element>& view) const {
    return {view.data + index * view.x_stride + blockIdx.y * view.y_stride + blockIdx.z * view.z_stride,
            view.column_stride};
  }
};

// The `Count` vectors of a row, or of one block-sized tile of it, that this thread keeps in registers. One
// that lies past the row's end is read from its start instead: a branch around a load would keep it from
// being issued with the others.
template <int Count, int Width>
struct Share {
  uint32_t column[Count];
  bool valid[Count];

  JITOPS_DEVICE explicit Share(const Row& row, uint32_t tile = 0) {
    JITOPS_UNROLL
    for (int i = 0; i < Count; ++i) {
      uint32_t first = ((tile * Count + i) * blockDim.x + threadIdx.x) * Width;
      valid[i] = first < uint32_t(row.width);
      column[i] = valid[i] ? first : 0;
    }
  }

  template <class Element>
  JITOPS_DEVICE auto read(Span<const Element, Width> span) const {
    jitops::Vector<jitops::Packed<Element, Width>, Count> held;
    JITOPS_UNROLL
    for (int i = 0; i < Count; ++i) held[i] = span.read(column[i]);
    return held;
  }
};

}  // namespace jitops::rows
