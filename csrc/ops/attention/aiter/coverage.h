// The sizes and strides that AITER's objects can address.
#pragma once

#include "../kind.h"

namespace attention::aiter {

// The objects' offsets have 32 bits and run some tiles past a tensor's end, and they multiply a row's stride
// in 24 bits. These limits are in elements.
inline constexpr int64_t kLargestExtent = 1 << 30, kOverrunRows = 1024, kLargestRowStride = 1 << 19;
inline constexpr int kLargestGrid = 65535, kSmallestTile = 128;

// The objects bound a head by its rows times their stride, less its offset along the axes with no larger
// stride. So even a single row needs a stride, and one that spans those axes.
template <class Type>
int64_t least_row_stride(const Problem& p, Rows<Type> rows, int heads, int width) {
  const int64_t strides[] = {rows.head_stride, rows.batch_stride}, sizes[] = {heads, p.batch};
  const int smaller = strides[1] < strides[0];
  int64_t least = width;
  for (int i = 0; i < 2; ++i)
    if (const int axis = i ^ smaller; strides[axis] <= least || strides[axis] <= rows.row_stride)
      least += (sizes[axis] - 1) * strides[axis];
  return least;
}

template <class Type>
void decline_unless_addressable(const Problem& p, const char* name, Rows<Type> rows,
                                const Sequences& sequences, int heads, int width) {
  const int64_t least = least_row_stride(p, rows, heads, width);
  const int64_t stride = sequences.rows > 1 ? rows.row_stride : least;
  const int64_t last_head = (p.batch - 1) * rows.batch_stride + (heads - 1) * rows.head_stride;
  JITOPS_DECLINE_UNLESS(least <= stride && stride <= kLargestRowStride &&
                            (sequences.rows + kOverrunRows) * stride + last_head <= kLargestExtent,
                        "AITER's assembly cannot address ", name);
}

// No fewer than the slots of a Plan for this side.
constexpr int64_t most_pieces(const Problem& p, const Sequences& side) {
  return side.starts ? tile_count(side, p.batch, kSmallestTile) : p.batch;
}

constexpr int64_t plan_words(const Problem& p, const Sequences& side) {
  return 4 * (most_pieces(p, side) + 1);
}

}  // namespace attention::aiter
