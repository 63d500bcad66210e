// The gradients of activation(gate) * up. As with torch's clamp, a value beyond the limit gets none.
#include "tile.h"

template <int Kind, int Width>
JITOPS_DEVICE void backward(const BackwardParams& p) {
  const Tile<Width> tile(p.inputs);
  const auto grad_out = tile.share.read(tile.row.template of<Width>(p.grad_out));
  const float limit = p.inputs.limit;
  JITOPS_UNROLL
  for (int i = 0; i < kTileVectors; ++i) {
    const auto gate = jitops::to_float(tile.gate[i]), up = jitops::to_float(tile.up[i]),
               grad = jitops::to_float(grad_out[i]);
    jitops::Vector<float, Width> grad_gate, grad_up;
    JITOPS_UNROLL
    for (int j = 0; j < Width; ++j) {
      const float x = limited_gate(gate[j], limit), weight = weight_of<Kind>(x);
      grad_gate[j] = gate[j] > limit ? 0 : grad[j] * limited_up(up[j], limit) * slope_of<Kind>(x, weight);
      grad_up[j] = fabsf(up[j]) > limit ? 0 : grad[j] * (x * weight);
    }
    if (!tile.share.valid[i]) continue;
    tile.row.template of<Width>(p.grad_gate).write(tile.share.column[i], grad_gate);
    tile.row.template of<Width>(p.grad_up).write(tile.share.column[i], grad_up);
  }
}

ACTIVATION_KERNELS(backward, BackwardParams)
