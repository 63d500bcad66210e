// For a stand-in GPU, whose memory the host can touch.
#include <jitops/op.h>

int through_workspace(jitops::Tensor like, int64_t bytes, int times) {
  int sum = 0;
  for (int i = 0; i < times; ++i) {
    auto* memory = static_cast<int*>(jitops::workspace(bytes));
    JITOPS_CHECK(reinterpret_cast<uintptr_t>(memory) % 256 == 0, "it is not aligned");
    *memory = 7;
    sum += jitops::read_back(memory);
  }
  return sum;
}
JITOPS_EXPORT(through_workspace);

int64_t stream_beside(jitops::HostTensor table, jitops::List<jitops::Tensor> others) {
  return reinterpret_cast<int64_t>(jitops::stream());
}
JITOPS_EXPORT(stream_beside, "table", "others");

jitops::Tensor one_more(jitops::Tensor x) { return jitops::new_tensor(x.shape(), x.dtype()); }
JITOPS_EXPORT(one_more);
