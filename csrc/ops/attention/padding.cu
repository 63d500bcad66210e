// The rows that belong to no sequence, which attention's own kernels never touch.
#include "padding.h"

#include "sequences.h"

namespace attention {
namespace {

JITOPS_DEVICE bool is_padding(const Sequences& sequences, int batch, int entry, int row) {
  int b = entry;
  // The last of the packed sequences that starts at or before the row.
  for (int high = sequences.starts ? batch : 0; high - b > 1;) {
    const int middle = (b + high) / 2;
    (sequences.starts[middle] <= row ? b : high) = middle;
  }
  const Span span = span_of(sequences, b);
  return row < span.start || row >= span.start + span.length;
}

struct alignas(16) Group {
  Element elements[8];
};

// Shared by `threads` threads, of which this is `thread`.
JITOPS_DEVICE void fill_row(const PaddedTensor& tensor, bool aligned, int entry, int row, int thread,
                            int threads) {
  const int groups = tensor.width / 8;
  for (int i = thread; i < tensor.heads * groups; i += threads) {
    const int head = i / groups, group = i % groups;
    Element* first = tensor.rows.at(row, entry, head) + group * 8;
    if (aligned)
      *reinterpret_cast<Group*>(first) = {};
    else
      for (int j = 0; j < 8; ++j) first[j] = {};
    if (tensor.lse.data && group == 0)
      *tensor.lse.at(row, entry, head) = jitops::bit_cast<float>(0xff800000u);  // -inf
  }
}

}  // namespace

extern "C" __global__ void __launch_bounds__(kPaddingThreads) fill_padding(const PaddingParams p) {
  constexpr int kRowThreads = 32;
  __shared__ bool padded[kPaddingRows];
  jitops::await_previous_kernel();
  const PaddedTensor tensor = blockIdx.y == 0 ? p.tensors[0] : blockIdx.y == 1 ? p.tensors[1] : p.tensors[2];
  const Sequences& sequences = tensor.sequences;
  const int thread = threadIdx.x, steps = (sequences.rows + kPaddingRows - 1) / kPaddingRows;
  for (int64_t step = blockIdx.x; step < int64_t(steps) * (sequences.starts ? 1 : p.batch);
       step += gridDim.x) {
    const int entry = step / steps, first = step % steps * kPaddingRows;
    if (thread < kPaddingRows)
      padded[thread] = first + thread < sequences.rows &&
                       (p.everything || is_padding(sequences, p.batch, entry, first + thread));
    __syncthreads();
    for (int i = thread / kRowThreads; i < kPaddingRows; i += kPaddingThreads / kRowThreads)
      if (padded[i]) fill_row(tensor, p.aligned, entry, first + i, thread % kRowThreads, kRowThreads);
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

}  // namespace attention
