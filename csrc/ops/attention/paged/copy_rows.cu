#include <jitops/device.h>

#include "copy_rows.h"

namespace attention::paged {

template <class Bits>
JITOPS_DEVICE void copy_head(const CopyParams& p, int64_t index) {
  const int64_t head = index % p.heads, row = index / p.heads % p.rows, entry = index / p.heads / p.rows;
  auto at = [&](const StridedBytes& x, int feature) {
    return reinterpret_cast<Bits*>(x.data + entry * x.strides[0] + row * x.strides[1] + head * x.strides[2] +
                                   feature * x.strides[3]);
  };
  for (int feature = threadIdx.x % kCopyRowThreads; feature < p.to.width; feature += kCopyRowThreads)
    *at(p.to, feature) = feature < p.from.width ? *at(p.from, feature) : 0;
}

extern "C" __global__ void __launch_bounds__(kCopyThreads) copy_rows(const CopyParams p) {
  constexpr int64_t kHeads = kCopyThreads / kCopyRowThreads;
  for (int64_t i = blockIdx.x * kHeads + threadIdx.x / kCopyRowThreads; i < p.count; i += gridDim.x * kHeads)
    p.element_bytes == 1 ? copy_head<uint8_t>(p, i) : copy_head<uint16_t>(p, i);
}

}  // namespace attention::paged
