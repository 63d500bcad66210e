// One head of one sequence in global memory.
#pragma once

#include <jitops/gpu.h>

#include "tiling.h"

namespace attention::portable {

inline constexpr bool kIsBfloat = jitops::dtype_of<Element> == jitops::dtype_of<jitops::bfloat16>;

// Eight features, the unit in which rows move.
inline constexpr int kChunkWidth = 8;
using Chunk = jitops::Packed<Element, kChunkWidth>;

// Past its rows and its width, a matrix reads as zeros and ignores writes.
template <class Type>
struct Matrix {
  Type* data;
  int64_t stride;
  int rows, width;

  JITOPS_DEVICE Matrix from_row(int row) const { return {at(row, 0), stride, rows - row, width}; }
  JITOPS_DEVICE Matrix up_to_row(int end) const { return {data, stride, end, width}; }
  JITOPS_DEVICE Type* at(int row, int column) const { return data + row * stride + column; }
  JITOPS_DEVICE bool has(int row, int column) const { return row < rows && column < width; }
};
using Input = Matrix<const Element>;
using Output = Matrix<Element>;

template <bool Aligned>
JITOPS_DEVICE Chunk read_chunk(const Element* address, bool exists) {
  if (!exists) return {};
  if (Aligned) return jitops::load<kChunkWidth>(address);
  return jitops::bit_cast<Chunk>(*reinterpret_cast<const jitops::Vector<Element, kChunkWidth>*>(address));
}

template <bool Aligned>
JITOPS_DEVICE Chunk read_chunk(const Input& from, int row, int column) {
  return read_chunk<Aligned>(from.at(row, column), from.has(row, column));
}

template <bool Aligned, int Width>
JITOPS_DEVICE void write_run(const Output& to, int row, int column, jitops::Packed<Element, Width> run) {
  using Unaligned = jitops::Vector<Element, Width>;
  if (!to.has(row, column)) return;
  if (Aligned) return jitops::store(to.at(row, column), run);
  *reinterpret_cast<Unaligned*>(to.at(row, column)) = jitops::bit_cast<Unaligned>(run);
}

}  // namespace attention::portable
