// RMSNorm whose unrounded result is quantised, with a scale for each row or group, or a given one.
#include "../quant/target_device.h"
#include "norm_device.h"
#include "quantised_params.h"

namespace {

template <int Width>
JITOPS_DEVICE jitops::Vector<float, Width> before_scaling(const QuantisedParams& p,
                                                          jitops::Vector<float, Width> y) {
  return p.rounds_first ? jitops::round_to<Element>(y) : y;
}

template <class Share>
JITOPS_DEVICE void quantise(const QuantisedParams& p, const rmsnorm::HeldRow<Share>& norm) {
  constexpr int kCount = Share::kCount, kPiece = Share::kPiece;
  quant::Held<Share> y;
  JITOPS_UNROLL
  for (int i = 0; i < kCount; ++i) y[i] = norm.result(p.norm, i);
  if (p.norm.out.data) {
    JITOPS_UNROLL
    for (int i = 0; i < kCount; ++i) norm.share.write(norm.row.template of<kPiece>(p.norm.out), i, y[i]);
  }
  if (p.given_scale) {
    JITOPS_UNROLL
    for (int i = 0; i < kCount; ++i) y[i] = before_scaling(p, y[i]);
    quant::write_codes(norm.row.template of<kPiece>(p.target.codes), norm.share, y, *p.given_scale);
  } else if (p.target.group == p.norm.extent.width) {
    quant::write_row(p.target, norm.row, norm.share, y);
  } else {
    quant::write_groups(p.target, norm.row, norm.share, y);
  }
}

template <int Count, bool Add>
JITOPS_DEVICE void held(const QuantisedParams& p) {
  quantise(p, rmsnorm::HeldRow<rows::Share<Count, kWidest>>(p.norm, Add));
}

template <int Piece>
JITOPS_DEVICE void held_pieces(const QuantisedParams& p) {
  using Pieces = rows::Pieces<held_in_pieces(Piece, true), Piece, true>;
  const bool has_groups = !p.given_scale && p.target.group != p.norm.extent.width;
  const uint32_t team = has_groups ? quant::team_for(p.target) : Pieces::widest_team();
  quantise(p, rmsnorm::HeldRow<Pieces>(p.norm, p.norm.residual_in.data != nullptr, 0, team));
}

JITOPS_DEVICE void streamed(const QuantisedParams& p) {
  const rmsnorm::StreamedRow<1> norm(p.norm);
  if (p.given_scale) {
    const float inverse = 1 / *p.given_scale;
    return norm.for_each_column([&](int64_t column) {
      norm.row.of<1>(p.target.codes)
          .write(column, quant::times(before_scaling(p, norm.finish(column)), inverse));
    });
  }
  quant::write_streamed(
      p.target, norm.row, p.norm.extent.width, INFINITY,
      [&](int64_t column) { return norm.result(column, norm.sum(column))[0]; },
      [&](int64_t column) { return norm.finish(column)[0]; });
}

}  // namespace

JITOPS_ROW_KERNEL(quantised_held_2, QuantisedParams, held<2, false>)
JITOPS_ROW_KERNEL(quantised_held_4, QuantisedParams, held<4, false>)
JITOPS_ROW_KERNEL(add_quantised_held_2, QuantisedParams, held<2, true>)
JITOPS_ROW_KERNEL(add_quantised_held_4, QuantisedParams, held<4, true>)
JITOPS_ROW_KERNEL(quantised_1_unaligned, QuantisedParams, held_pieces<1>)
JITOPS_ROW_KERNEL(quantised_2_unaligned, QuantisedParams, held_pieces<2>)
JITOPS_ROW_KERNEL(quantised_strided, QuantisedParams, streamed)
