// activation(gate) * up, in fp32 and rounded once.
#include "tile.h"

template <int Kind, int Width>
JITOPS_DEVICE void forward(const ForwardParams& p) {
  const Tile<Width> tile(p.inputs);
  const auto out = tile.row.template of<Width>(p.out);
  JITOPS_UNROLL
  for (int i = 0; i < kTileVectors; ++i) {
    auto values = jitops::to_float(tile.gate[i]);
    const auto up = jitops::to_float(tile.up[i]);
    JITOPS_UNROLL
    for (int j = 0; j < Width; ++j)
      values[j] = activate<Kind>(limited_gate(values[j], p.inputs.limit)) * limited_up(up[j], p.inputs.limit);
    if (tile.share.valid[i]) out.write(tile.share.column[i], values);
  }
}

ACTIVATION_KERNELS(forward, ForwardParams)
