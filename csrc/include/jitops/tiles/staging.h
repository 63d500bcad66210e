// Rows in shared memory, and how threads share the work of bringing them there.
#pragma once

#include <jitops/tiles/matrix.h>
#include <jitops/tiles/sizes.h>

namespace jitops::tiles {

// The place `offset` bytes into the block's dynamic shared memory.
template <class Type = char>
JITOPS_DEVICE Type* shared_at(int offset) {
  return reinterpret_cast<Type*>(dynamic_shared<char>() + offset);
}

// Rows in shared memory, aligned to 16 bytes: the right factor of a product.
template <class Element, int Rows, int Width>
struct StagedRows {
  static_assert(dtype_of<Element> == dtype_of<bfloat16> || dtype_of<Element> == dtype_of<float16>,
                "tiles hold bfloat16 or float16");
  static_assert(Width % 64 == 0, "the width of staged and held rows must be a multiple of 64");
  static constexpr int kStride = Width + kPadding;

  Staged<Element>* data;

  static JITOPS_DEVICE StagedRows at_offset(int offset) { return {shared_at<Staged<Element>>(offset)}; }
  JITOPS_DEVICE Staged<Element>* at(int row, int column) const { return data + row * kStride + column; }

  // One thread stores eight elements.
  JITOPS_DEVICE void put(int row, int column, Chunk<Element> chunk) const {
    if constexpr (sizeof(Staged<Element>) == sizeof(Element))
      store(at(row, column), chunk);
    else
      store(at(row, column), from_float<float>(to_float(chunk)));
  }
};

// Shared memory that a team has to itself, for Rows x Width elements on their way in or out. The rooms of a
// block's teams lie one after another, from `offset` bytes into its dynamic shared memory.
template <class Element, int Rows, int Width>
struct Room {
  int offset;
};

namespace detail {

template <class Element>
inline constexpr bool kIsBfloat = dtype_of<Element> == dtype_of<bfloat16>;

// Shares the chunks of Rows x Width features among Threads threads, each 8 of which take 128 adjacent bytes.
template <int Rows, int Width, int Threads>
struct ChunkShare {
  static constexpr int kRows = Rows, kRowsAtOnce = Threads / 8, kAcross = Width / 64;
  static constexpr int kCount = Rows / kRowsAtOnce * kAcross;
  static_assert(Threads % 8 == 0 && Rows % kRowsAtOnce == 0,
                "the rows of a copy must be a multiple of an eighth of its threads");

  static JITOPS_DEVICE int row(int i) { return threadIdx.x % Threads / 8 + i / kAcross * kRowsAtOnce; }
  static JITOPS_DEVICE int column(int i) { return threadIdx.x % 8 * kChunkWidth + i % kAcross * 64; }
};

// A thread's way down a matrix, through its share of one ChunkShare after another.
template <class Element, class Share>
class Cursor {
  static_assert(Share::kCount > 0);

 public:
  Cursor() = default;
  JITOPS_DEVICE explicit Cursor(const Matrix<const Element>& from)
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

// A ValueCopy for archs that cannot copy straight to shared memory.
template <class Value>
class ThroughRegisters {
 public:
  JITOPS_DEVICE void start(Value*, const Value* from, bool exists) { value_ = exists ? *from : Value{}; }
  JITOPS_DEVICE void finish(Value* to) const { *to = value_; }

 private:
  Value value_;
};

}  // namespace detail

}  // namespace jitops::tiles
