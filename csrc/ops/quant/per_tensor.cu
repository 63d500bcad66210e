// Quantisation with one scale: a pass that finds the scale, and a pass that applies it.
#include "params.h"
#include "target_device.h"

namespace {

using namespace jitops;

template <class Share>
struct Tile {
  rows::Row row;
  Share share;
  quant::Held<Share> values;

  JITOPS_DEVICE explicit Tile(const PerTensorParams& p)
      : row(p.extent, blockIdx.x / p.tiles), share(row, blockIdx.x % p.tiles) {
    await_previous_kernel();
    const auto narrow = share.read(row.of<Share::kPiece>(p.input));
    JITOPS_UNROLL
    for (int i = 0; i < kTileVectors; ++i) values[i] = to_float(narrow[i]);
  }
};

// A scale grows with its amax, and positive floats are ordered as their bits are.
template <class Share>
JITOPS_DEVICE void raise_scale(const PerTensorParams& p) {
  const Tile<Share> tile(p);
  const float known = *p.scale;  // perhaps outdated, but enough to spare nearly all atomics
  const float scale = quant::scale_for(wave_reduce(quant::amax_of(tile.share, tile.values), Max()));
  if (lane() == 0 && scale > known) atomicMax(reinterpret_cast<int*>(p.scale), bit_cast<int>(scale));
}

template <class Share>
JITOPS_DEVICE void apply_scale(const PerTensorParams& p) {
  const Tile<Share> tile(p);
  quant::write_codes(tile.row.template of<Share::kPiece>(p.codes), tile.share, tile.values, *p.scale);
}

}  // namespace

extern "C" __global__ void reset_scale(float* scale) {
  await_previous_kernel();
  *scale = quant::scale_for(0);
}

#define BOTH_PASSES(name, ...)                                                     \
  JITOPS_ROW_KERNEL(raise_scale_##name, PerTensorParams, raise_scale<__VA_ARGS__>) \
  JITOPS_ROW_KERNEL(apply_scale_##name, PerTensorParams, apply_scale<__VA_ARGS__>)

BOTH_PASSES(vectorised, rows::Share<kTileVectors, kVectorWidth<Element>>)
BOTH_PASSES(2_unaligned, rows::Pieces<kTileVectors, 2>)
BOTH_PASSES(1_unaligned, rows::Pieces<kTileVectors, 1>)
BOTH_PASSES(strided, rows::Share<kTileVectors, 1>)
