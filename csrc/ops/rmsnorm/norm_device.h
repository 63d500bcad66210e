// RMSNorm of a row, with an optional residual add, up to its unrounded result. A group of threads takes each
// row.
#pragma once

#include <jitops/rows/device.h>
#include "params.h"

namespace rmsnorm {

using jitops::Packed;
using jitops::Vector;

template <int Width>
JITOPS_DEVICE Vector<float, Width> add(const NormParams& p, Packed<Element, Width> input,
                                       Packed<Element, Width> residual) {
  Vector<float, Width> h = to_float(input), other = to_float(residual);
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
                                             Packed<Weight, Width> stored_weight) {
  JITOPS_UNROLL
  for (int i = 0; i < Width; ++i) h[i] *= scale;
  if (p.model_sensitive) h = jitops::round_to<Element>(h);
  Vector<float, Width> weight = to_float(stored_weight);
  JITOPS_UNROLL
  for (int i = 0; i < Width; ++i) h[i] *= weight[i] + p.weight_offset;
  return h;
}

// Each thread keeps `Count` vectors in registers, so memory is read once, with all loads in flight together.
template <int Count, bool Add>
struct HeldRow {
  // Four vectors of a weight that is wider than the row do not fit in registers beside it.
  static constexpr bool kHoldsWeight = Count <= 2 || sizeof(Weight) <= sizeof(Element);

  rows::Row row;
  rows::Share<Count, kWidest> share;
  Vector<float, kWidest> h[Count];
  Vector<Packed<Weight, kWidest>, Count> weight;
  float scale;

  // Writes the residual.
  JITOPS_DEVICE explicit HeldRow(const NormParams& p) : row(p.extent), share(row) {
    const auto input_row = row.of<kWidest>(p.input), residual_row = row.of<kWidest>(p.residual_in);
    const auto residual_out = row.of<kWidest>(p.residual_out);
    const rows::Span<const Weight, kWidest> weight_row{p.weight};
    jitops::await_previous_kernel();
    Vector<Packed<Element>, Count> input = share.read(input_row), residual;
    if (Add) residual = share.read(residual_row);
    // Loaded early, the weight costs no second round trip, but takes registers.
    constexpr bool kEarlyWeight = Count <= 2;
    if (kEarlyWeight) weight = share.read(weight_row);

    float squares = 0;
    JITOPS_UNROLL
    for (int i = 0; i < Count; ++i) {
      h[i] = Add ? add(p, input[i], residual[i]) : to_float(input[i]);
      if (Add && share.valid[i]) residual_out.write(share.column[i], h[i]);
      squares += share.valid[i] ? sum_of_squares(h[i]) : 0;
    }
    scale = inverse_rms(p, squares);
    if (kHoldsWeight && !kEarlyWeight) weight = share.read(weight_row);
  }

  JITOPS_DEVICE Vector<float, kWidest> result(const NormParams& p, int i) const {
    return normalise(p, h[i], scale,
                     kHoldsWeight ? weight[i] : jitops::load<kWidest>(p.weight + share.column[i]));
  }
};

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
    const auto input = row.of<Width>(p.input).read(column);
    return p.residual_in.data ? add(p, input, row.of<Width>(p.residual_in).read(column)) : to_float(input);
  }

  JITOPS_DEVICE Vector<float, Width> result(int64_t column, Vector<float, Width> h) const {
    return normalise(p, h, scale, rows::Span<const Weight, Width>{p.weight, p.weight_stride}.read(column));
  }

  // Writes whichever outputs there are, and returns the result.
  JITOPS_DEVICE Vector<float, Width> finish(int64_t column) const {
    const auto h = sum(column), y = result(column, h);
    if (p.residual_in.data) row.of<Width>(p.residual_out).write(column, h);
    if (p.out.data) row.of<Width>(p.out).write(column, y);
    return y;
  }
};

}  // namespace rmsnorm
