// The tile primitives on mma.sync, ldmatrix and cp.async, for sm_80 and later.
//
// The instruction's result has 16 rows and 8 columns. Lane l gets the columns 2 * (l % 4) and the next, of
// the rows l / 4 and l / 4 + 8. Two results side by side are laid out as its first operand is.
#pragma once

#include <jitops/tiles/lane_tile.h>
#include <jitops/tiles/staging.h>

namespace jitops::tiles {

JITOPS_DEVICE int lane_in_row() { return threadIdx.x % kLanesPerRow; }
JITOPS_DEVICE int row_of(int r) { return int(threadIdx.x % kTeamSize) / kLanesPerRow + 8 * r; }
JITOPS_DEVICE int column_of(int c) { return 2 * lane_in_row() + (c / 2 * 8 + c % 2); }

template <class Value, class Combine>
JITOPS_DEVICE Value across_row(Value value, Combine combine) {
  return wave_reduce(value, combine, kLanesPerRow);
}
template <class Value, class Combine>
JITOPS_DEVICE Value across_column(Value value, Combine combine) {
  repeat<3>([&](int i) { value = combine(value, shuffle_xor(value, kLanesPerRow << i)); });
  return value;
}
// Read from one lane, so that the compiler knows that branches on it do not diverge.
JITOPS_DEVICE int team() { return shuffle(threadIdx.x / kTeamSize, 0); }
JITOPS_DEVICE bool any_in_team(bool condition) { return __any_sync(~0u, condition); }

namespace detail {

JITOPS_DEVICE int team_lane() { return threadIdx.x % kTeamSize; }
inline constexpr int kAdjacentFeatures = 2;
JITOPS_DEVICE int feature_of(int f) { return column_of(f); }
JITOPS_DEVICE int sum_of(int f) { return f; }

// 16 x 16 elements, as four 8 x 8 quarters.
struct Operand {
  uint32_t quarters[4];
};

JITOPS_DEVICE uint32_t shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

// Lanes 8 * i to 8 * i + 7 point at the rows of quarter i.
template <bool Transposed, class Element>
JITOPS_DEVICE Operand load_operand(const Element* row) {
  Operand operand;
  uint32_t* q = operand.quarters;
#define JITOPS_DETAIL_LDMATRIX(suffix)                                                      \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" suffix ".shared.b16 {%0, %1, %2, %3}, [%4];" \
               : "=r"(q[0]), "=r"(q[1]), "=r"(q[2]), "=r"(q[3])                             \
               : "r"(shared_address(row)))
  if constexpr (Transposed)
    JITOPS_DETAIL_LDMATRIX(".trans");
  else
    JITOPS_DETAIL_LDMATRIX("");
#undef JITOPS_DETAIL_LDMATRIX
  return operand;
}

// The quarters go down, then across.
template <bool Transposed, class Element, int Rows, int Width>
JITOPS_DEVICE Operand load_downwards(StagedRows<Element, Rows, Width> from, int row, int column) {
  return load_operand<Transposed>(from.at(team_lane() % 16, team_lane() / 16 * 8) + row * from.kStride +
                                  column);
}

// The quarters go across, then down.
template <class Element, int Rows, int Width>
JITOPS_DEVICE Operand load_across(StagedRows<Element, Rows, Width> from, int row, int column) {
  const Element* first = from.at(team_lane() / 16 * 8 + team_lane() % 8, team_lane() / 8 % 2 * 8);
  return load_operand<false>(first + row * from.kStride + column);
}

// Adds a x b to the 16 x 16 part (down, across) of `sums`.
template <class Element, class Sums>
JITOPS_DEVICE void multiply_add(Sums& sums, int down, int across, const Operand& a, const Operand& b) {
  repeat<2>([&](int half) {
    const int r = 2 * down, c = 4 * across + 2 * half;
#define JITOPS_DETAIL_MMA_SYNC(type)                                                           \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                                   \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                   \
      : "+f"(sums(r, c)), "+f"(sums(r, c + 1)), "+f"(sums(r + 1, c)), "+f"(sums(r + 1, c + 1)) \
      : "r"(a.quarters[0]), "r"(a.quarters[1]), "r"(a.quarters[2]), "r"(a.quarters[3]),        \
        "r"(b.quarters[2 * half]), "r"(b.quarters[2 * half + 1]))
    if constexpr (kIsBfloat<Element>)
      JITOPS_DETAIL_MMA_SYNC("bf16");
    else
      JITOPS_DETAIL_MMA_SYNC("f16");
#undef JITOPS_DETAIL_MMA_SYNC
  });
}

template <class Element, class Floats>
JITOPS_DEVICE uint32_t narrow_pair(const Floats& tile, int r, int c) {
  return from_float<Element>(Vector<float, 2>{tile(r, c), tile(r, c + 1)}).words[0];
}

template <class Element, int Rows, int Width>
JITOPS_DEVICE StagedRows<Element, Rows, Width> rows_in(Room<Element, Rows, Width> room) {
  return {StagedRows<Element, Rows, Width>::at_offset(room.offset).at(threadIdx.x / kTeamSize * Rows, 0)};
}

}  // namespace detail

// The instructions themselves, for a kernel that lays out its factors in a way of its own.
namespace mma {
using detail::load_operand;
using detail::multiply_add;
using detail::narrow_pair;
using detail::Operand;
}  // namespace mma

JITOPS_DEVICE void await_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// cp.async fills an absent chunk with zeros, and does not read its address.
template <class Element, int Rows, int Width, int Threads, bool Aligned = false>
class RowsCopy {
 public:
  JITOPS_DEVICE void open(const Matrix<const Element>& from) {
    cursor_ = detail::Cursor<Element, Share>(from);
    aligned_ = Aligned || (reinterpret_cast<uintptr_t>(from.data) | from.stride * sizeof(Element)) % 16 == 0;
  }

  JITOPS_DEVICE void start(StagedRows<Element, Rows, Width> to) {
    if (!aligned_) return copy_unaligned(to);
    repeat<Share::kCount>([&](int i) {
      cursor_.take(i, [&](const Element* from, bool exists) {
        const uint32_t address = detail::shared_address(to.at(Share::row(i), Share::column(i)));
        asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(address), "l"(from),
                     "r"(exists ? 16 : 0));
      });
    });
  }
  JITOPS_DEVICE void finish(StagedRows<Element, Rows, Width>) const {}

 private:
  using Share = detail::ChunkShare<Rows, Width, Threads>;

  JITOPS_DEVICE void copy_unaligned(StagedRows<Element, Rows, Width> to) {
    JITOPS_NO_UNROLL
    for (int i = 0; i < Share::kCount; ++i)
      cursor_.take(i, [&](const Element* from, bool exists) {
        store(to.at(Share::row(i), Share::column(i)), read_chunk<false>(from, exists));
      });
  }

  detail::Cursor<Element, Share> cursor_;
  bool aligned_;
};

template <class Value>
struct ValueCopy {
  static_assert(alignof(Value) == sizeof(Value) &&
                    (sizeof(Value) == 4 || sizeof(Value) == 8 || sizeof(Value) == 16),
                "a ValueCopy moves 4, 8 or 16 bytes that are aligned to their size");

  JITOPS_DEVICE void start(Value* to, const Value* from, bool exists) const {
    constexpr int kBytes = sizeof(Value);
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(detail::shared_address(to)), "l"(from),
                 "n"(kBytes), "r"(exists ? kBytes : 0));
  }
  JITOPS_DEVICE void finish(Value*) const {}
};

// The rows stay in the room, and each product reads them anew, unless they are InRegisters.
template <class Element, int Rows, int Width, bool InRegisters = false, bool Aligned = false>
class Held {
 public:
  JITOPS_DEVICE Held(const Matrix<const Element>& from, Room<Element, Rows, Width> room)
      : staged_(detail::rows_in(room)) {
    RowsCopy<Element, Rows, Width, kTeamSize, Aligned> copy;
    copy.open(from);
    copy.start(staged_);
    await_copies();
    take_from_room();
  }

  template <class Read>
  JITOPS_DEVICE Held(Gathered<Read> from, Room<Element, Rows, Width> room) : staged_(detail::rows_in(room)) {
    using Share = detail::ChunkShare<Rows, Width, kTeamSize>;
    Chunk<Element> chunks[Share::kCount];
    repeat<Share::kCount>([&](int i) { chunks[i] = from.read(Share::row(i), Share::column(i)); });
    repeat<Share::kCount>([&](int i) { store(staged_.at(Share::row(i), Share::column(i)), chunks[i]); });
    take_from_room();
  }

  // Rows that are in shared memory by the time of the first product, and that other teams may hold too.
  JITOPS_DEVICE explicit Held(StagedRows<Element, Rows, Width> staged) : staged_(staged) {
    static_assert(!InRegisters);
  }

  JITOPS_DEVICE detail::Operand operand(int down, int across) const {
    return InRegisters ? operands_[down][across] : load(down, across);
  }

 private:
  static constexpr int kDown = Rows / 16, kAcross = Width / 16;

  JITOPS_DEVICE void take_from_room() {
    __syncwarp();
    if constexpr (InRegisters)
      repeat<kDown>([&](int down) {
        repeat<kAcross>([&](int across) { operands_[down][across] = load(down, across); });
      });
  }

  JITOPS_DEVICE detail::Operand load(int down, int across) const {
    return detail::load_downwards<false>(staged_, 16 * down, 16 * across);
  }

  StagedRows<Element, Rows, Width> staged_;
  detail::Operand operands_[kDown][kAcross];
};

template <class Element, int Rows, int Width, bool InRegisters, bool Aligned, int Columns>
JITOPS_DEVICE void add_dot_rows(Tile<Rows, Columns>& dots,
                                const Held<Element, Rows, Width, InRegisters, Aligned>& held,
                                StagedRows<Element, Columns, Width> staged) {
  constexpr int kDown = Rows / 16;
  repeat<Width / 16>([&](int depth) {
    detail::Operand own[kDown];
    repeat<kDown>([&](int down) { own[down] = held.operand(down, depth); });
    repeat<Columns / 16>([&](int across) {
      const detail::Operand other = detail::load_across(staged, 16 * across, 16 * depth);
      repeat<kDown>([&](int down) { detail::multiply_add<Element>(dots, down, across, own[down], other); });
    });
  });
}

template <class Element, int Rows, int Depth, int Width>
JITOPS_DEVICE void add_weighted_rows(WeightedSums<Rows, Width>& sums, const Tile<Rows, Depth>& weights,
                                     StagedRows<Element, Depth, Width> staged, ColumnSet used = {}) {
  constexpr int kDown = Rows / 16;
  repeat<Depth / 16>([&](int depth) {
    detail::Operand own[kDown];
    repeat<kDown>([&](int down) {
      repeat<4>([&](int i) {
        own[down].quarters[i] =
            detail::narrow_pair<Element>(weights, 2 * down + i % 2, 4 * depth + i / 2 * 2);
      });
    });
    repeat<Width / 16>([&](int across) {
      detail::Operand other = detail::load_downwards<true>(staged, 16 * depth, 16 * across);
      repeat<4>([&](int i) { other.quarters[i] = used.filter(other.quarters[i], 4 * depth + i % 2 * 2); });
      repeat<kDown>([&](int down) { detail::multiply_add<Element>(sums, down, across, own[down], other); });
    });
  });
}

// The rows pass through the room, from where lanes can take whole chunks.
template <bool Aligned = false, class Element, int Rows, int Width, bool Weighted, int RoomWidth>
JITOPS_DEVICE void write_rows(const Matrix<Element>& to, const LaneTile<Rows, Width, Weighted>& sums,
                              Room<Element, Rows, RoomWidth> room) {
  static_assert(Width <= RoomWidth, "the room is narrower than the tile");
  constexpr int kPadded = (Width + 63) / 64 * 64;
  const StagedRows<Element, Rows, kPadded> staged{detail::rows_in(room).data};
  __syncwarp();
  repeat<Rows / 8>([&](int r) {
    repeat<Width / 8>([&](int pair) {
      *reinterpret_cast<uint32_t*>(staged.at(row_of(r), column_of(2 * pair))) =
          detail::narrow_pair<Element>(sums, r, 2 * pair);
    });
  });
  __syncwarp();
  using Share = detail::ChunkShare<Rows, kPadded, kTeamSize>;
  constexpr int kUnrolled = Aligned ? Share::kCount : 1;
#pragma unroll kUnrolled
  for (int i = 0; i < Share::kCount; ++i) {
    const int row = Share::row(i), column = Share::column(i);
    if (Width == kPadded || column < Width)
      write_run<Aligned>(to, row, column, load<kChunkWidth>(staged.at(row, column)));
  }
}

}  // namespace jitops::tiles
