// Asks the portable backward's own launcher what it does with a call, on the device of the call's tensors.
#include "ops/attention/arguments.h"
#include "ops/attention/portable/launch_backward.cpp"

namespace attention {

// The parameters are those of the backward's export, from q on.
bool is_fused(Tensor q, Tensor k, Tensor v, Optional<Tensor> offsets_q, Optional<Tensor> offsets_k,
              Optional<Tensor> offsets_kv, Optional<Tensor> starts_q, Optional<Tensor> starts_k,
              Optional<Tensor> bias, Optional<Tensor> slopes, Optional<Tensor> seed, Optional<Tensor> sinks,
              float scale, int64_t left, int64_t right, bool top_left, float soft_cap, float dropout,
              bool deterministic, int64_t /* num_splits */) {
  const Call call({q, k, v, offsets_q, offsets_k, offsets_kv, starts_q, starts_k, bias, slopes, seed, sinks,
                   scale, left, right, top_left, soft_cap, dropout});
  BackwardParams p{call.problem, call.extras};
  p.grad_heads = p.key_heads * parts_for(p), p.deterministic = deterministic;
  return portable::fuses(p);
}
JITOPS_EXPORT(is_fused);

int widest_fused(Tensor) { return ATTENTION_WIDEST_FUSED; }
JITOPS_EXPORT(widest_fused);

int multiprocessors(Tensor) { return jitops::multiprocessors(); }
JITOPS_EXPORT(multiprocessors);

}  // namespace attention
