// The kernels around attention's own: for the rows in no sequence, and for gradients that come in parts.
#include <jitops/convert.h>

#include "padding_rows.h"

namespace attention {

extern "C" __global__ void __launch_bounds__(kPaddingThreads) fill_padding(const PaddingParams p) {
  constexpr int kRowThreads = 32;
  __shared__ bool padded[kPaddingRows];
  jitops::await_previous_kernel();
  if (p.counter && blockIdx.x + blockIdx.y + threadIdx.x == 0) *p.counter = 0;
  const PaddedTensor tensor = blockIdx.y == 0 ? p.tensors[0] : blockIdx.y == 1 ? p.tensors[1] : p.tensors[2];
  const Sequences& sequences = tensor.sequences;
  const int thread = threadIdx.x, steps = (sequences.rows + kPaddingRows - 1) / kPaddingRows;
  for (int64_t step = blockIdx.x; step < int64_t(steps) * (sequences.starts ? 1 : p.batch);
       step += gridDim.x) {
    const int entry = step / steps, first = step % steps * kPaddingRows;
    if (thread < kPaddingRows)
      padded[thread] = !p.batch || is_padding(sequences, p.batch, entry, first + thread);
    __syncthreads();
    for (int i = thread / kRowThreads; i < kPaddingRows; i += kPaddingThreads / kRowThreads)
      if (first + i < sequences.rows && (p.everything || padded[i]))
        fill_row(tensor, p.aligned, entry, first + i, thread % kRowThreads, kRowThreads,
                 padded[i] ? Sinks{} : p.sinks);
    __syncthreads();
  }
}

// Offsets of the same sequences, each cut to the longest length. Two blocks of one thread.
extern "C" __global__ void shorten_sequences(const ShorteningParams p) {
  const int side = blockIdx.x;
  uint32_t total = p.offsets[side][0] = 0;
  for (int b = 0; b < p.batch; ++b)
    p.offsets[side][b + 1] = total += clamp(span_of(p.sequences[side], b).length, 0, p.longest[side]);
}

// In fp32 and in a fixed order.
extern "C" __global__ void __launch_bounds__(kSumThreads) sum_parts(const SumParams p) {
  constexpr int kLoadsInFlight = 4;
  jitops::await_previous_kernel();
  const SummedTensor tensor = blockIdx.y == 0 ? p.tensors[0] : p.tensors[1];
  const uint32_t thread = blockIdx.x * kSumThreads + threadIdx.x;
  if (thread >= tensor.threads) return;
  const uint32_t head = thread / tensor.groups, row = head / p.key_heads;
  const int width = tensor.groups * 8, feature = thread % tensor.groups * 8;
  const Element* first = tensor.parts + int64_t(head) * p.parts * width + feature;
  jitops::Vector<float, 8> sum{};
  for (int part = 0; part < p.parts; part += kLoadsInFlight) {
    jitops::Packed<Element, 8> held[kLoadsInFlight] = {};
    JITOPS_UNROLL
    for (int i = 0; i < kLoadsInFlight; ++i)
      if (part + i < p.parts) held[i] = jitops::load<8>(first + (part + i) * width);
    JITOPS_UNROLL
    for (int i = 0; i < kLoadsInFlight; ++i) {
      const auto term = jitops::to_float(held[i]);
      JITOPS_UNROLL
      for (int j = 0; j < 8; ++j) sum[j] += term[j];
    }
  }
  write_group(tensor.sums.at(row % p.rows, row / p.rows, head % p.key_heads) + feature,
              jitops::from_float<Element>(sum), p.aligned);
}

}  // namespace attention
