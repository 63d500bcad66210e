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

template <class Type>
JITOPS_DEVICE Type* shared_at(int offset) {
  return reinterpret_cast<Type*>(jitops::dynamic_shared<char>() + offset);
}

// A step's rows in shared memory.
template <int Width>
struct StagedRows {
  static constexpr int kStride = Width + kPadding;
  Staged* data;

  JITOPS_DEVICE Staged* at(int row, int column) const { return data + row * kStride + column; }
};

// Floats that a team's lanes have between them: each lane, some columns of some rows.
template <int LaneRows, int LaneColumns>
struct LaneTile {
  static constexpr int kLaneRows = LaneRows, kLaneColumns = LaneColumns;
  float values[LaneRows][LaneColumns];

  JITOPS_DEVICE float& operator()(int r, int c) { return values[r][c]; }
  JITOPS_DEVICE float operator()(int r, int c) const { return values[r][c]; }

  // Calls visit(value, r, c) for each of this lane's values.
  template <class Visit>
  JITOPS_DEVICE void each(Visit visit) {
    JITOPS_UNROLL
    for (int r = 0; r < LaneRows; ++r) {
      JITOPS_UNROLL
      for (int c = 0; c < LaneColumns; ++c) visit(values[r][c], r, c);
    }
  }
};

// Calls visit(i) for each i below Count, unrolled so that arrays indexed by it stay in registers.
template <int Count, class Visit>
JITOPS_DEVICE void repeat(Visit visit) {
  JITOPS_UNROLL
  for (int i = 0; i < Count; ++i) visit(i);
}

// Shares the chunks of Rows x Width features among Threads threads, each 8 of which take 128 adjacent bytes.
template <int Rows, int Width, int Threads>
struct ChunkShare {
  static constexpr int kRows = Rows, kRowsAtOnce = Threads / 8, kAcross = Width / 64;
  static constexpr int kCount = Rows / kRowsAtOnce * kAcross;
  static_assert(Rows % kRowsAtOnce == 0 && Width % 64 == 0);

  static JITOPS_DEVICE int row(int i) { return threadIdx.x % Threads / 8 + i / kAcross * kRowsAtOnce; }
  static JITOPS_DEVICE int column(int i) { return threadIdx.x % 8 * kChunkWidth + i % kAcross * 64; }
};

// A thread's way down a matrix, through its share of one ChunkShare after another.
template <class Share>
class Cursor {
 public:
  Cursor() = default;
  JITOPS_DEVICE explicit Cursor(const Input& from)
      : address_(from.at(Share::row(0), Share::column(0))),
        hop_(Share::kRowsAtOnce * from.stride),
        rows_(from.rows - Share::row(0)),
        width_(from.width - Share::column(0)) {}

  // Calls visit(address, exists) for chunk i of the share. The chunks must come in order.
  template <class Visit>
  JITOPS_DEVICE void take(int i, Visit visit) {
    const int column = i % Share::kAcross * 64;
    visit(address_ + column, rows_ > i / Share::kAcross * Share::kRowsAtOnce && column < width_);
    if ((i + 1) % Share::kAcross == 0) address_ += hop_;
    if (i + 1 == Share::kCount) rows_ -= Share::kRows;
#if defined(JITOPS_CUDA)
    asm("" : "+l"(address_));  // or nvcc multiplies out each address anew
#endif
  }

 private:
  const Element* address_;
  int64_t hop_;
  int rows_, width_;
};

// A TotalsCopy for archs that cannot copy straight to shared memory.
class TotalsThroughRegisters {
 public:
  JITOPS_DEVICE void start(RowTotals*, const RowTotals* from, bool exists) {
    totals_ = exists ? *from : RowTotals{};
  }
  JITOPS_DEVICE void finish(RowTotals* to) const { *to = totals_; }

 private:
  RowTotals totals_;
};

}  // namespace attention::portable
