// The tile primitives on MFMA, for gfx942 and gfx950.
//
// The instruction's result has 16 x 16 floats, and lane l gets four adjacent rows, from 4 * (l / 16) on, of
// column l % 16. So every product is taken transposed, with the held rows as its columns. A lane then has
// few rows to reduce over, and a tile of scores is already laid out as the next product's second operand.
// In both operands lane l supplies line l % 16. The order of the summed index is free if they agree on it.
#pragma once

#include "lane_tile.h"
#include "staging.h"

namespace attention::portable {

template <class T, int Columns>
using Tile = LaneTile<T::kTeamRows / 16, Columns / 4>;

inline constexpr int kLanesPerRow = 4;
JITOPS_DEVICE int lane_in_row() { return threadIdx.x % kTeamSize / 16; }
JITOPS_DEVICE int row_of(int r) { return threadIdx.x % 16 + 16 * r; }
JITOPS_DEVICE int column_of(int c) { return 4 * lane_in_row() + (c / 4 * 16 + c % 4); }

template <class Combine>
JITOPS_DEVICE float across_row(float value, Combine combine) {
  value = combine(value, jitops::shuffle_xor(value, 16));
  return combine(value, jitops::shuffle_xor(value, 32));
}
template <class Combine>
JITOPS_DEVICE uint32_t across_column(uint32_t value, Combine combine) {
  return jitops::wave_reduce(value, combine, 16);
}
// Read from one lane, so that the compiler keeps what follows from it in scalar registers.
JITOPS_DEVICE int team() { return __builtin_amdgcn_readfirstlane(threadIdx.x / kTeamSize); }
JITOPS_DEVICE bool any_in_team(bool condition) { return __builtin_amdgcn_ballot_w64(condition) != 0; }

template <class Type, int Width>
using Native = Type __attribute__((ext_vector_type(Width)));
// A lane's 8 of the 32 summed elements of its line.
using Operand = Native<uint32_t, 4>;
using HalfOperand = Native<uint32_t, 2>;

JITOPS_DEVICE Native<float, 4> multiply_add(Operand a, Operand b, Native<float, 4> sum) {
  using jitops::bit_cast;
#if JITOPS_GFX == 0x950
  using Bfloats = Native<__bf16, 8>;
  using Halves = Native<_Float16, 8>;
  if (kIsBfloat)
    return __builtin_amdgcn_mfma_f32_16x16x32_bf16(bit_cast<Bfloats>(a), bit_cast<Bfloats>(b), sum, 0, 0, 0);
  return __builtin_amdgcn_mfma_f32_16x16x32_f16(bit_cast<Halves>(a), bit_cast<Halves>(b), sum, 0, 0, 0);
#else
  using Bfloats = Native<short, 4>;
  using Halves = Native<_Float16, 4>;
  auto add_half = [&](HalfOperand x, HalfOperand y) {
    sum = kIsBfloat
              ? __builtin_amdgcn_mfma_f32_16x16x16bf16_1k(bit_cast<Bfloats>(x), bit_cast<Bfloats>(y), sum, 0,
                                                          0, 0)
              : __builtin_amdgcn_mfma_f32_16x16x16f16(bit_cast<Halves>(x), bit_cast<Halves>(y), sum, 0, 0, 0);
  };
  add_half(a.lo, b.lo), add_half(a.hi, b.hi);
  return sum;
#endif
}

// Adds a product to four of a lane's values in row r, from column c on.
template <class Sums>
JITOPS_DEVICE void multiply_add(Sums& sums, int r, int c, Operand other, Operand own) {
  Native<float, 4> sum;
  repeat<4>([&](int i) { sum[i] = sums(r, c + i); });
  sum = multiply_add(other, own, sum);
  repeat<4>([&](int i) { sums(r, c + i) = sum[i]; });
}

// The low, or the high, halves of two words.
JITOPS_DEVICE uint32_t join_halves(uint32_t first, uint32_t second, bool high) {
  return __builtin_amdgcn_perm(second, first, high ? 0x07060302 : 0x05040100);
}

JITOPS_DEVICE uint32_t narrow_pair(float a, float b) {
  // gfx942 has no instruction for it, and ties away from zero take a third of the work of ties to even.
  if (JITOPS_GFX == 0x942 && kIsBfloat)
    return join_halves(jitops::bit_cast<uint32_t>(a) + 0x8000, jitops::bit_cast<uint32_t>(b) + 0x8000, true);
  return jitops::from_float<Element>(jitops::Vector<float, 2>{a, b}).words[0];
}

// 64 features of 32 staged rows, as four operands whose lines are features. Each sums over the rows in the
// order of column_of(). A lane's sums then have runs of kAdjacentFeatures: in the order of memory, its
// feature number f is column feature_of(f) of the row, and column sum_of(f) of the lane's tile.
#if JITOPS_GFX == 0x950

inline constexpr int kAdjacentFeatures = 4;
JITOPS_DEVICE int feature_of(int f) { return column_of(f); }
JITOPS_DEVICE int sum_of(int f) { return f; }

// Each 16 lanes point at the 16 quarter rows of a 4 x 16 block, and each gets one of its columns.
template <int Width>
JITOPS_DEVICE void load_transposed(Operand (&operands)[4], StagedRows<Width> from, int row, int column) {
  const Element* first = from.at(threadIdx.x % kTeamSize / 4, threadIdx.x % 4 * 4);
  auto read = [&](int down, int across) {
    using InShared = __attribute__((address_space(3))) Native<short, 4>;
    const Element* quarter = first + (row + down) * from.kStride + column + across;
    return jitops::bit_cast<HalfOperand>(__builtin_amdgcn_ds_read_tr16_b64_v4i16((InShared*)quarter));
  };
  repeat<4>([&](int n) { operands[n].lo = read(0, 16 * n), operands[n].hi = read(16, 16 * n); });
}

#else

inline constexpr int kAdjacentFeatures = 8;
JITOPS_DEVICE int feature_of(int f) { return 16 * lane_in_row() + (f / 16 * 64 + f % 16); }
JITOPS_DEVICE int sum_of(int f) { return f / 16 * 16 + f % 4 * 4 + f / 4 % 4; }

// A lane reads four adjacent features of each of its rows, and gives one to each operand.
template <int Width>
JITOPS_DEVICE void load_transposed(Operand (&operands)[4], StagedRows<Width> from, int row, int column) {
  repeat<4>([&](int pair) {
    const Element* first = from.at(column_of(2 * pair), threadIdx.x % 16 * 4) + row * from.kStride + column;
    const auto upper = jitops::load<4>(first), lower = jitops::load<4>(first + from.kStride);
    repeat<4>([&](int n) { operands[n][pair] = join_halves(upper.words[n / 2], lower.words[n / 2], n % 2); });
  });
}

#endif

// These GPUs load and store 16 bytes at any address, so unaligned rows need no path of their own.
JITOPS_DEVICE Operand read_operand(const Element* from, bool exists) {
  return jitops::bit_cast<Operand>(read_chunk<false>(from, exists));
}

template <class T, int Width>
struct Held {
  Operand operands[T::kTeamRows / 16][Width / 32];

  JITOPS_DEVICE Held(const Input& from, int) {
    repeat<T::kTeamRows / 16>([&](int r) {
      repeat<Width / 32>([&](int depth) {
        const int row = row_of(r), column = 32 * depth + kChunkWidth * lane_in_row();
        operands[r][depth] = read_operand(from.at(row, column), from.has(row, column));
      });
    });
    // Uses them now, or each step's first product would wait for them, and so for the stream's loads too.
    repeat<T::kTeamRows / 16>([&](int r) {
      repeat<Width / 32>([&](int depth) { asm volatile("" : "+v"(operands[r][depth])); });
    });
  }
};

// The next step waits in registers, so shared memory needs only one stage.
template <class T, int Width>
class RowsCopy {
 public:
  JITOPS_DEVICE void open(const Input& from) { cursor_ = Cursor<Share>(from); }
  JITOPS_DEVICE void start(StagedRows<Width>) {
    repeat<Share::kCount>([&](int i) {
      cursor_.take(i, [&](const Element* from, bool exists) { chunks_[i] = read_operand(from, exists); });
    });
  }
  JITOPS_DEVICE void finish(StagedRows<Width> to) const {
    repeat<Share::kCount>(
        [&](int i) { *reinterpret_cast<Operand*>(to.at(Share::row(i), Share::column(i))) = chunks_[i]; });
  }

 private:
  using Share = ChunkShare<T::kStep, Width, T::kThreads>;
  Cursor<Share> cursor_;
  Operand chunks_[Share::kCount];
};

using TotalsCopy = TotalsThroughRegisters;

JITOPS_DEVICE void await_copies() {}

template <class T, int Width>
JITOPS_DEVICE Tile<T, T::kStep> dot_rows(const Held<T, Width>& held, StagedRows<Width> staged) {
  const Element* first = staged.at(row_of(0), kChunkWidth * lane_in_row());
  Tile<T, T::kStep> dots{};
  repeat<Width / 32>([&](int depth) {
    repeat<T::kStep / 16>([&](int across) {
      const Operand other =
          *reinterpret_cast<const Operand*>(first + 16 * across * staged.kStride + 32 * depth);
      repeat<T::kTeamRows / 16>(
          [&](int r) { multiply_add(dots, r, 4 * across, other, held.operands[r][depth]); });
    });
  });
  return dots;
}

template <class T, int Width>
JITOPS_DEVICE void accumulate(Tile<T, Width>& sums, const Tile<T, T::kStep>& tile, StagedRows<Width> staged,
                              ColumnSet used = {}) {
  constexpr int kLaneRows = T::kTeamRows / 16;
  repeat<T::kStep / 32>([&](int depth) {
    Operand own[kLaneRows];
    repeat<kLaneRows>([&](int r) {
      repeat<4>([&](int i) {
        own[r][i] = narrow_pair(tile(r, 8 * depth + 2 * i), tile(r, 8 * depth + 2 * i + 1));
      });
    });
    repeat<Width / 64>([&](int across) {
      Operand others[4];
      load_transposed(others, staged, 32 * depth, 64 * across);
      repeat<4>([&](int n) {
        repeat<4>([&](int i) { others[n][i] = used.filter(others[n][i], 8 * depth + 2 * i); });
        repeat<kLaneRows>([&](int r) { multiply_add(sums, r, 16 * across + 4 * n, others[n], own[r]); });
      });
    });
  });
}

template <class T, int Width>
JITOPS_DEVICE void write_rows(const Output& to, const Tile<T, Width>& sums) {
  repeat<T::kTeamRows / 16>([&](int r) {
    repeat<Width / 4 / kAdjacentFeatures>([&](int run) {
      jitops::Vector<float, kAdjacentFeatures> wide;
      repeat<kAdjacentFeatures>([&](int i) { wide[i] = sums(r, sum_of(run * kAdjacentFeatures + i)); });
      write_run<false>(to, row_of(r), feature_of(run * kAdjacentFeatures), jitops::from_float<Element>(wide));
    });
  });
}

}  // namespace attention::portable
