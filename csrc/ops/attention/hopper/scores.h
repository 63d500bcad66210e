// The changes to a fragment of scores. The forward's rows are queries, and the backward's are keys.
#pragma once

#include <jitops/sm90/tiles.h>

#include "../dropout.h"
#include "../exponents.h"
#include "changes.h"

namespace attention {

// A value for each of a thread's two rows.
template <class Value>
using ByRow = jitops::Vector<Value, 2>;

// The soft cap's tanh, in the series' unit. A value has the same bits whichever path its warp takes.
template <int Columns>
JITOPS_DEVICE void squash(sm90::Fragment<Columns>& dots, const TanhSeries& series) {
  constexpr int kAtOnce = Columns < 32 ? Columns / 2 : 16;  // for which there are spare registers
  auto v_of = [&](float dot) { return fmaf(dot, dot, -series.centre); };
  // Of floats above a negative one, and of the NaN that arithmetic makes, the bits are less.
  const uint32_t least_bits = __float_as_uint(series.highest_v);
  JITOPS_UNROLL
  for (int first = 0; first < dots.kCount; first += kAtOnce) {
    float factors[kAtOnce];
    uint32_t bits = least_bits;
    JITOPS_UNROLL
    for (int i = 0; i < kAtOnce; ++i) {
      const float v = v_of(dots[first + i]);
      factors[i] = fmaf(-v, fmaf(v, v, series.linear), series.constant);
      bits = min(bits, __float_as_uint(v));
    }
    if (__builtin_expect(__any_sync(~0u, bits < least_bits), 0)) {
      JITOPS_UNROLL
      for (int i = 0; i < kAtOnce; ++i) {
        float& dot = dots[first + i];
        asm volatile("" : "+f"(dot));  // or each v would be kept for this
        const float power = jitops::approximate_exp2(dot * (series.into_cap * 2 * kLog2E));
        const float tanh = fmaf(-2, jitops::approximate_reciprocal(power + 1), 1);
        if (__float_as_uint(v_of(dot)) < least_bits) dot = tanh, factors[i] = series.inverse_unit;
      }
    }
    JITOPS_UNROLL
    for (int i = 0; i < kAtOnce; ++i) dots[first + i] = rounded_product(dots[first + i], factors[i]);
  }
}

// bias(i) is that of value i. If Hiding, a bias of -inf prevails over a NaN.
template <bool Hiding, int Columns, class Bias>
JITOPS_DEVICE void add_bias(sm90::Fragment<Columns>& scores, const Changes& changes, Bias bias) {
  // In assembly, or the branches that lead here would each get registers for a second fragment.
  JITOPS_UNROLL
  for (int i = 0; i < scores.kCount; ++i) {
    const float term = bias(i);
    asm volatile("fma.rn.f32 %0, %0, %1, %2;" : "+f"(scores[i]) : "f"(changes.factor), "f"(term));
    if (Hiding)
      asm volatile("{.reg .pred p; setp.eq.f32 p, %1, 0fFF800000; selp.f32 %0, %1, %0, p;}"
                   : "+f"(scores[i])
                   : "f"(term));
  }
}

// The warp's rows start at the tile's `query` and `key`.
template <bool RowsAreKeys, int Columns, class Tile>
JITOPS_DEVICE void add_pair_bias(sm90::Fragment<Columns>& scores, const Changes& changes, const Tile& tile,
                                 int query, int key) {
  jitops::Vector<float, 8> square;
  add_bias<!RowsAreKeys>(scores, changes, [&](int i) {
    if (i % 8 == 0)
      square = to_float(RowsAreKeys ? sm90::get_square<true>(tile, query + 2 * i, key)
                                    : sm90::get_square(tile, query, key + 2 * i));
    return square[i % 8];
  });
}

// `diagonal` is the column, of each row, whose distance is 0.
template <int Columns>
JITOPS_DEVICE void add_alibi(sm90::Fragment<Columns>& scores, const Changes& changes, ByRow<float> slopes,
                             ByRow<int> diagonal) {
  const ByRow<float> ahead{float(diagonal[0] - scores.column(0)), float(diagonal[1] - scores.column(0))};
  JITOPS_UNROLL
  for (int i = 0; i < scores.kCount; ++i) {
    const float score = kHasBias ? scores[i] : rounded_product(scores[i], changes.factor);
    scores[i] = fmaf(-slopes[scores.half(i)], fabsf(ahead[scores.half(i)] - (i / 4 * 8 + i % 2)), score);
  }
}

// Which values of a fragment dropout keeps. They are drawn while the tensor cores make the fragment.
template <int Columns>
class Survivors {
 public:
  JITOPS_DEVICE void draw(const Changes& changes, ByRow<uint32_t> row_hashes, const uint32_t* column_hashes) {
    using Fragment = sm90::Fragment<Columns>;
    const uint32_t threshold = Dropout::threshold_of(changes.extras);
    JITOPS_UNROLL
    for (int i = Fragment::kCount - 1; i >= 0; --i) {
      const uint2 pair = *reinterpret_cast<const uint2*>(column_hashes + Fragment::column(i & ~3));
      const uint32_t drawn = Dropout::draw(row_hashes[Fragment::half(i)], i % 2 ? pair.y : pair.x, threshold);
      // The comparison is a carry, which is shifted in. The threshold is not 0.
      asm("{.reg .u32 rest; add.cc.u32 rest, %1, %2; addc.u32 %0, %0, %0;}"
          : "+r"(words_[i / 32])
          : "r"(drawn), "r"(-threshold));
    }
    JITOPS_UNROLL
    for (uint32_t& word : words_) asm volatile("" : "+r"(word)::"memory");
  }

  JITOPS_DEVICE float kept(int i, float value) const {
    return !kHasDropout || words_[i / 32] & 1u << i % 32 ? value : 0;
  }

 private:
  uint32_t words_[(Columns + 63) / 64] = {};
};

}  // namespace attention
