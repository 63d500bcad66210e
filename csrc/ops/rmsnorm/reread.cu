// RMSNorm of unaligned rows that a block cannot hold, and of strided ones.
#include "norm_device.h"

namespace {

// Reads a row twice, as a StreamedRow does, but with a vector's worth of loads in flight.
JITOPS_DEVICE void in_tiles(const NormParams& p) {
  using Share = rows::Pieces<1, 1>;
  const rows::Row row(p.extent);
  const uint32_t tiles = (uint32_t(p.extent.width) - 1) / (kLongRowThreads * Share::kWidth) + 1;
  auto sum = [&](const Share& share) {
    const auto input = share.read(row.of<1>(p.input), 0);
    if (!p.residual_in.data) return to_float(input);
    const auto residual = share.read(row.of<1>(p.residual_in), 0);
    return rmsnorm::add(p, to_float(input), to_float(residual));
  };
  jitops::await_previous_kernel();
  float squares = 0;
  JITOPS_NO_UNROLL
  for (uint32_t tile = 0; tile < tiles; ++tile) squares += rmsnorm::sum_of_squares(sum(Share(row, tile, 32)));
  const float scale = rmsnorm::inverse_rms(p, squares);
  JITOPS_NO_UNROLL
  for (uint32_t tile = 0; tile < tiles; ++tile) {
    const Share share(row, tile, 32);
    const auto weight = share.read(rows::Span<const Weight, 1>{p.weight}, 0);
    const auto h = sum(share);
    if (p.residual_in.data) share.write(row.of<1>(p.residual_out), 0, h);
    share.write(row.of<1>(p.out), 0, rmsnorm::normalise(p, h, scale, to_float(weight)));
  }
}

}  // namespace

JITOPS_ROW_KERNEL(norm_long_unaligned, NormParams, in_tiles)
JITOPS_ROW_KERNEL(norm_strided, NormParams, rmsnorm::streamed<1>)
