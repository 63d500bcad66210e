// The export of RMSNorm's backward: it chooses a kernel.
#include "norm_host.h"

namespace {

using jitops::MutTensor;
using jitops::Tensor;
using rows::smaller;
using Kernel = jitops::Kernel<BackwardParams>;

// By rows::Access, from kElements on, and then by whether a thread holds kBackwardHeldWide elements.
Kernel held_kernels[][2] = {{{"backward", "backward_1_unaligned"}, {"backward", "backward_wide_1_unaligned"}},
                            {{"backward", "backward_2_unaligned"}, {"backward", "backward_wide_2_unaligned"}},
                            {{"backward", "backward_held"}, {"backward", "backward_held_wide"}}};
Kernel streamed{"backward", "backward_streamed"}, strided{"backward", "backward_strided"};
jitops::Kernel<WeightGradientParams> sum_partials{"backward", "sum_partials"};

template <class Value>
rows::View<Value> matrix(Tensor tensor) {
  return {const_cast<Value*>(tensor.data<Value>()), tensor.stride(0), 0, 0, tensor.stride(1)};
}

// The third result is empty. Saved graphs expect one, which was once the scratch memory.
void rms_norm_backward(MutTensor grad_input, MutTensor grad_weight, MutTensor, Tensor grad_out, Tensor input,
                       Tensor weight, double epsilon, int model_sensitive) {
  JITOPS_CHECK(input.ndim() == 2, "input must be a matrix, not have shape ", input.shape());
  rmsnorm::check_inputs(input, weight, epsilon, model_sensitive);
  rows::check_shape("grad_out", grad_out, input);
  rows::check_shape("grad_input", grad_input, input);
  rows::check_writable("grad_input", grad_input);
  const int64_t row_count = input.size(0), width = input.size(1),
                padded_width = rows::ceil_div(width, kSummedWidth) * kSummedWidth;
  JITOPS_CHECK(grad_weight.numel() == width && grad_weight.is_contiguous(),
               "grad_weight must be a contiguous row");
  if (width == 0) return;

  const rows::Access access = rows::access_of({grad_out, input, grad_input, weight}, kWidest);
  const bool is_wide = width > kBackwardThreads * kBackwardHeld;
  const bool held = access != rows::kStrided && width <= kBackwardThreads * kBackwardHeldWide;
  const int elements = !held ? 4 : is_wide ? kBackwardHeldWide : kBackwardHeld;
  const jitops::Extent block = held && access != rows::kVectors
                                   ? rows::block_for_pieces(access, width, elements / rows::kGatheredWidth)
                                   : rows::block_for(rows::ceil_div(width, elements));
  // No more blocks than run at once: each costs a row of partial sums.
  const int64_t resident =
      jitops::multiprocessors() * ((held ? kBackwardThreads : 1024) / (block.x * block.y));
  // Past a few blocks, it is cheaper for each to take two rows than to write and add twice the partial sums.
  const int64_t most = rows::ceil_div(row_count, block.y), few = jitops::multiprocessors() / 2;
  const int64_t blocks = smaller(most <= few ? most : rows::ceil_div(most, 2), resident);
  const int64_t partial_count = blocks * block.y;
  auto* partials = static_cast<float*>(jitops::workspace(partial_count * padded_width * sizeof(float)));
  Kernel& kernel = held                       ? held_kernels[access - rows::kElements][is_wide]
                   : access == rows::kVectors ? streamed
                                              : strided;
  kernel({blocks, block, 0, true},
         {matrix<const Element>(grad_out), matrix<const Element>(input), matrix<Element>(grad_input),
          weight.data<Weight>(), weight.stride(-1), row_count, width, partials, padded_width, float(epsilon),
          model_sensitive == 1});

  const int64_t summing_rows = smaller(kSummedWidth + partial_count / 8, kMaxSummingRows);
  sum_partials(
      {rows::ceil_div(width, kSummingThreads * kSummedWidth), {kSummingThreads, summing_rows}, 0, true},
      {partials, partial_count, padded_width, grad_weight.data<Weight>(), width});
}
JITOPS_EXPORT(rms_norm_backward);

}  // namespace
