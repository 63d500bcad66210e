#include <jitops/op.h>

#include "kernel.h"

void scale(jitops::MutTensor out, jitops::Tensor x, double factor) {
  JITOPS_CHECK(out.numel() == x.numel(), "out and x differ in size");
  launch_scale(out.data<float>(), x.data<float>(), factor, x.numel(), jitops::stream());
}
JITOPS_EXPORT(scale);
