// The exports of RMSNorm: they choose a kernel.
#include "norm_host.h"

namespace {

using jitops::MutTensor;
using jitops::Tensor;
using NormKernel = jitops::Kernel<NormParams>;

// By whether they add a residual.
NormKernel held_2[] = {{"forward", "norm_held_2"}, {"forward", "add_norm_held_2"}};
NormKernel held_4[] = {{"forward", "norm_held_4"}, {"forward", "add_norm_held_4"}};
NormKernel elements[] = {{"unaligned", "norm_1_unaligned"}, {"unaligned_add", "add_norm_1_unaligned"}};
NormKernel pairs[] = {{"unaligned", "norm_2_unaligned"}, {"unaligned_add", "add_norm_2_unaligned"}};
NormKernel short_pairs{"unaligned", "norm_short_unaligned"}, long_elements{"reread", "norm_long_unaligned"};
NormKernel streamed{"forward", "norm_streamed"}, strided{"reread", "norm_strided"};

struct Plan {
  NormKernel& kernel;
  jitops::Extent block;
};

Plan plan_for(const rmsnorm::Norm& norm) {
  const rows::Access access = norm.access();
  const int64_t width = norm.width(), vectors = width / kWidest;
  if (access == rows::kVectors) {
    if (vectors > 4 * 1024) return {streamed, rows::block_for(vectors)};
    const int held = rows::vectors_to_hold(norm.row_count(), vectors);
    return {(held == 2 ? held_2 : held_4)[norm.adds()], rows::block_for(rows::ceil_div(vectors, held))};
  }
  if (access == rows::kPairs && width <= kShortWidth && !norm.adds())
    return {short_pairs, rows::block_for(rows::ceil_div(width, kHeldOfShortRows * rows::kGatheredWidth))};
  const int held = held_in_pieces(access, norm.adds());
  if (access == rows::kStrided || width > INT32_MAX)
    return {strided, rows::block_for(rows::ceil_div(width, 4))};
  if (!rows::holds_pieces(access, width, held)) return {long_elements, kLongRowThreads};
  return {(access == rows::kPairs ? pairs : elements)[norm.adds()],
          rows::block_to_hold_pieces(access, norm.row_count(), width, held)};
}

void run(rmsnorm::Norm&& norm) {
  norm.layout.for_each_slab([&](const rows::Layout::Slab& slab) {
    const Plan plan = plan_for(norm);
    plan.kernel({slab.grid(plan.block.y), plan.block, 0, true}, norm.params_for(slab));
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

}  // namespace
