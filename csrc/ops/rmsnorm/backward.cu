// RMSNorm's backward. With r = rsqrt(mean(x²) + epsilon) and g the output's gradient:
//   grad_input = r (g w - x r² mean(g w x)),   grad_weight = the sum over rows of g x r.
// Each group of threads takes every so many rows, and sums its share of grad_weight. A second kernel adds
// those shares in a fixed order, so the result is the same on every run.
#include <jitops/rows/device.h>
#include "params.h"

namespace {

using namespace jitops;

template <int Width>
struct Terms {
  Vector<float, Width> g, x, w;

  JITOPS_DEVICE void accumulate(float& squares, float& products) const {
    JITOPS_UNROLL
    for (int i = 0; i < Width; ++i) squares += x[i] * x[i], products += g[i] * w[i] * x[i];
  }
};

// What a row's gradients need of the whole row.
struct Moments {
  float r, correction;

  JITOPS_DEVICE Moments(const BackwardParams& p, float squares, float products) {
    const Vector<float, 2> sums = block_reduce(Vector<float, 2>{squares, products}, Sum());
    __syncthreads();  // before the next row's reduction
    const float inverse_width = approximate_reciprocal(float(p.width));
    r = jitops::rsqrt(sums[0] * inverse_width + p.epsilon);
    correction = sums[1] * inverse_width * r;
  }

  // Returns the input's gradient.
  template <int Width>
  JITOPS_DEVICE Vector<float, Width> apply(const BackwardParams& p, Terms<Width> terms,
                                           Vector<float, Width>& grad_weight) const {
    Vector<float, Width> unit, grad_input;
    JITOPS_UNROLL
    for (int i = 0; i < Width; ++i) {
      unit[i] = terms.x[i] * r;
      grad_input[i] = r * (terms.g[i] * terms.w[i] - unit[i] * correction);
    }
    if (p.model_sensitive) unit = round_to<Element>(unit);
    JITOPS_UNROLL
    for (int i = 0; i < Width; ++i) grad_weight[i] += terms.g[i] * unit[i];
    return grad_input;
  }
};

template <int Width, class Value>
JITOPS_DEVICE rows::Span<Value, Width> span(const rows::View<Value>& view, int64_t row) {
  return {view.data + row * view.x_stride, view.column_stride};
}

// Calls `visit(row, is_real)`. All of a block's threads go round equally often, as reductions need.
template <class Visit>
JITOPS_DEVICE void for_each_row(const BackwardParams& p, Visit visit) {
  JITOPS_NO_UNROLL
  for (int64_t first = blockIdx.x * blockDim.y; first < p.row_count; first += gridDim.x * blockDim.y) {
    const bool is_real = first + threadIdx.y < p.row_count;
    visit(is_real ? first + threadIdx.y : first, is_real);
  }
}

template <int Width>
JITOPS_DEVICE rows::Span<float, Width> own_partials(const BackwardParams& p) {
  return {p.partials + (blockIdx.x * blockDim.y + threadIdx.y) * p.partial_stride, 1};
}

// A thread holds its share of a row. With a small one, it has the registers to keep the weight too, and to
// fetch the next row while this one is reduced and written.
template <class Share>
JITOPS_DEVICE void held(const BackwardParams& p) {
  constexpr int kCount = Share::kCount, kWidth = Share::kWidth, kPiece = Share::kPiece;
  constexpr bool kRoomy = kCount * kWidth == kBackwardHeld;
  const Share share(rows::Row({~0u, p.width}));
  const rows::Span<const Weight, kPiece> weight_row{p.weight};
  Vector<typename Share::template Stored<Element>, kCount> g = {}, x = {};
  Vector<typename Share::template Stored<Weight>, kCount> weight;
  auto fetch = [&](int64_t row) {
    g = share.read(span<kPiece>(p.grad_out, row)), x = share.read(span<kPiece>(p.input, row));
  };
  auto fetch_if_real = [&](int64_t row) {
    if (row < p.row_count) fetch(row);
  };
  await_previous_kernel();
  // A wide weight has no conversion to await it before the loop, so it goes first and arrives with the row.
  // In the loop, that wait would also be for the next row's loads, which share its counter.
  constexpr bool kWeightFirst = sizeof(Weight) > sizeof(Element);
  if (kRoomy && kWeightFirst) weight = share.read(weight_row);
  if (kRoomy) fetch_if_real(blockIdx.x * blockDim.y + threadIdx.y);
  if (kRoomy && !kWeightFirst) weight = share.read(weight_row);
  Vector<float, kWidth> grad_weight[kCount] = {};
  for_each_row(p, [&](int64_t row, bool is_real) {
    if (!kRoomy) fetch(row);
    const auto this_g = g, this_x = x;
    auto terms = [&](int i) {
      return Terms<kWidth>{to_float(this_g[i]), to_float(this_x[i]),
                           to_float(kRoomy ? weight[i] : share.read(weight_row, i))};
    };
    if (kRoomy) fetch_if_real(row + gridDim.x * blockDim.y);
    float squares = 0, products = 0;
    JITOPS_UNROLL
    for (int i = 0; i < kCount; ++i)
      if (share.valid[i]) terms(i).accumulate(squares, products);
    const Moments moments(p, squares, products);
    JITOPS_UNROLL
    for (int i = 0; i < kCount; ++i)
      if (is_real && share.valid[i])
        share.write(span<kPiece>(p.grad_input, row), i, moments.apply(p, terms(i), grad_weight[i]));
  });
  JITOPS_UNROLL
  for (int i = 0; i < kCount; ++i) share.write(own_partials<kPiece>(p), i, grad_weight[i]);
}

// For any width: each row is read twice, and the partial sums stay in memory.
template <int Width>
JITOPS_DEVICE void streamed(const BackwardParams& p) {
  auto for_each_column = [&](auto visit) {
    JITOPS_NO_UNROLL
    for (int64_t column = threadIdx.x * Width; column < p.width; column += blockDim.x * Width) visit(column);
  };
  const auto partials = own_partials<Width>(p);
  const rows::Span<const Weight, Width> weight{p.weight, p.weight_stride};
  await_previous_kernel();
  for_each_column([&](int64_t column) { partials.write(column, {}); });
  for_each_row(p, [&](int64_t row, bool is_real) {
    auto terms = [&](int64_t column) {
      return Terms<Width>{to_float(span<Width>(p.grad_out, row).read(column)),
                          to_float(span<Width>(p.input, row).read(column)), to_float(weight.read(column))};
    };
    float squares = 0, products = 0;
    for_each_column([&](int64_t column) { terms(column).accumulate(squares, products); });
    const Moments moments(p, squares, products);
    if (!is_real) return;
    for_each_column([&](int64_t column) {
      Vector<float, Width> grad_weight = to_float(partials.read(column));
      span<Width>(p.grad_input, row).write(column, moments.apply(p, terms(column), grad_weight));
      partials.write(column, grad_weight);
    });
  });
}

// A block's x axis runs along the columns, and its y axis over their partial sums.
JITOPS_DEVICE void sum(const WeightGradientParams& p) {
  constexpr int kColumns = kSummingThreads * kSummedWidth;
  __shared__ Vector<float, kSummedWidth> totals[kMaxSummingRows][kSummingThreads];
  const int64_t first = int64_t(blockIdx.x) * kColumns, column = first + threadIdx.x * kSummedWidth;
  const uint32_t count = column < p.width ? p.partial_count : 0;
  Vector<float, kSummedWidth> total = {};
  await_previous_kernel();
  constexpr int kInFlight = 4;
  JITOPS_NO_UNROLL
  for (uint32_t row = threadIdx.y; row < count; row += kInFlight * blockDim.y) {
    Packed<float, kSummedWidth> loaded[kInFlight];
    auto own = [&](int i) { return row + i * blockDim.y; };
    JITOPS_UNROLL
    for (int i = 0; i < kInFlight; ++i)
      loaded[i] =
          load<kSummedWidth>(p.partials + (own(i) < count ? own(i) : row) * p.partial_stride + column);
    JITOPS_UNROLL
    for (int i = 0; i < kInFlight; ++i)
      if (own(i) < count) total = Sum()(total, to_float(loaded[i]));
  }
  totals[threadIdx.y][threadIdx.x] = total;
  __syncthreads();
  const uint32_t own = threadIdx.y * kSummingThreads + threadIdx.x;
  if (own >= kColumns || first + own >= p.width) return;
  float result = 0;
  for (uint32_t row = 0; row < blockDim.y; ++row)
    result += totals[row][own / kSummedWidth][own % kSummedWidth];
  p.grad_weight[first + own] = from_float<Weight>(result);
}

}  // namespace

#define HELD_KERNEL(name, ...)                                                            \
  extern "C" __global__ void __launch_bounds__(kBackwardThreads) name(BackwardParams p) { \
    held<__VA_ARGS__>(p);                                                                 \
  }

HELD_KERNEL(backward_held, rows::Share<kBackwardHeld / kWidest, kWidest>)
HELD_KERNEL(backward_held_wide, rows::Share<kBackwardHeldWide / kWidest, kWidest>)
HELD_KERNEL(backward_1_unaligned, rows::Pieces<kBackwardHeld / rows::kGatheredWidth, 1>)
HELD_KERNEL(backward_2_unaligned, rows::Pieces<kBackwardHeld / rows::kGatheredWidth, 2>)
HELD_KERNEL(backward_wide_1_unaligned, rows::Pieces<kBackwardHeldWide / rows::kGatheredWidth, 1>)
HELD_KERNEL(backward_wide_2_unaligned, rows::Pieces<kBackwardHeldWide / rows::kGatheredWidth, 2>)
JITOPS_ROW_KERNEL(backward_streamed, BackwardParams, streamed<kWidest>)
JITOPS_ROW_KERNEL(backward_strided, BackwardParams, streamed<1>)
JITOPS_ROW_KERNEL(sum_partials, WeightGradientParams, sum)
