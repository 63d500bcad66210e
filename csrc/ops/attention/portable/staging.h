// Rows in shared memory, and how threads share the work of bringing them there.
#pragma once

#include "matrix.h"

namespace attention::portable {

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
