// The forward where a key head has only a few rows of queries, as in decoding. A warpgroup's product would
// mostly multiply nothing, and its steps would follow each other. Here every warp takes keys of its own,
// which go from global memory straight to the registers of mma.sync, and a block then merges its warps' sums.
#include <jitops/tiles.h>

#include "forward_merge.h"

#if HEAD_QK <= 128  // see kIsCompiled

namespace attention::few_rows {

using namespace jitops::tiles;
using mma::Operand;

// Eight adjacent features, or zeros. Given an `if`, one load would be awaited before the next is issued.
JITOPS_DEVICE Operand read(const Element* from, bool exists) {
  Operand chunk{};
  uint32_t* words = chunk.quarters;
  asm volatile(
      "{.reg .pred p; setp.ne.b32 p, %5, 0;"
      "@p ld.global.L1::no_allocate.L2::128B.v4.b32 {%0, %1, %2, %3}, [%4];}"
      : "+r"(words[0]), "+r"(words[1]), "+r"(words[2]), "+r"(words[3])
      : "l"(__cvta_generic_to_global(from)), "r"(int(exists))
      : "memory");
  return chunk;
}

JITOPS_DEVICE forward::Place place_of(const Plan& plan, int batch, int key_head, int row) {
  return {batch, plan.group.quotient(row), key_head * plan.group.value + plan.group.remainder(row)};
}

// One warp's share of a key head. The order of a sum's terms is free, so a lane keeps whole chunks.
class Attender {
 public:
  JITOPS_DEVICE Attender(const Plan& plan, int batch, int key_head)
      : plan_(plan), p_(plan.problem), band_(Band::of(p_, p_.queries.rows, p_.keys.rows)) {
    const Range seen = band_.seen_keys();
    const int warps = blockDim.x / kTeamSize, row = row_of(0);
    key_ = seen.begin + (blockIdx.y * warps + team()) * kStep, stride_ = gridDim.y * warps * kStep;
    const forward::Place place = place_of(plan, batch, key_head, row);
    end_ = seen.end, query_ = place.query;
    keys_ = p_.k.at(key_ + row, batch, key_head) + 8 * lane_in_row();
    values_ = p_.v.at(key_ + column_of(0), batch, key_head) + 8 * row;
    const Element* q = p_.q.at(query_, batch, place.head);
    jitops::await_previous_kernel(keys_, values_, q);
    read_keys(key_), read_values(key_);
    repeat<kKeyChunks>([&](int i) {
      const int column = 32 * i + 8 * lane_in_row();
      const auto* words = reinterpret_cast<const uint32_t*>(q + column);
      q_[i] = row < plan.rows && column < p_.head_qk ? Operand{{words[0], words[2], words[1], words[3]}}
                                                     : Operand{};
    });
  }

  JITOPS_DEVICE void run() {
    JITOPS_NO_UNROLL
    for (; key_ < end_; key_ += stride_) {
      const Scores dots = dot();
      read_keys(key_ + stride_);
      add_weighted(weigh(dots));
      read_values(key_ + stride_);
    }
  }

  JITOPS_DEVICE void write(Mass* masses, float* sums) const {
    const Mass mass{peak_.score(), across_row(sum_, jitops::Sum())};
    if (row_of(0) < plan_.rows && !lane_in_row()) masses[row_of(0)] = mass;
    repeat<2>([&](int side) {
      const int row = column_of(side);
      repeat<4 * kValueChunks>([&](int word) {
        const int column = word / 4 * 64 + 8 * row_of(0) + word % 4 * 2;
        if (row < plan_.rows && column < kHeadV)
          *reinterpret_cast<float2*>(sums + row * kHeadV + column) = {sums_[word](0, side),
                                                                      sums_[word](1, side)};
      });
    });
  }

 private:
  static constexpr int kKeyChunks = kHeadQK / 32, kValueChunks = (kHeadV + 63) / 64;
  using Scores = jitops::Vector<float, 4>;  // of the row row_of(0), and the keys column_of(i)

  JITOPS_DEVICE void read_keys(int key) {
    repeat<2>([&](int half) {
      const Element* row = keys_ + 8 * half * p_.k.row_stride;
      repeat<kKeyChunks>([&](int i) {
        k_[half][i] =
            read(row + 32 * i, (key + row_of(half) < end_) & (32 * i + 8 * lane_in_row() < p_.head_qk));
      });
    });
    keys_ += stride_ * p_.k.row_stride;
  }

  JITOPS_DEVICE void read_values(int key) {
    repeat<4>([&](int c) {
      const Element* row = values_ + (column_of(c) - column_of(0)) * p_.v.row_stride;
      repeat<kValueChunks>([&](int i) {
        v_[c][i] = read(row + 64 * i, (key + column_of(c) < end_) & (64 * i + 8 * row_of(0) < p_.head_v));
      });
    });
    values_ += stride_ * p_.v.row_stride;
  }

  // A product's upper rows take the first half of each chunk of queries, and its left columns the same of the
  // keys. The others take the second half, so the two quarters on its diagonal add up to the dot products.
  JITOPS_DEVICE Scores dot() const {
    Scores dots;
    repeat<2>([&](int half) {
      Tile<16, 16> product{};
      repeat<kKeyChunks>([&](int i) { mma::multiply_add<Element>(product, 0, 0, q_[i], k_[half][i]); });
      repeat<2>([&](int c) { dots[2 * half + c] = product(0, c) + product(1, 2 + c); });
    });
    return dots;
  }

  JITOPS_DEVICE Operand weigh(Scores scores) {
    const float unit = plan_.merge.unit;
    float highest = -kInfinity;
    repeat<4>([&](int c) {
      const int key = key_ + column_of(c);
      if ((key >= end_) | (key < query_ + band_.low) | (key > query_ + band_.high)) scores[c] = -kInfinity;
      highest = fmaxf(highest, scores[c]);
    });
    const float factor = peak_.follow(across_row(highest, jitops::Max()), unit);
    sum_ *= factor;
    repeat<2>([&](int side) {
      const float own = jitops::shuffle(factor, kLanesPerRow * column_of(side));
      for (auto& sums : sums_) sums(0, side) *= own, sums(1, side) *= own;
    });
    repeat<4>([&](int c) {
      sum_ += scores[c] = weight_of(scores[c] - peak_.origin(unit), unit, peak_.offset_from_origin(unit));
    });
    const auto weights = jitops::from_float<Element>(scores);
    return {{weights.words[0], weights.words[1]}};
  }

  // Transposed, so that the few rows need only a product's left half.
  JITOPS_DEVICE void add_weighted(const Operand& weights) {
    repeat<4 * kValueChunks>([&](int word) {
      Operand features;
      repeat<4>([&](int i) {
        const uint32_t first = v_[i / 2 * 2][word / 4].quarters[word % 4];
        const uint32_t second = v_[i / 2 * 2 + 1][word / 4].quarters[word % 4];
        features.quarters[i] = __byte_perm(first, second, i % 2 ? 0x7632 : 0x5410);
      });
      mma::multiply_add<Element>(sums_[word], 0, 0, features, weights);
    });
  }

  const Plan& plan_;
  const Problem& p_;
  const Band band_;
  int key_, stride_, end_, query_;
  const Element *keys_, *values_;  // this lane's first chunks of the next step to be read
  Operand q_[kKeyChunks], k_[2][kKeyChunks], v_[4][kValueChunks];
  Peak peak_;
  float sum_ = 0;
  // sums_[word](feature, side) is of a word of this lane's chunks of values, and the row column_of(side).
  Tile<16, 16> sums_[4 * kValueChunks]{};
};

// What the block's warps leave in shared memory: one's rows after another's.
struct Shares {
  int warps, rows;

  JITOPS_DEVICE float* sums(int warp = 0) const { return shared_at<float>(0) + warp * rows * kHeadV; }
  JITOPS_DEVICE Mass* masses(int warp = 0) const {
    return reinterpret_cast<Mass*>(sums(warps)) + warp * rows;
  }

  // Quicker than attention::merged(), whose one pass suits reads that take long.
  JITOPS_DEVICE Cell merged(int row, int column, float unit) const {
    Cell cell = Cell::empty();
#pragma unroll 4
    for (int warp = 0; warp < warps; ++warp) cell.mass.peak = fmaxf(cell.mass.peak, masses(warp)[row].peak);
#pragma unroll 4
    for (int warp = 0; warp < warps; ++warp)
      cell.add(forward::cell_at(masses(warp), sums(warp), row, column), cell.mass.peak, unit);
    return cell;
  }
};

JITOPS_DEVICE void write_part(const forward::Merge& m, const Cell& cell, forward::Place at, int column) {
  const uint32_t row = (at.batch * m.queries.value + at.query) * m.heads.value + at.head;
  const uint64_t index = blockIdx.y * m.parts.rows + row;
  if (!column) m.parts.masses[index] = cell.mass;
  jitops::store(m.parts.sums + index * kHeadV + column, jitops::from_float<float>(cell.sums));
}

inline constexpr int kMostThreads = kResidentWarps * kTeamSize;

extern "C" __global__ void __launch_bounds__(kMostThreads, 1)
    attention_few_rows(const __grid_constant__ Plan plan) {
  const int batch = plan.key_heads.quotient(blockIdx.x), key_head = plan.key_heads.remainder(blockIdx.x);
  const Shares shares{int(blockDim.x / kTeamSize), plan.rows};
  Attender attender(plan, batch, key_head);
  attender.run();
  attender.write(shares.masses(team()), shares.sums(team()));
  __syncthreads();

  JITOPS_NO_UNROLL
  for (uint32_t own = threadIdx.x; own < plan.rows * kRowCells; own += blockDim.x) {
    const int row = own / kRowCells, column = own % kRowCells * 4;
    const Cell cell = shares.merged(row, column, plan.merge.unit);
    const forward::Place place = place_of(plan, batch, key_head, row);
    if (gridDim.y > 1)
      write_part(plan.merge, cell, place, column);
    else if (column < plan.merge.head_v)
      forward::write_cell(plan.merge, cell, place, column);
  }
}

}  // namespace attention::few_rows

#endif
