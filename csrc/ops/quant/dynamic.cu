// Quantisation with a scale for each row or group, optionally of act(first half) * second half.
#include "../activation/functions.h"
#include "params.h"
#include "target_device.h"

namespace {

using namespace jitops;

constexpr int kWidest = kVectorWidth<Element>;

JITOPS_DEVICE float ceiling(const DynamicParams& p) { return p.amax_ceiling ? *p.amax_ceiling : INFINITY; }

// Waits for the previous kernel, which may have written the limit.
JITOPS_DEVICE rows::Row limited_row(const DynamicParams& p, uint32_t block) {
  rows::Row row(p.extent, block);
  await_previous_kernel();
  if (p.row_limit && row.of<1>(p.target.scales).data - p.first_scale >= *p.row_limit * p.scales_per_limit)
    row.width = 0;
  return row;
}

// Under a limit, a column of shuffled scales holds only the rows that are written. Other scales keep their
// stride of 1.
JITOPS_DEVICE quant::Target packed_target(const DynamicParams& p) {
  quant::Target target = p.target;
  if (p.row_limit) {
    const int64_t limit = *p.row_limit * p.scales_per_limit;
    if (limit < target.scales.column_stride) target.scales.column_stride = limit;
  }
  return target;
}

// For a kernel that learns its activation from its parameters.
constexpr int kAnyActivation = -1;

template <int Kind, int Width>
JITOPS_DEVICE Vector<float, Width> activated(int kind, Vector<float, Width> values) {
  if constexpr (Kind == kAnyActivation) {
    return kind == kSilu   ? activated<kSilu>(kind, values)
           : kind == kGelu ? activated<kGelu>(kind, values)
                           : activated<kGeluTanh>(kind, values);
  } else {
    JITOPS_UNROLL
    for (int j = 0; j < Width; ++j) values[j] = activate<Kind>(values[j]);
    return values;
  }
}

template <int Kind, class Share>
JITOPS_DEVICE quant::Held<Share> read(const DynamicParams& p, const rows::Row& row, const Share& share) {
  auto span = row.of<Share::kPiece>(p.input);
  decltype(share.read(span)) first = share.read(span), second;
  span.data += p.extent.width;
  if (Kind != kNoActivation) second = share.read(span);
  quant::Held<Share> values;
  JITOPS_UNROLL
  for (int i = 0; i < Share::kCount; ++i) {
    values[i] = to_float(first[i]);
    if constexpr (Kind != kNoActivation) {
      const auto factors = to_float(second[i]);
      values[i] = activated<Kind>(p.activation, values[i]);
      JITOPS_UNROLL
      for (int j = 0; j < Share::kWidth; ++j) values[i][j] *= factors[j];
    }
  }
  return values;
}

template <class Share>
JITOPS_DEVICE void per_row(const DynamicParams& p) {
  const rows::Row row = limited_row(p, blockIdx.x);
  const Share share(row);
  quant::write_row(p.target, row, share, read<kNoActivation>(p, row, share), ceiling(p));
}

// Groups are independent, so a row is cut into tiles, and even a single row spreads over the GPU.
// Packing has a kernel of its own, since a stride that is not a constant takes registers.
template <int Kind, bool Packs = false>
JITOPS_DEVICE void per_group(const DynamicParams& p) {
  const rows::Row row = limited_row(p, blockIdx.x / p.tiles);
  const rows::Share<kTileVectors, kWidest> share(row, blockIdx.x % p.tiles);
  quant::write_groups(Packs ? packed_target(p) : p.target, row, share, read<Kind>(p, row, share), ceiling(p));
}

template <int Kind, int Piece>
JITOPS_DEVICE void per_group_in_pieces(const DynamicParams& p) {
  const rows::Row row = limited_row(p, blockIdx.x / p.tiles);
  const rows::Pieces<tile_in_pieces(Kind != kNoActivation), Piece, true> share(row, blockIdx.x % p.tiles,
                                                                               quant::team_for(p.target));
  quant::write_groups(packed_target(p), row, share, read<Kind>(p, row, share), ceiling(p));
}

JITOPS_DEVICE void streamed(const DynamicParams& p) {
  const rows::Row row = limited_row(p, blockIdx.x);
  const auto input = row.of<1>(p.input);
  auto value = [&](int64_t column) {
    const float x = to_float(*input.at(column));
    if (p.activation == kNoActivation) return x;
    return activate(p.activation, x) * to_float(*input.at(p.extent.width + column));
  };
  quant::write_streamed(packed_target(p), row, p.extent.width, ceiling(p), value, value);
}

}  // namespace

JITOPS_ROW_KERNEL(per_row_2, DynamicParams, per_row<rows::Share<2, kWidest>>)
JITOPS_ROW_KERNEL(per_row_4, DynamicParams, per_row<rows::Share<4, kWidest>>)
JITOPS_ROW_KERNEL(per_group_plain, DynamicParams, per_group<kNoActivation>)
JITOPS_ROW_KERNEL(per_group_packed, DynamicParams, per_group<kNoActivation, true>)
JITOPS_ROW_KERNEL(per_group_silu, DynamicParams, per_group<kSilu>)
JITOPS_ROW_KERNEL(per_group_gelu, DynamicParams, per_group<kGelu>)
JITOPS_ROW_KERNEL(per_group_gelu_tanh, DynamicParams, per_group<kGeluTanh>)
JITOPS_ROW_KERNEL(per_row_1_unaligned, DynamicParams, per_row<rows::Pieces<held_in_pieces(1), 1>>)
JITOPS_ROW_KERNEL(per_row_2_unaligned, DynamicParams, per_row<rows::Pieces<held_in_pieces(2), 2>>)
JITOPS_ROW_KERNEL(per_group_1_unaligned, DynamicParams, per_group_in_pieces<kNoActivation, 1>)
JITOPS_ROW_KERNEL(per_group_2_unaligned, DynamicParams, per_group_in_pieces<kNoActivation, 2>)
JITOPS_ROW_KERNEL(activated_1_unaligned, DynamicParams, per_group_in_pieces<kAnyActivation, 1>)
JITOPS_ROW_KERNEL(activated_2_unaligned, DynamicParams, per_group_in_pieces<kAnyActivation, 2>)
JITOPS_ROW_KERNEL(dynamic_strided, DynamicParams, streamed)
