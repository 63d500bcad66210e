// RMSNorm, rounded to the input's type.
#include "norm_device.h"

namespace {

template <int Count, bool Add>
JITOPS_DEVICE void held(const NormParams& p) {
  const rmsnorm::HeldRow<Count, Add> norm(p);
  const auto out = norm.row.template of<kWidest>(p.out);
  JITOPS_UNROLL
  for (int i = 0; i < Count; ++i)
    if (norm.share.valid[i]) out.write(norm.share.column[i], norm.result(p, i));
}

template <int Width>
JITOPS_DEVICE void streamed(const NormParams& p) {
  const rmsnorm::StreamedRow<Width> norm(p);
  norm.for_each_column([&](int64_t column) { norm.finish(column); });
}

}  // namespace

JITOPS_ROW_KERNEL(norm_held_2, NormParams, held<2, false>)
JITOPS_ROW_KERNEL(norm_held_4, NormParams, held<4, false>)
JITOPS_ROW_KERNEL(add_norm_held_2, NormParams, held<2, true>)
JITOPS_ROW_KERNEL(add_norm_held_4, NormParams, held<4, true>)
JITOPS_ROW_KERNEL(norm_streamed, NormParams, streamed<kWidest>)
JITOPS_ROW_KERNEL(norm_strided, NormParams, streamed<1>)
