#include <jitops/launch.h>

void fill(jitops::MutTensor out, int value, int which) {
  static jitops::Kernel<int*, int> kernels[] = {{"fill", "fill"}, {"fill", "absent"}, {"absent", "fill"}};
  kernels[which]({out.numel() > 0, out.numel()}, out.data<int>(), value);
}
JITOPS_EXPORT(fill);

// Two Kernels of one symbol, for a stand-in of the driver.
void fill_with_shared(jitops::Tensor, int which, unsigned bytes) {
  static jitops::Kernel<int*, int> kernels[] = {{"fill", "fill"}, {"fill", "fill"}};
  kernels[which]({1, 1, bytes}, nullptr, 0);
}
JITOPS_EXPORT(fill_with_shared);
