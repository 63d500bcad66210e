// Matrices in global memory.
#pragma once

#include <jitops/gpu.h>

namespace jitops::tiles {

// Eight elements, the unit in which rows move.
inline constexpr int kChunkWidth = 8;
template <class Element>
using Chunk = Packed<Element, kChunkWidth>;

// Past its rows and its width, a matrix reads as zeros and ignores writes. Where it moves in chunks, its
// width must be a multiple of theirs.
template <class Type>
struct Matrix {
  Type* data;
  int64_t stride;  // between rows, in elements
  int rows, width;

  JITOPS_DEVICE Matrix from_row(int row) const { return {at(row, 0), stride, rows - row, width}; }
  JITOPS_DEVICE Matrix from_column(int column) const { return {at(0, column), stride, rows, width - column}; }
  JITOPS_DEVICE Matrix up_to_row(int end) const { return {data, stride, end, width}; }
  JITOPS_DEVICE Type* at(int row, int column) const { return data + row * stride + column; }
  JITOPS_DEVICE bool has(int row, int column) const { return row < rows && column < width; }
};

// Here and elsewhere, `Aligned` is the caller's promise that every row starts at a multiple of 16 bytes.
template <bool Aligned, class Element>
JITOPS_DEVICE Chunk<Element> read_chunk(const Element* address, bool exists) {
  if (!exists) return {};
  if (Aligned) return load<kChunkWidth>(address);
  return bit_cast<Chunk<Element>>(*reinterpret_cast<const Vector<Element, kChunkWidth>*>(address));
}

template <bool Aligned, class Element>
JITOPS_DEVICE Chunk<Element> read_chunk(const Matrix<const Element>& from, int row, int column) {
  return read_chunk<Aligned>(from.at(row, column), from.has(row, column));
}

// Rows that lie anywhere: read(row, column) gives the chunk that starts there.
template <class Read>
struct Gathered {
  Read read;
};
template <class Read>
JITOPS_DEVICE Gathered<Read> gathered(Read read) {
  return {read};
}

template <bool Aligned, class Element, int Width>
JITOPS_DEVICE void write_run(const Matrix<Element>& to, int row, int column, Packed<Element, Width> run) {
  using Unaligned = Vector<Element, Width>;
  if (!to.has(row, column)) return;
  if (Aligned) return store(to.at(row, column), run);
  *reinterpret_cast<Unaligned*>(to.at(row, column)) = bit_cast<Unaligned>(run);
}

}  // namespace jitops::tiles
