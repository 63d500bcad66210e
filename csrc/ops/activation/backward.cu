// The gradients of activation(gate) * up. As with torch's clamp, a value beyond the limit gets none.
#include "tile.h"

template <class Share>
struct Backward {
  const Tile<Share> tile;
  const typename Tile<Share>::Held grad_out;

  JITOPS_DEVICE explicit Backward(const BackwardParams& p)
      : tile(p.inputs), grad_out(tile.read(p.grad_out)) {}

  template <int Kind>
  JITOPS_DEVICE void finish(const BackwardParams& p) const {
    const float limit = p.inputs.limit;
    JITOPS_UNROLL
    for (int i = 0; i < Share::kCount; ++i) {
      const auto gate = jitops::to_float(tile.gate[i]), up = jitops::to_float(tile.up[i]),
                 grad = jitops::to_float(grad_out[i]);
      jitops::Vector<float, Share::kWidth> grad_gate, grad_up;
      JITOPS_UNROLL
      for (int j = 0; j < Share::kWidth; ++j) {
        const float x = limited_gate(gate[j], limit), weight = weight_of<Kind>(x);
        grad_gate[j] = gate[j] > limit ? 0 : grad[j] * limited_up(up[j], limit) * slope_of<Kind>(x, weight);
        grad_up[j] = fabsf(up[j]) > limit ? 0 : grad[j] * (x * weight);
      }
      if (!tile.share.valid[i]) continue;
      tile.write(p.grad_gate, i, grad_gate);
      tile.write(p.grad_up, i, grad_up);
    }
  }
};

ACTIVATION_KERNELS(backward, Backward, BackwardParams)
