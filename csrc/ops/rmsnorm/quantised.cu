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

template <int Count, bool Add>
JITOPS_DEVICE void held(const QuantisedParams& p) {
  const rmsnorm::HeldRow<Count, Add> norm(p.norm);
  quant::Held<Count, kWidest> y;
  JITOPS_UNROLL
  for (int i = 0; i < Count; ++i) y[i] = norm.result(p.norm, i);
  if (p.norm.out.data) {
    JITOPS_UNROLL
    for (int i = 0; i < Count; ++i)
      if (norm.share.valid[i]) norm.row.template of<kWidest>(p.norm.out).write(norm.share.column[i], y[i]);
  }
  if (p.given_scale) {
    JITOPS_UNROLL
    for (int i = 0; i < Count; ++i) y[i] = before_scaling(p, y[i]);
    quant::write_codes(norm.row.template of<kWidest>(p.target.codes), norm.share, y, *p.given_scale);
  } else if (p.target.group == p.norm.extent.width) {
    quant::write_row(p.target, norm.row, norm.share, y);
  } else {
    quant::write_groups(p.target, norm.row, norm.share, y);
  }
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
JITOPS_ROW_KERNEL(quantised_strided, QuantisedParams, streamed)
