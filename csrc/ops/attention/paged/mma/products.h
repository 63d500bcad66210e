// The two products of a step, from rows as they are stored.
//
// ldmatrix deals out pairs of bytes, so a lane gets four fp8 codes where it would get two 16-bit elements. Of
// each 16 features it then has the four from 4 * lane_in_row() on. The queries and the sums follow that
// order.
#pragma once

#include "../results.h"
#include "ring.h"

namespace attention::paged::mma {

using jitops::tiles::mma::load_operand;
using jitops::tiles::mma::multiply_add;
using jitops::tiles::mma::Operand;
using Scores = Tile<T::kRows, T::kStep>;
using Sums = WeightedSums<T::kRows, kHeadV>;

// Of an operand, as ldmatrix gives it.
inline constexpr int kOperandBytes = 32, kOperandsPerLoad = kIsQuantised ? 2 : 1;

template <bool Crossed>
JITOPS_DEVICE jitops::Packed<Element, 4> widened_word(uint32_t codes) {
  if constexpr (kIsQuantised)
    return widened<Crossed>(jitops::bit_cast<jitops::Packed<Stored, 4 / sizeof(Stored)>>(codes));
  return {};
}

class Queries {
 public:
  JITOPS_DEVICE Queries(const Plan& plan, const Target& target) {
    repeat<2>([&](int r) {
      if (kIsQuantised && plan.p.coded_q.data)
        read_row(r, row_in(plan.p.coded_q, plan, target, row_of(r)), plan.p.head_qk);
      else
        read_row(r, row_in(plan.p.q, plan, target, row_of(r)), plan.p.head_qk);
    });
  }

  // Once the loads have had their time.
  JITOPS_DEVICE void widen(const Params& p) {
    if (!kIsQuantised || !p.coded_q.data) return;
    repeat<kHeadQK / 16 * 2>([&](int i) {
      uint32_t* quarters = operands_[i / 2].quarters + i % 2;
      const auto pairs = widened_word<false>(quarters[0]);
      quarters[0] = pairs.words[0], quarters[2] = pairs.words[1];
    });
  }

  JITOPS_DEVICE Scores dot(const char* keys) const {
    const int first = place_of(threadIdx.x / 16 * 8 + threadIdx.x % 8, threadIdx.x / 8 % 2 * 16);
    Scores dots{};
    repeat<kHeadQK / 16 / kOperandsPerLoad>([&](int load) {
      repeat<T::kStep / 16>([&](int across) {
        const Operand stored = load_operand<false>(keys + further(first, 16 * across, load * kOperandBytes));
        if (!kIsQuantised) return multiply_add<Element>(dots, 0, across, operands_[load], stored);
        repeat<kOperandsPerLoad>([&](int i) {
          const auto upper = widened_word<false>(stored.quarters[i]),
                     lower = widened_word<false>(stored.quarters[2 + i]);
          multiply_add<Element>(dots, 0, across, operands_[kOperandsPerLoad * load + i],
                                {{upper.words[0], upper.words[1], lower.words[0], lower.words[1]}});
        });
      });
    });
    return dots;
  }

 private:
  template <class Type>
  JITOPS_DEVICE void read_row(int r, const Type* row, int width) {
    const int first = (kIsQuantised ? 4 : 2) * lane_in_row(), left = row ? padded_width(width) - first : 0;
    row += first;
    repeat<kHeadQK / 16>([&](int depth) {
      auto word = [&](int column) {
        return column < left ? *reinterpret_cast<const uint32_t*>(row + column) : 0;
      };
      uint32_t* quarters = operands_[depth].quarters + r;
      quarters[0] = word(16 * depth);
      quarters[2] = sizeof(Type) == 1 ? 0 : word(16 * depth + (kIsQuantised ? 2 : 8));
    });
  }

  Operand operands_[kHeadQK / 16];
};

JITOPS_DEVICE void add_weighted(Sums& sums, const Scores& weights, const char* values) {
  const int first = place_of(threadIdx.x % 16, threadIdx.x / 16 * 16);
  repeat<T::kStep / 16>([&](int depth) {
    Operand own;
    repeat<4>([&](int i) {
      own.quarters[i] = jitops::tiles::mma::narrow_pair<Element>(weights, i % 2, 4 * depth + i / 2 * 2);
    });
    repeat<kHeadV / 16 / kOperandsPerLoad>([&](int load) {
      const Operand stored = load_operand<true>(values + further(first, 16 * depth, load * kOperandBytes));
      if (!kIsQuantised) return multiply_add<Element>(sums, 0, load, own, stored);
      // A word has two features of two keys. The even features make one product, and the odd ones another.
      repeat<kOperandsPerLoad>([&](int i) {
        const auto upper = widened_word<true>(stored.quarters[2 * i]),
                   lower = widened_word<true>(stored.quarters[2 * i + 1]);
        multiply_add<Element>(sums, 0, kOperandsPerLoad * load + i, own,
                              {{upper.words[0], lower.words[0], upper.words[1], lower.words[1]}});
      });
    });
  });
}

template <class Visit>
JITOPS_DEVICE void each_run_of(const Sums& sums, int r, Visit visit) {
  if (!kIsQuantised) return each_run(sums, r, visit);
  repeat<kHeadV / 16>([&](int i) {
    visit(
        jitops::Vector<float, 4>{sums(r, 4 * i), sums(r, 4 * i + 2), sums(r, 4 * i + 1), sums(r, 4 * i + 3)},
        16 * i + 4 * lane_in_row());
  });
}

}  // namespace attention::paged::mma
