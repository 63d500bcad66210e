// RMSNorm of a row, with an optional residual add, up to its unrounded result. A group of threads takes each
// row.
#pragma once

#include <jitops/rows/device.h>
#include "params.h"

namespace rmsnorm {

using jitops::Packed;
using jitops::Vector;

template <int Width>
JITOPS_DEVICE Vector<float, Width> add(const NormParams& p, Vector<float, Width> h,
                                       Vector<float, Width> other) {
  JITOPS_UNROLL
  for (int i = 0; i < Width; ++i) h[i] += other[i];
  return p.model_sensitive ? jitops::round_to<Element>(h) : h;
}

template <int Width>
JITOPS_DEVICE float sum_of_squares(Vector<float, Width> h) {
  float sum = 0;
  JITOPS_UNROLL
  for (int i = 0; i < Width; ++i) sum += h[i] * h[i];
  return sum;
}

JITOPS_DEVICE float inverse_rms(const NormParams& p, float squares) {
  return jitops::rsqrt(jitops::block_reduce(squares, jitops::Sum()) * p.inverse_width + p.epsilon);
}

template <int Width>
JITOPS_DEVICE Vector<float, Width> normalise(const NormParams& p, Vector<float, Width> h, float scale,
                                             Vector<float, Width> weight) {
  JITOPS_UNROLL
  for (int i = 0; i < Width; ++i) h[i] *= scale;
  if (p.model_sensitive) h = jitops::round_to<Element>(h);
  JITOPS_UNROLL
  for (int i = 0; i < Width; ++i) h[i] *= weight[i] + p.weight_offset;
  return h;
}

// Each thread keeps its share of a row in registers, so memory is read once, with all loads in flight
// together.
template <class Share>
struct HeldRow {
  static constexpr int kCount = Share::kCount, kWidth = Share::kWidth, kPiece = Share::kPiece;
  // Pieces of a weight, or four vectors of one that is wider than the row, do not fit in registers beside it.
  static constexpr bool kHoldsWeight = kPiece == kWidth && (kCount <= 2 || sizeof(Weight) <= sizeof(Element));
  // Loaded early, the weight costs no second round trip, but takes registers.
  static constexpr bool kEarlyWeight = kHoldsWeight && kCount <= 2;

  rows::Row row;
  Share share;
  Vector<float, kWidth> h[kCount];
  Vector<typename Share::template Stored<Weight>, kCount> weight;
  float scale;

  // Writes the residual. The share is made with `options`.
  template <class... Options>
  JITOPS_DEVICE HeldRow(const NormParams& p, bool adds, Options... options)
      : row(p.extent), share(row, options...) {
    const auto input_row = row.of<kPiece>(p.input), residual_row = row.of<kPiece>(p.residual_in);
    const auto residual_out = row.of<kPiece>(p.residual_out);
    jitops::await_previous_kernel();
    decltype(share.read(input_row)) input = share.read(input_row), residual;
    if (adds) residual = share.read(residual_row);
    if (kEarlyWeight) weight = share.read(weight_row(p));

    float squares = 0;
    JITOPS_UNROLL
    for (int i = 0; i < kCount; ++i) {
      h[i] = adds ? add(p, to_float(input[i]), to_float(residual[i])) : to_float(input[i]);
      if (adds) share.write(residual_out, i, h[i]);
      squares += share.valid[i] ? sum_of_squares(h[i]) : 0;
    }
    scale = inverse_rms(p, squares);
    if (kHoldsWeight && !kEarlyWeight) weight = share.read(weight_row(p));
  }

  JITOPS_DEVICE Vector<float, kWidth> result(const NormParams& p, int i) const {
    return normalise(p, h[i], scale, to_float(kHoldsWeight ? weight[i] : share.read(weight_row(p), i)));
  }

  JITOPS_DEVICE void write_results(const NormParams& p) const {
    const auto out = row.of<kPiece>(p.out);
    JITOPS_UNROLL
    for (int i = 0; i < kCount; ++i)
      if (share.valid[i]) share.write(out, i, result(p, i));
  }

  static JITOPS_DEVICE rows::Span<const Weight, kPiece> weight_row(const NormParams& p) { return {p.weight}; }
};

template <class Share, bool Add>
JITOPS_DEVICE void held(const NormParams& p) {
  HeldRow<Share>(p, Add).write_results(p);
}

template <int Piece, bool Add>
JITOPS_DEVICE void held_pieces(const NormParams& p) {
  held<rows::Pieces<held_in_pieces(Piece, Add), Piece>, Add>(p);
}

// For rows of any length, which are read twice. Nothing is written before a column's last read, because the
// residual's output may be its input, and holds the sum only rounded.
template <int Width>
struct StreamedRow {
  const NormParams& p;
  rows::Row row;
  float scale;

  JITOPS_DEVICE explicit StreamedRow(const NormParams& p) : p(p), row(p.extent) {
    jitops::await_previous_kernel();
    float squares = 0;
    for_each_column([&](int64_t column) { squares += sum_of_squares(sum(column)); });
    scale = inverse_rms(p, squares);
  }

  template <class Visit>
  JITOPS_DEVICE void for_each_column(Visit visit) const {
    JITOPS_NO_UNROLL
    for (int64_t column = threadIdx.x * Width; column < row.width; column += blockDim.x * Width)
      visit(column);
  }

  JITOPS_DEVICE Vector<float, Width> sum(int64_t column) const {
    const auto input = to_float(row.of<Width>(p.input).read(column));
    return p.residual_in.data ? add(p, input, to_float(row.of<Width>(p.residual_in).read(column))) : input;
  }

  JITOPS_DEVICE Vector<float, Width> result(int64_t column, Vector<float, Width> h) const {
    return normalise(p, h, scale,
                     to_float(rows::Span<const Weight, Width>{p.weight, p.weight_stride}.read(column)));
  }

  // Writes whichever outputs there are, and returns the result.
  JITOPS_DEVICE Vector<float, Width> finish(int64_t column) const {
    const auto h = sum(column), y = result(column, h);
    if (p.residual_in.data) row.of<Width>(p.residual_out).write(column, h);
    if (p.out.data) row.of<Width>(p.out).write(column, y);
    return y;
  }
};

template <int Width>
JITOPS_DEVICE void streamed(const NormParams& p) {
  const StreamedRow<Width> norm(p);
  norm.for_each_column([&](int64_t column) { norm.finish(column); });
}

}  // namespace rmsnorm
