// The tile primitives on mma.sync, ldmatrix and cp.async, for sm_80 and later.
//
// The instruction's result has 16 rows and 8 columns. Lane l gets the columns 2 * (l % 4) and the next, of
// the rows l / 4 and l / 4 + 8. Two results side by side are laid out as its first operand is.
#pragma once

#include "lane_tile.h"
#include "staging.h"

namespace attention::portable {

template <class T, int Columns>
using Tile = LaneTile<T::kTeamRows / 8, Columns / 4>;

inline constexpr int kLanesPerRow = 4;
JITOPS_DEVICE int team_lane() { return threadIdx.x % kTeamSize; }
JITOPS_DEVICE int lane_in_row() { return threadIdx.x % kLanesPerRow; }
JITOPS_DEVICE int row_of(int r) { return team_lane() / kLanesPerRow + 8 * r; }
JITOPS_DEVICE int column_of(int c) { return 2 * lane_in_row() + (c / 2 * 8 + c % 2); }

template <class Combine>
JITOPS_DEVICE float across_row(float value, Combine combine) {
  return jitops::wave_reduce(value, combine, kLanesPerRow);
}
template <class Combine>
JITOPS_DEVICE uint32_t across_column(uint32_t value, Combine combine) {
  repeat<3>([&](int i) { value = combine(value, jitops::shuffle_xor(value, kLanesPerRow << i)); });
  return value;
}
// Read from one lane, so that the compiler knows that branches on it do not diverge.
JITOPS_DEVICE int team() { return jitops::shuffle(threadIdx.x / kTeamSize, 0); }
JITOPS_DEVICE bool any_in_team(bool condition) { return __any_sync(~0u, condition); }

// 16 x 16 elements, as four 8 x 8 quarters.
struct Operand {
  uint32_t quarters[4];
};

JITOPS_DEVICE uint32_t shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

// Lanes 8 * i to 8 * i + 7 point at the rows of quarter i.
template <bool Transposed>
JITOPS_DEVICE Operand load_operand(const Element* row) {
  Operand operand;
  uint32_t* q = operand.quarters;
#define ATTENTION_LDMATRIX(suffix)                                                          \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" suffix ".shared.b16 {%0, %1, %2, %3}, [%4];" \
               : "=r"(q[0]), "=r"(q[1]), "=r"(q[2]), "=r"(q[3])                             \
               : "r"(shared_address(row)))
  if constexpr (Transposed)
    ATTENTION_LDMATRIX(".trans");
  else
    ATTENTION_LDMATRIX("");
#undef ATTENTION_LDMATRIX
  return operand;
}

// The quarters go down, then across.
template <bool Transposed, int Width>
JITOPS_DEVICE Operand load_downwards(StagedRows<Width> from, int row, int column) {
  return load_operand<Transposed>(from.at(team_lane() % 16, team_lane() / 16 * 8) + row * from.kStride +
                                  column);
}

// The quarters go across, then down.
template <int Width>
JITOPS_DEVICE Operand load_across(StagedRows<Width> from, int row, int column) {
  const Element* first = from.at(team_lane() / 16 * 8 + team_lane() % 8, team_lane() / 8 % 2 * 8);
  return load_operand<false>(first + row * from.kStride + column);
}

// Adds a x b to the 16 x 16 part (down, across) of `sums`.
template <class Sums>
JITOPS_DEVICE void multiply_add(Sums& sums, int down, int across, const Operand& a, const Operand& b) {
  repeat<2>([&](int half) {
    const int r = 2 * down, c = 4 * across + 2 * half;
#define ATTENTION_MMA_SYNC(type)                                                               \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                                   \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                   \
      : "+f"(sums(r, c)), "+f"(sums(r, c + 1)), "+f"(sums(r + 1, c)), "+f"(sums(r + 1, c + 1)) \
      : "r"(a.quarters[0]), "r"(a.quarters[1]), "r"(a.quarters[2]), "r"(a.quarters[3]),        \
        "r"(b.quarters[2 * half]), "r"(b.quarters[2 * half + 1]))
    if constexpr (kIsBfloat)
      ATTENTION_MMA_SYNC("bf16");
    else
      ATTENTION_MMA_SYNC("f16");
#undef ATTENTION_MMA_SYNC
  });
}

template <class Floats>
JITOPS_DEVICE uint32_t narrow_pair(const Floats& tile, int r, int c) {
  return jitops::from_float<Element>(jitops::Vector<float, 2>{tile(r, c), tile(r, c + 1)}).words[0];
}

JITOPS_DEVICE void await_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// cp.async fills an absent chunk with zeros, and does not read its address.
template <class T, int Width, int Rows = T::kStep, int Threads = T::kThreads>
class RowsCopy {
 public:
  JITOPS_DEVICE void open(const Input& from) {
    cursor_ = Cursor<Share>(from);
    aligned_ =
        !T::kGeneral || (reinterpret_cast<uintptr_t>(from.data) | from.stride * sizeof(Element)) % 16 == 0;
  }

  JITOPS_DEVICE void start(StagedRows<Width> to) {
    if (!aligned_) return copy_unaligned(to);
    repeat<Share::kCount>([&](int i) {
      cursor_.take(i, [&](const Element* from, bool exists) {
        const uint32_t address = shared_address(to.at(Share::row(i), Share::column(i)));
        asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(address), "l"(from),
                     "r"(exists ? 16 : 0));
      });
    });
  }
  JITOPS_DEVICE void finish(StagedRows<Width>) const {}

 private:
  using Share = ChunkShare<Rows, Width, Threads>;

  JITOPS_DEVICE void copy_unaligned(StagedRows<Width> to) {
    JITOPS_NO_UNROLL
    for (int i = 0; i < Share::kCount; ++i)
      cursor_.take(i, [&](const Element* from, bool exists) {
        jitops::store(to.at(Share::row(i), Share::column(i)), read_chunk<false>(from, exists));
      });
  }

  Cursor<Share> cursor_;
  bool aligned_;
};

struct TotalsCopy {
  JITOPS_DEVICE void start(RowTotals* to, const RowTotals* from, bool exists) const {
    asm volatile("cp.async.ca.shared.global [%0], [%1], 8, %2;" ::"r"(shared_address(to)), "l"(from),
                 "r"(exists ? 8 : 0));
  }
  JITOPS_DEVICE void finish(RowTotals*) const {}
};

// This team's part of the block's rows that start at `offset` in shared memory.
template <class T, int Width>
JITOPS_DEVICE StagedRows<Width> team_rows_at(int offset) {
  return {StagedRows<Width>{shared_at<Element>(offset)}.at(threadIdx.x / kTeamSize * T::kTeamRows, 0)};
}

template <class T, int Width>
class Held {
 public:
  JITOPS_DEVICE Held(const Input& from, int shared_offset) : staged_(team_rows_at<T, Width>(shared_offset)) {
    RowsCopy<T, Width, T::kTeamRows, kTeamSize> copy;
    copy.open(from);
    copy.start(staged_);
    await_copies();
    __syncwarp();
    if constexpr (T::kHeldInRegisters)
      repeat<kDown>([&](int down) {
        repeat<kAcross>([&](int across) { operands_[down][across] = load(down, across); });
      });
  }

  JITOPS_DEVICE Operand operand(int down, int across) const {
    return T::kHeldInRegisters ? operands_[down][across] : load(down, across);
  }

 private:
  static constexpr int kDown = T::kTeamRows / 16, kAcross = Width / 16;

  JITOPS_DEVICE Operand load(int down, int across) const {
    return load_downwards<false>(staged_, 16 * down, 16 * across);
  }

  StagedRows<Width> staged_;
  Operand operands_[kDown][kAcross];
};

template <class T, int Width>
JITOPS_DEVICE Tile<T, T::kStep> dot_rows(const Held<T, Width>& held, StagedRows<Width> staged) {
  constexpr int kDown = T::kTeamRows / 16;
  Tile<T, T::kStep> dots{};
  repeat<Width / 16>([&](int depth) {
    Operand own[kDown];
    repeat<kDown>([&](int down) { own[down] = held.operand(down, depth); });
    repeat<T::kStep / 16>([&](int across) {
      const Operand other = load_across(staged, 16 * across, 16 * depth);
      repeat<kDown>([&](int down) { multiply_add(dots, down, across, own[down], other); });
    });
  });
  return dots;
}

template <class T, int Width>
JITOPS_DEVICE void accumulate(Tile<T, Width>& sums, const Tile<T, T::kStep>& tile, StagedRows<Width> staged,
                              ColumnSet used = {}) {
  constexpr int kDown = T::kTeamRows / 16;
  repeat<T::kStep / 16>([&](int depth) {
    Operand own[kDown];
    repeat<kDown>([&](int down) {
      repeat<4>(
          [&](int i) { own[down].quarters[i] = narrow_pair(tile, 2 * down + i % 2, 4 * depth + i / 2 * 2); });
    });
    repeat<Width / 16>([&](int across) {
      Operand other = load_downwards<true>(staged, 16 * depth, 16 * across);
      repeat<4>([&](int i) { other.quarters[i] = used.filter(other.quarters[i], 4 * depth + i % 2 * 2); });
      repeat<kDown>([&](int down) { multiply_add(sums, down, across, own[down], other); });
    });
  });
}

// The rows pass through the place of the held ones, from where lanes can take whole chunks.
template <class T, int Width>
JITOPS_DEVICE void write_rows(const Output& to, const Tile<T, Width>& sums) {
  const StagedRows<Width> staged{team_rows_at<T, kHeadQK>(T::kHeldQKAt).data};
  static_assert(Width <= kHeadQK);
  __syncwarp();
  repeat<T::kTeamRows / 8>([&](int r) {
    repeat<Width / 8>([&](int pair) {
      *reinterpret_cast<uint32_t*>(staged.at(row_of(r), column_of(2 * pair))) =
          narrow_pair(sums, r, 2 * pair);
    });
  });
  __syncwarp();
  using Share = ChunkShare<T::kTeamRows, Width, kTeamSize>;
  constexpr int kUnrolled = T::kGeneral ? 1 : Share::kCount;
#pragma unroll kUnrolled
  for (int i = 0; i < Share::kCount; ++i) {
    const int row = Share::row(i), column = Share::column(i);
    write_run<!T::kGeneral>(to, row, column, jitops::load<kChunkWidth>(staged.at(row, column)));
  }
}

}  // namespace attention::portable
