// Starts the kernel of shared_memory.cu as a function of this source, and as one of a code object.
#include "shared_memory.cu"

void reverse(jitops::MutTensor data, int way) {
  static jitops::Kernel<int*, int> kernels[] = {{"shared_memory", "reverse_kernel"},
                                                {"shared_memory", "reverse_kernel"}};
  jitops::Launch launch{1, 256, uint32_t((data.numel() - kStatic) * sizeof(int))};
  if (way < 2)
    kernels[way](launch, data.data<int>(), data.numel());
  else
    jitops::launch(reverse_kernel, launch, data.data<int>(), data.numel());
}
JITOPS_EXPORT(reverse);
