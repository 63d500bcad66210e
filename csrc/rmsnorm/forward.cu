// RMSNorm, with an optional residual add. A group of threads takes each row.
#include "../common/rows_device.h"
#include "params.h"

namespace {

using namespace jitops;

constexpr int kWidest = kVectorWidth<Element>;

template <int Width>
JITOPS_DEVICE Vector<float, Width> add(const NormParams& p, Packed<Element, Width> input,
                                       Packed<Element, Width> residual) {
  Vector<float, Width> h = to_float(input), other = to_float(residual);
  JITOPS_UNROLL
  for (int i = 0; i < Width; ++i) h[i] += other[i];
  return p.model_sensitive ? round_to<Element>(h) : h;
}

template <int Width>
JITOPS_DEVICE float sum_of_squares(Vector<float, Width> h) {
  float sum = 0;
  JITOPS_UNROLL
  for (int i = 0; i < Width; ++i) sum += h[i] * h[i];
  return sum;
}

JITOPS_DEVICE float inverse_rms(const NormParams& p, float squares) {
  return jitops::rsqrt(block_reduce(squares, Sum()) * p.inverse_width + p.epsilon);
}

template <int Width>
JITOPS_DEVICE Vector<float, Width> normalise(const NormParams& p, Vector<float, Width> h, float scale,
                                             Packed<Element, Width> narrow_weight) {
  JITOPS_UNROLL
  for (int i = 0; i < Width; ++i) h[i] *= scale;
  if (p.model_sensitive) h = round_to<Element>(h);
  Vector<float, Width> weight = to_float(narrow_weight);
  JITOPS_UNROLL
  for (int i = 0; i < Width; ++i) h[i] *= weight[i] + p.weight_offset;
  return h;
}

// Each thread keeps `Count` vectors in registers, so memory is read once, with all loads in flight together.
template <int Count, bool Add>
JITOPS_DEVICE void norm_held(const NormParams& p) {
  const rows::Row row(p.extent);
  const rows::Share<Count, kWidest> share(row);
  const auto input_row = row.of<kWidest>(p.input), residual_row = row.of<kWidest>(p.residual_in);
  const auto out = row.of<kWidest>(p.out), residual_out = row.of<kWidest>(p.residual_out);
  const rows::Span<const Element, kWidest> weight_row{p.weight};
  await_previous_kernel();
  Vector<Packed<Element>, Count> input = share.read(input_row), residual, weight;
  if (Add) residual = share.read(residual_row);
  // Loaded early, the weight costs no second round trip, but takes registers.
  constexpr bool kEarlyWeight = Count <= 2;
  if (kEarlyWeight) weight = share.read(weight_row);

  Vector<float, kWidest> h[Count];
  float squares = 0;
  JITOPS_UNROLL
  for (int i = 0; i < Count; ++i) {
    h[i] = Add ? add(p, input[i], residual[i]) : to_float(input[i]);
    if (Add && share.valid[i]) residual_out.write(share.column[i], h[i]);
    squares += share.valid[i] ? sum_of_squares(h[i]) : 0;
  }
  const float scale = inverse_rms(p, squares);
  if (!kEarlyWeight) weight = share.read(weight_row);
  JITOPS_UNROLL
  for (int i = 0; i < Count; ++i)
    if (share.valid[i]) out.write(share.column[i], normalise(p, h[i], scale, weight[i]));
}

// For rows of any length. Nothing is written before the second pass, because the residual's output may be its
// input, and holds the sum only rounded.
template <int Width>
JITOPS_DEVICE void norm_streamed(const NormParams& p) {
  const rows::Row row(p.extent);
  const auto input = row.of<Width>(p.input), residual = row.of<Width>(p.residual_in);
  const auto out = row.of<Width>(p.out), residual_out = row.of<Width>(p.residual_out);
  const rows::Span<const Element, Width> weight{p.weight, p.weight_stride};
  const bool has_residual = p.residual_in.data;
  auto sum = [&](int64_t column) {
    return has_residual ? add(p, input.read(column), residual.read(column)) : to_float(input.read(column));
  };
  const int first = threadIdx.x * Width, step = blockDim.x * Width;
  await_previous_kernel();
  float squares = 0;
  JITOPS_NO_UNROLL
  for (int64_t column = first; column < row.width; column += step) squares += sum_of_squares(sum(column));
  const float scale = inverse_rms(p, squares);
  JITOPS_NO_UNROLL
  for (int64_t column = first; column < row.width; column += step) {
    auto h = sum(column);
    if (has_residual) residual_out.write(column, h);
    out.write(column, normalise(p, h, scale, weight.read(column)));
  }
}

}  // namespace

#define KERNEL(name, ...) \
  extern "C" __global__ void __launch_bounds__(1024) name(NormParams p) { __VA_ARGS__(p); }

KERNEL(norm_held_2, norm_held<2, false>)
KERNEL(norm_held_4, norm_held<4, false>)
KERNEL(add_norm_held_2, norm_held<2, true>)
KERNEL(add_norm_held_4, norm_held<4, true>)
KERNEL(norm_streamed, norm_streamed<kWidest>)
KERNEL(norm_strided, norm_streamed<1>)
