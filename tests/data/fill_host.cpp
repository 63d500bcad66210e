#include <jitops/launch.h>

void fill(jitops::MutTensor out, int value, int which) {
  static jitops::Kernel<int*, int> kernels[] = {{"fill", "fill"}, {"fill", "absent"}, {"absent", "fill"}};
  kernels[which]({out.numel() > 0, out.numel()}, out.data<int>(), value);
}
JITOPS_EXPORT(fill);
