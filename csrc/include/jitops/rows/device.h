// The device's side of a row-wise kernel. A block's x axis runs along a row, and its y axis over rows.
#pragma once

#include <jitops/gpu.h>

#include <jitops/rows/guarded.h>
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
  static constexpr int kCount = Count, kWidth = Width, kPiece = Width;
  template <class Element>
  using Stored = jitops::Packed<Element, Width>;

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

  template <class Element>
  JITOPS_DEVICE auto read(Span<const Element, Width> span, int i) const {
    return span.read(column[i]);
  }

  // Does nothing for a vector past the row's end.
  template <class Element>
  JITOPS_DEVICE void write(Span<Element, Width> span, int i, jitops::Vector<float, Width> values) const {
    if (valid[i]) span.write(column[i], values);
  }
};

// Stands in for a Share where rows are contiguous, but their widths or addresses allow only accesses of
// `Piece` elements. A team of neighbouring lanes has the columns that it would have in a Share, and deals
// them out a piece at a time, so that each of its accesses is contiguous. What lies past the row's end is not
// touched, and reads as 0. Which thread has a column does not depend on the row's address, so sums do not.
//
// Teams are as wide as the block, up to 32. `AnyTeam` lets the kernel choose, for two more instructions an
// access.
template <int Count, int Piece, bool AnyTeam = false>
struct Pieces {
  static_assert(Piece == 1 || Piece == 2);
  static constexpr int kCount = Count, kWidth = kGatheredWidth, kPiece = Piece;
  template <class Element>
  using Stored = jitops::Vector<jitops::Packed<Element, Piece>, kWidth / Piece>;

  uint32_t column[Count];  // of a vector's first piece
  bool valid[Count];       // whether the row has that piece

  // The block is from rows::block_for_pieces. `team` is a power of two that divides blockDim.x.
  JITOPS_DEVICE explicit Pieces(const Row& row, uint32_t tile = 0, uint32_t team = widest_team())
      : step_(AnyTeam || team < kWidestTeam ? team * Piece : kWidestTeam * kWidth / 2) {
    const uint32_t member = threadIdx.x & (team - 1);
    JITOPS_UNROLL
    for (int i = 0; i < Count; ++i) {
      column[i] = ((tile * Count + i) * blockDim.x + threadIdx.x - member) * kWidth + member * Piece;
      left_[i] = int(uint32_t(row.width) - column[i]);
      valid[i] = left_[i] > 0;
    }
  }

  static JITOPS_DEVICE uint32_t widest_team() { return blockDim.x < kWidestTeam ? blockDim.x : kWidestTeam; }

  template <class Element>
  JITOPS_DEVICE auto read(Span<const Element, Piece> span) const {
    jitops::Vector<Stored<Element>, Count> held;
    JITOPS_UNROLL
    for (int i = 0; i < Count; ++i) held[i] = read(span, i);
    return held;
  }

  template <class Element>
  JITOPS_DEVICE auto read(Span<const Element, Piece> span, int i) const {
    Stored<Element> pieces;
    JITOPS_UNROLL
    for (int j = 0; j < kWidth / Piece; ++j)
      pieces[j] = detail::load_before<Piece>(span.data + column[i] + base(j), offset(j), left_[i] - base(j),
                                             span.data);
    return pieces;
  }

  template <class Element>
  JITOPS_DEVICE void write(Span<Element, Piece> span, int i, jitops::Vector<float, kWidth> values) const {
    JITOPS_UNROLL
    for (int j = 0; j < kWidth / Piece; ++j) {
      jitops::Vector<float, Piece> piece;
      JITOPS_UNROLL
      for (int k = 0; k < Piece; ++k) piece[k] = values[j * Piece + k];
      detail::store_before(span.data + column[i] + base(j), offset(j), left_[i] - base(j),
                           jitops::from_float<Element>(piece));
    }
  }

 private:
  static constexpr int kWidestTeam = 32, kHalf = kWidth / Piece / 2;

  // A piece lies at their sum. Unless AnyTeam, offsets are constants, which cost nothing, from two bases.
  // Those are half a vector apart for a team of 32, and interleave for one of 16. Smaller teams have only
  // their bases.
  JITOPS_DEVICE int base(int piece) const { return AnyTeam ? 0 : piece / kHalf * step_; }
  JITOPS_DEVICE int offset(int piece) const {
    return AnyTeam ? piece * step_ : piece % kHalf * kWidestTeam * Piece;
  }

  int step_;
  int left_[Count];  // columns from a vector's first to the row's end
};

}  // namespace jitops::rows

namespace jitops {

// Of what rows::Pieces has read.
template <class Type, int Piece, int Count>
JITOPS_DEVICE Vector<float, Piece * Count> to_float(Vector<Packed<Type, Piece>, Count> pieces) {
  Vector<float, Piece * Count> wide;
  JITOPS_UNROLL
  for (int i = 0; i < Piece * Count; ++i) wide[i] = detail::widen(pieces[i / Piece], i % Piece);
  return wide;
}

}  // namespace jitops
