// Quantisation with one scale: a pass that finds the scale, and a pass that applies it.
#include "params.h"
#include "target_device.h"

namespace {

using namespace jitops;

template <int Width>
struct Tile {
  rows::Row row;
  rows::Share<kTileVectors, Width> share;
  quant::Held<kTileVectors, Width> values;

  JITOPS_DEVICE explicit Tile(const PerTensorParams& p)
      : row(p.extent, blockIdx.x / p.tiles), share(row, blockIdx.x % p.tiles) {
    await_previous_kernel();
    const auto narrow = share.read(row.of<Width>(p.input));
    JITOPS_UNROLL
    for (int i = 0; i < kTileVectors; ++i) values[i] = to_float(narrow[i]);
  }
};

// A scale grows with its amax, and positive floats are ordered as their bits are.
template <int Width>
JITOPS_DEVICE void raise_scale(const PerTensorParams& p) {
  const Tile<Width> tile(p);
  const float known = *p.scale;  // perhaps outdated, but enough to spare nearly all atomics
  const float scale = quant::scale_for(wave_reduce(quant::amax_of(tile.share, tile.values), Max()));
  if (lane() == 0 && scale > known) atomicMax(reinterpret_cast<int*>(p.scale), bit_cast<int>(scale));
}

template <int Width>
JITOPS_DEVICE void apply_scale(const PerTensorParams& p) {
  const Tile<Width> tile(p);
  quant::write_codes(tile.row.template of<Width>(p.codes), tile.share, tile.values, *p.scale);
}

}  // namespace

extern "C" __global__ void reset_scale(float* scale) {
  await_previous_kernel();
  *scale = quant::scale_for(0);
}

JITOPS_ROW_KERNEL(raise_scale_vectorised, PerTensorParams, raise_scale<kVectorWidth<Element>>)
JITOPS_ROW_KERNEL(raise_scale_strided, PerTensorParams, raise_scale<1>)
JITOPS_ROW_KERNEL(apply_scale_vectorised, PerTensorParams, apply_scale<kVectorWidth<Element>>)
JITOPS_ROW_KERNEL(apply_scale_strided, PerTensorParams, apply_scale<1>)
