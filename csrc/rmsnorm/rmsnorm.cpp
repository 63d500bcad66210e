// rmsnorm's exports: they check their arguments and choose a kernel.
#include "../common/rows_host.h"
#include "params.h"

namespace {

using jitops::MutTensor;
using jitops::Optional;
using jitops::Tensor;
using NormKernel = jitops::Kernel<NormParams>;

constexpr int kWidest = 16 / sizeof(Element);

// By whether they add a residual.
NormKernel held_2[] = {{"forward", "norm_held_2"}, {"forward", "add_norm_held_2"}};
NormKernel held_4[] = {{"forward", "norm_held_4"}, {"forward", "add_norm_held_4"}};
NormKernel streamed{"forward", "norm_streamed"}, strided{"forward", "norm_strided"};

struct Plan {
  NormKernel& kernel;
  jitops::Extent block;
};

Plan plan(int64_t rows, int64_t width, bool vectorised, bool add) {
  if (!vectorised) return {strided, rows::block_for(rows::ceil_div(width, 4))};
  int64_t vectors = width / kWidest;
  if (vectors > 4 * 1024) return {streamed, rows::block_for(1024)};
  // With the add, smaller blocks were 6% faster on an H100 at a few rows per multiprocessor.
  if (vectors > 2 * 1024 || (add && vectors >= 512 && rows > jitops::multiprocessors()))
    return {held_4[add], rows::block_for(rows::ceil_div(vectors, 4))};
  return {held_2[add], rows::block_for(rows::ceil_div(vectors, 2))};
}

void check_output(const char* name, Tensor output, Tensor input, Optional<Tensor> residual_in,
                  Tensor weight) {
  rows::check_shape(name, output, input);
  rows::check_dtype<Element>(name, output);
  rows::check_writable(name, output);
  rows::check_same_or_apart(name, output, "input", input);
  if (residual_in) rows::check_same_or_apart(name, output, "residual_in", *residual_in);
  rows::check_apart(name, output, "weight", weight);
}

void norm(Tensor out, Tensor input, Optional<Tensor> residual_in, Optional<Tensor> residual_out,
          Tensor weight, double epsilon, bool gemma, int model_sensitive) {
  JITOPS_CHECK(input.ndim() > 0, "input must have at least one dimension");
  const int64_t width = input.size(-1);
  JITOPS_CHECK(weight.size(-1) == width && weight.numel() == width, "weight has shape ", weight.shape(),
               ", but input's rows have ", width, " elements");
  JITOPS_CHECK(epsilon >= 0, "epsilon must not be negative, and is ", epsilon);
  JITOPS_CHECK(model_sensitive == 0 || model_sensitive == 1,
               "use_model_sensitive_rmsnorm must be 0 or 1, not ", model_sensitive);
  rows::check_dtype<Element>("weight", weight);
  check_output("out", out, input, residual_in, weight);
  if (residual_in) {
    rows::check_shape("residual_in", *residual_in, input);
    rows::check_dtype<Element>("residual_in", *residual_in);
    check_output("residual_out", *residual_out, input, residual_in, weight);
    rows::check_apart("residual_out", *residual_out, "out", out);
  }

  rows::Layout layout(input);
  const int slots[] = {layout.add(input), layout.add(residual_in), layout.add(out), layout.add(residual_out)};
  bool vectorised = rows::is_vectorised(weight, kWidest);
  for (int slot : slots) vectorised = vectorised && layout.is_vectorised(slot, kWidest);
  layout.for_each_slab([&](const rows::Layout::Slab& slab) {
    Plan chosen = plan(input.numel() / width, width, vectorised, bool(residual_in));
    chosen.kernel(
        {slab.grid(chosen.block.y), chosen.block, 0, true},
        {slab.view<const Element>(slots[0]), slab.view<const Element>(slots[1]), slab.view<Element>(slots[2]),
         slab.view<Element>(slots[3]), weight.data<Element>(), weight.stride(-1), slab.extent, float(epsilon),
         1.0f / width, gemma ? 1.0f : 0.0f, model_sensitive == 1});
  });
}

void rms_norm(MutTensor out, Tensor input, Tensor weight, double epsilon, int model_sensitive) {
  norm(out, input, {}, {}, weight, epsilon, false, model_sensitive);
}
JITOPS_EXPORT(rms_norm);

void rmsnorm2d_fwd_with_add(MutTensor out, Tensor input, Tensor residual_in, MutTensor residual_out,
                            Tensor weight, double epsilon, bool gemma, int model_sensitive) {
  norm(out, input, residual_in, residual_out, weight, epsilon, gemma, model_sensitive);
}
JITOPS_EXPORT(rmsnorm2d_fwd_with_add);

}  // namespace
