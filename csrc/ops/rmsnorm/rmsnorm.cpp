// The exports of RMSNorm and its backward: they choose a kernel.
#include "norm_host.h"

namespace {

using jitops::MutTensor;
using jitops::Tensor;
using rows::smaller;
using NormKernel = jitops::Kernel<NormParams>;

// By whether they add a residual.
NormKernel held_2[] = {{"forward", "norm_held_2"}, {"forward", "add_norm_held_2"}};
NormKernel held_4[] = {{"forward", "norm_held_4"}, {"forward", "add_norm_held_4"}};
NormKernel streamed{"forward", "norm_streamed"}, strided{"forward", "norm_strided"};
jitops::Kernel<BackwardParams> backward_held{"backward", "backward_held"};
jitops::Kernel<BackwardParams> backward_held_wide{"backward", "backward_held_wide"};
jitops::Kernel<BackwardParams> backward_streamed{"backward", "backward_streamed"};
jitops::Kernel<BackwardParams> backward_strided{"backward", "backward_strided"};
jitops::Kernel<WeightGradientParams> sum_partials{"backward", "sum_partials"};

void run(rmsnorm::Norm&& norm) {
  norm.layout.for_each_slab([&](const rows::Layout::Slab& slab) {
    const int64_t vectors = norm.width() / kWidest;
    NormKernel* kernel = &streamed;
    int64_t threads = vectors;
    if (!norm.is_vectorised()) {
      kernel = &strided, threads = rows::ceil_div(norm.width(), 4);
    } else if (vectors <= 4 * 1024) {
      const int held = rows::vectors_to_hold(norm.row_count(), vectors);
      kernel = &(held == 2 ? held_2 : held_4)[norm.adds()], threads = rows::ceil_div(vectors, held);
    }
    const jitops::Extent block = rows::block_for(threads);
    (*kernel)({slab.grid(block.y), block, 0, true}, norm.params_for(slab));
  });
}

void rms_norm(MutTensor out, Tensor input, Tensor weight, double epsilon, int model_sensitive) {
  run({out, input, {}, {}, weight, epsilon, false, model_sensitive});
}
JITOPS_EXPORT(rms_norm);

void rms_norm_into(MutTensor out, Tensor input, Tensor weight, double epsilon, bool gemma) {
  run({out, input, {}, {}, weight, epsilon, gemma, 0});
}
JITOPS_EXPORT(rms_norm_into);

void rmsnorm2d_fwd_with_add(MutTensor out, Tensor input, Tensor residual_in, MutTensor residual_out,
                            Tensor weight, double epsilon, bool gemma, int model_sensitive) {
  run({out, input, residual_in, residual_out, weight, epsilon, gemma, model_sensitive});
}
JITOPS_EXPORT(rmsnorm2d_fwd_with_add);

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

  const bool vectorised = rows::is_vectorised(grad_out, kWidest) && rows::is_vectorised(input, kWidest) &&
                          rows::is_vectorised(grad_input, kWidest) && rows::is_vectorised(weight, kWidest);
  const bool is_narrow = width <= kBackwardThreads * kBackwardHeld;
  const bool held = vectorised && width <= kBackwardThreads * kBackwardHeldWide;
  const jitops::Extent block = rows::block_for(rows::ceil_div(width, !held       ? 4
                                                                     : is_narrow ? kBackwardHeld
                                                                                 : kBackwardHeldWide));
  // No more blocks than run at once: each costs a row of partial sums.
  const int64_t resident =
      jitops::multiprocessors() * ((held ? kBackwardThreads : 1024) / (block.x * block.y));
  // Past a few blocks, it is cheaper for each to take two rows than to write and add twice the partial sums.
  const int64_t most = rows::ceil_div(row_count, block.y), few = jitops::multiprocessors() / 2;
  const int64_t blocks = smaller(most <= few ? most : rows::ceil_div(most, 2), resident);
  const int64_t partial_count = blocks * block.y;
  auto* partials = static_cast<float*>(jitops::workspace(partial_count * padded_width * sizeof(float)));
  auto& kernel = held         ? (is_narrow ? backward_held : backward_held_wide)
                 : vectorised ? backward_streamed
                              : backward_strided;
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
