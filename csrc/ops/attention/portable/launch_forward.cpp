// The forward pass on the portable kernels.
#include "launch.h"

attention::ForwardNeeds attention::accept(const ForwardParams&) { return {}; }

void attention::run(const ForwardParams& p) {
  using namespace portable;
  static Kernels<Pass::kForward, ForwardParams> forward("forward", "forward_fast", "forward_general");
  forward.launch(p, p.queries, p.heads);
}
