// activation(gate) * up, in fp32 and rounded once.
#include "tile.h"

template <class Share>
struct Forward {
  const Tile<Share> tile;

  JITOPS_DEVICE explicit Forward(const ForwardParams& p) : tile(p.inputs, p.out) {}

  template <int Kind>
  JITOPS_DEVICE void finish(const ForwardParams& p) const {
    JITOPS_UNROLL
    for (int i = 0; i < Share::kCount; ++i) {
      auto values = jitops::to_float(tile.gate[i]);
      const auto up = jitops::to_float(tile.up[i]);
      JITOPS_UNROLL
      for (int j = 0; j < Share::kWidth; ++j)
        values[j] =
            activate<Kind>(limited_gate(values[j], p.inputs.limit)) * limited_up(up[j], p.inputs.limit);
      tile.write(p.out, i, values);
    }
  }
};

ACTIVATION_KERNELS(forward, Forward, ForwardParams)
