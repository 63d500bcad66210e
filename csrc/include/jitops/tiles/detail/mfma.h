// The tile primitives on MFMA, for gfx942 and gfx950.
//
// The instruction's result has 16 x 16 floats, and lane l gets four adjacent rows, from 4 * (l / 16) on, of
// column l % 16. So every product is taken transposed, with the held rows as its columns. A lane then has
// few rows to reduce over, and a Tile is already laid out as the next product's second operand.
// In both operands lane l supplies line l % 16. The order of the summed index is free if they agree on it.
#pragma once

#include <jitops/tiles/lane_tile.h>
#include <jitops/tiles/staging.h>

namespace jitops::tiles {

JITOPS_DEVICE int lane_in_row() { return threadIdx.x % kTeamSize / 16; }
JITOPS_DEVICE int row_of(int r) { return threadIdx.x % 16 + 16 * r; }
JITOPS_DEVICE int column_of(int c) { return 4 * lane_in_row() + (c / 4 * 16 + c % 4); }

template <class Value, class Combine>
JITOPS_DEVICE Value across_row(Value value, Combine combine) {
  value = combine(value, shuffle_xor(value, 16));
  return combine(value, shuffle_xor(value, 32));
}
template <class Value, class Combine>
JITOPS_DEVICE Value across_column(Value value, Combine combine) {
  return wave_reduce(value, combine, 16);
}
// Read from one lane, so that the compiler keeps what follows from it in scalar registers.
JITOPS_DEVICE int team() { return __builtin_amdgcn_readfirstlane(threadIdx.x / kTeamSize); }
JITOPS_DEVICE bool any_in_team(bool condition) { return __builtin_amdgcn_ballot_w64(condition) != 0; }

namespace detail {

template <class Type, int Width>
using Native = Type __attribute__((ext_vector_type(Width)));
// A lane's 8 of the 32 summed elements of its line.
using Operand = Native<uint32_t, 4>;
using HalfOperand = Native<uint32_t, 2>;

template <class Element>
JITOPS_DEVICE Native<float, 4> multiply_add(Operand a, Operand b, Native<float, 4> sum) {
#if JITOPS_GFX == 0x950
  using Bfloats = Native<__bf16, 8>;
  using Halves = Native<_Float16, 8>;
  if (kIsBfloat<Element>)
    return __builtin_amdgcn_mfma_f32_16x16x32_bf16(bit_cast<Bfloats>(a), bit_cast<Bfloats>(b), sum, 0, 0, 0);
  return __builtin_amdgcn_mfma_f32_16x16x32_f16(bit_cast<Halves>(a), bit_cast<Halves>(b), sum, 0, 0, 0);
#else
  using Bfloats = Native<short, 4>;
  using Halves = Native<_Float16, 4>;
  auto add_half = [&](HalfOperand x, HalfOperand y) {
    sum = kIsBfloat<Element>
              ? __builtin_amdgcn_mfma_f32_16x16x16bf16_1k(bit_cast<Bfloats>(x), bit_cast<Bfloats>(y), sum, 0,
                                                          0, 0)
              : __builtin_amdgcn_mfma_f32_16x16x16f16(bit_cast<Halves>(x), bit_cast<Halves>(y), sum, 0, 0, 0);
  };
  add_half(a.lo, b.lo), add_half(a.hi, b.hi);
  return sum;
#endif
}

// Adds a product to four of a lane's values in row r, from column c on.
template <class Element, class Sums>
JITOPS_DEVICE void multiply_add(Sums& sums, int r, int c, Operand other, Operand own) {
  Native<float, 4> sum;
  repeat<4>([&](int i) { sum[i] = sums(r, c + i); });
  sum = multiply_add<Element>(other, own, sum);
  repeat<4>([&](int i) { sums(r, c + i) = sum[i]; });
}

// The low, or the high, halves of two words.
JITOPS_DEVICE uint32_t join_halves(uint32_t first, uint32_t second, bool high) {
  return __builtin_amdgcn_perm(second, first, high ? 0x07060302 : 0x05040100);
}

template <class Element>
JITOPS_DEVICE uint32_t narrow_pair(float a, float b) {
  // gfx942 has no instruction for it, and ties away from zero take a third of the work of ties to even.
  if (JITOPS_GFX == 0x942 && kIsBfloat<Element>)
    return join_halves(bit_cast<uint32_t>(a) + 0x8000, bit_cast<uint32_t>(b) + 0x8000, true);
  return from_float<Element>(Vector<float, 2>{a, b}).words[0];
}

// 64 features of 32 staged rows, as four operands whose lines are features. Each sums over the rows in the
// order of column_of(). A lane's sums then have runs of kAdjacentFeatures: in the order of memory, its
// feature number f is column feature_of(f) of the row, and column sum_of(f) of the lane's tile.
#if JITOPS_GFX == 0x950

inline constexpr int kAdjacentFeatures = 4;
JITOPS_DEVICE int feature_of(int f) { return column_of(f); }
JITOPS_DEVICE int sum_of(int f) { return f; }

// One such operand. Each 16 lanes point at the 16 quarter rows of a 4 x 16 block, and each gets one of its
// columns.
template <class InRows>
JITOPS_DEVICE Operand read_transposed(InRows from, int row, int column) {
  const auto* first = from.at(threadIdx.x % kTeamSize / 4, threadIdx.x % 4 * 4);
  auto read = [&](int down) {
    using InShared = __attribute__((address_space(3))) Native<short, 4>;
    const auto* quarter = first + (row + down) * from.kStride + column;
    return bit_cast<HalfOperand>(__builtin_amdgcn_ds_read_tr16_b64_v4i16((InShared*)quarter));
  };
  Operand operand;
  operand.lo = read(0), operand.hi = read(16);
  return operand;
}

template <class Element, int Rows, int Width>
JITOPS_DEVICE void load_transposed(Operand (&operands)[4], StagedRows<Element, Rows, Width> from, int row,
                                   int column) {
  repeat<4>([&](int n) { operands[n] = read_transposed(from, row, column + 16 * n); });
}

#else

inline constexpr int kAdjacentFeatures = 8;
JITOPS_DEVICE int feature_of(int f) { return 16 * lane_in_row() + (f / 16 * 64 + f % 16); }
JITOPS_DEVICE int sum_of(int f) { return f / 16 * 16 + f % 4 * 4 + f / 4 % 4; }

// A lane reads four adjacent features of each of its rows, and gives one to each operand.
template <class Element, int Rows, int Width>
JITOPS_DEVICE void load_transposed(Operand (&operands)[4], StagedRows<Element, Rows, Width> from, int row,
                                   int column) {
  repeat<4>([&](int pair) {
    const Element* first = from.at(column_of(2 * pair), threadIdx.x % 16 * 4) + row * from.kStride + column;
    const auto upper = load<4>(first), lower = load<4>(first + from.kStride);
    repeat<4>([&](int n) { operands[n][pair] = join_halves(upper.words[n / 2], lower.words[n / 2], n % 2); });
  });
}

#endif

// These GPUs load and store 16 bytes at any address, so unaligned rows need no path of their own.
template <class Element>
JITOPS_DEVICE Operand read_operand(const Element* from, bool exists) {
  return bit_cast<Operand>(read_chunk<false>(from, exists));
}

}  // namespace detail

template <class Element, int Rows, int Width, bool InRegisters = false, bool Aligned = false>
struct Held {
  detail::Operand operands[Rows / 16][Width / 32];

  JITOPS_DEVICE Held(const Matrix<const Element>& from, Room<Element, Rows, Width> room)
      : Held(gathered([&](int row, int column) { return read_chunk<false>(from, row, column); }), room) {}

  template <class Read>
  JITOPS_DEVICE Held(Gathered<Read> from, Room<Element, Rows, Width>) {
    repeat<Rows / 16>([&](int r) {
      repeat<Width / 32>([&](int depth) {
        const int row = row_of(r), column = 32 * depth + kChunkWidth * lane_in_row();
        operands[r][depth] = bit_cast<detail::Operand>(from.read(row, column));
      });
    });
    // Uses them now, or each step's first product would wait for them, and so for the copies under way too.
    repeat<Rows / 16>([&](int r) {
      repeat<Width / 32>([&](int depth) { asm volatile("" : "+v"(operands[r][depth])); });
    });
  }
};

// The rows wait in registers from start() to finish().
template <class Element, int Rows, int Width, int Threads, bool Aligned = false>
class RowsCopy {
 public:
  JITOPS_DEVICE void open(const Matrix<const Element>& from) {
    cursor_ = detail::Cursor<Element, Share>(from);
  }
  JITOPS_DEVICE void start(StagedRows<Element, Rows, Width>) {
    repeat<Share::kCount>([&](int i) {
      cursor_.take(
          i, [&](const Element* from, bool exists) { chunks_[i] = detail::read_operand(from, exists); });
    });
  }
  JITOPS_DEVICE void finish(StagedRows<Element, Rows, Width> to) const {
    repeat<Share::kCount>([&](int i) {
      *reinterpret_cast<detail::Operand*>(to.at(Share::row(i), Share::column(i))) = chunks_[i];
    });
  }

 private:
  using Share = detail::ChunkShare<Rows, Width, Threads>;
  detail::Cursor<Element, Share> cursor_;
  detail::Operand chunks_[Share::kCount];
};

template <class Value>
using ValueCopy = detail::ThroughRegisters<Value>;

JITOPS_DEVICE void await_copies() {}

template <class Element, int Rows, int Width, bool InRegisters, bool Aligned, int Columns>
JITOPS_DEVICE void add_dot_rows(Tile<Rows, Columns>& dots,
                                const Held<Element, Rows, Width, InRegisters, Aligned>& held,
                                StagedRows<Element, Columns, Width> staged) {
  const Element* first = staged.at(row_of(0), kChunkWidth * lane_in_row());
  repeat<Width / 32>([&](int depth) {
    repeat<Columns / 16>([&](int across) {
      const detail::Operand other =
          *reinterpret_cast<const detail::Operand*>(first + 16 * across * staged.kStride + 32 * depth);
      repeat<Rows / 16>(
          [&](int r) { detail::multiply_add<Element>(dots, r, 4 * across, other, held.operands[r][depth]); });
    });
  });
}

template <class Element, int Rows, int Depth, int Width>
JITOPS_DEVICE void add_weighted_rows(WeightedSums<Rows, Width>& sums, const Tile<Rows, Depth>& weights,
                                     StagedRows<Element, Depth, Width> staged, ColumnSet used = {}) {
  static_assert(Depth % 32 == 0, "MFMA sums over a multiple of 32 staged rows");
  constexpr int kLaneRows = Rows / 16;
  repeat<Depth / 32>([&](int depth) {
    detail::Operand own[kLaneRows];
    repeat<kLaneRows>([&](int r) {
      repeat<4>([&](int i) {
        own[r][i] =
            detail::narrow_pair<Element>(weights(r, 8 * depth + 2 * i), weights(r, 8 * depth + 2 * i + 1));
      });
    });
    repeat<Width / 64>([&](int across) {
      detail::Operand others[4];
      detail::load_transposed(others, staged, 32 * depth, 64 * across);
      repeat<4>([&](int n) {
        repeat<4>([&](int i) { others[n][i] = used.filter(others[n][i], 8 * depth + 2 * i); });
        repeat<kLaneRows>(
            [&](int r) { detail::multiply_add<Element>(sums, r, 16 * across + 4 * n, others[n], own[r]); });
      });
    });
  });
}

template <bool Aligned = false, class Element, int Rows, int Width, bool Weighted, int RoomWidth>
JITOPS_DEVICE void write_rows(const Matrix<Element>& to, const LaneTile<Rows, Width, Weighted>& sums,
                              Room<Element, Rows, RoomWidth>) {
  constexpr int kRun = Weighted ? detail::kAdjacentFeatures : 4;
  repeat<Rows / 16>([&](int r) {
    repeat<Width / 4 / kRun>([&](int run) {
      const int first = run * kRun;
      Vector<float, kRun> wide;
      repeat<kRun>([&](int i) { wide[i] = sums(r, Weighted ? detail::sum_of(first + i) : first + i); });
      write_run<false>(to, row_of(r), Weighted ? detail::feature_of(first) : column_of(first),
                       from_float<Element>(wide));
    });
  });
}

}  // namespace jitops::tiles
