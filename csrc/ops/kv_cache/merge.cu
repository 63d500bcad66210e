// Merges attention over two sets of keys. A block's x axis runs along a head, and y over rows.
#include "merge_params.h"
#include "storage_device.h"

namespace {

using namespace jitops;
using namespace kv_cache;

// FlashAttention-2 marks a part without keys by +inf, and others by -inf.
JITOPS_DEVICE float normalised(float lse) { return lse == INFINITY ? -INFINITY : lse; }

template <int Width>
JITOPS_DEVICE void merge(const MergeParams& p) {
  constexpr int kCount = merged_at_once(Width);
  const uint32_t index = p.first_row + blockIdx.x * blockDim.y + threadIdx.y;
  // Spare threads, which the barrier needs, read the last row and write nothing.
  const uint32_t row = index < p.rows ? index : p.rows - 1, head_size = index < p.rows ? p.head_size : 0;
  const uint32_t token = row / p.heads, head = row % p.heads;
  const bool has_prefix = token < p.tokens_with_prefix;
  // The prefix may lack the other tokens' rows, so they read the suffix twice.
  const Part prefix = has_prefix ? p.prefix : p.suffix;
  auto offset = [&](const Strides& strides, uint32_t column = 0) {
    return token * strides.token + head * strides.head + (Width == 1 ? column * strides.feature : column);
  };
  Packed<Element, Width> held[kCount][2];
  auto read = [&](uint32_t first) {
    JITOPS_UNROLL
    for (int i = 0; i < kCount; ++i) {
      const uint32_t wanted = first + i * blockDim.x * Width, column = wanted < head_size ? wanted : 0;
      held[i][0] = load<Width>(prefix.values + offset(prefix.value_strides, column));
      held[i][1] = load<Width>(p.suffix.values + offset(p.suffix.value_strides, column));
    }
  };
  await_previous_kernel();
  const float given[] = {prefix.lse[offset(prefix.lse_strides)], p.suffix.lse[offset(p.suffix.lse_strides)]};
  const float scale = p.output_scale ? *p.output_scale : 1;
  uint32_t first = threadIdx.x * Width;
  if (p.head_size) read(first);

  const float lse[] = {has_prefix ? normalised(given[0]) : -INFINITY, normalised(given[1])};
  const bool is_empty[] = {lse[0] == -INFINITY, has_prefix && lse[1] == -INFINITY};
  const bool prefix_leads = lse[0] > lse[1];
  const float ratio = is_empty[0] || is_empty[1] ? 0 : approximate_exp(-fabsf(lse[0] - lse[1]));
  const float leading = 1 / (1 + ratio), trailing = ratio * leading;
  const float weights[] = {prefix_leads ? leading : trailing, prefix_leads ? trailing : leading};
  if (p.output_lse) {
    __syncthreads();  // it may be one of the inputs
    if (threadIdx.x == 0 && index < p.rows)
      p.output_lse[offset(p.lse_strides)] = (prefix_leads ? lse[0] : lse[1]) + log1pf(ratio);
  }

  const float factor = 1 / scale;
  JITOPS_NO_UNROLL
  while (first < head_size) {
    JITOPS_UNROLL
    for (int i = 0; i < kCount; ++i) {
      const uint32_t column = first + i * blockDim.x * Width;
      if (column >= head_size) break;
      // An empty part's values may be anything, even NaN.
      auto values = [&](int part) {
        return to_float(is_empty[part] ? Packed<Element, Width>{} : held[i][part]);
      };
      const Vector<float, Width> a = values(0), b = values(1);
      Vector<float, Width> merged;
      JITOPS_UNROLL
      for (int j = 0; j < Width; ++j) merged[j] = a[j] * weights[0] + b[j] * weights[1];
      store_scaled(p.storage, p.output, offset(p.output_strides, column), merged, factor);
    }
    first += kCount * blockDim.x * Width;
    if (first < head_size) read(first);
  }
}

}  // namespace

extern "C" __global__ void __launch_bounds__(kMergeThreads) merge_vectorised(MergeParams p) {
  merge<kWidest>(p);
}
extern "C" __global__ void __launch_bounds__(kMergeThreads) merge_2_unaligned(MergeParams p) { merge<2>(p); }
extern "C" __global__ void __launch_bounds__(kMergeThreads) merge_strided(MergeParams p) { merge<1>(p); }
