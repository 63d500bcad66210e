#include <jitops/launch.h>

void fill(jitops::MutTensor out, int value, int which) {
  static jitops::Kernel<int*, int> kernels[] = {{"fill", "fill"}, {"fill", "absent"}, {"absent", "fill"}};
  kernels[which]({1, out.numel()}, out.data<int>(), value);
}
JITOPS_EXPORT(fill);
