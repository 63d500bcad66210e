// The exports of RMSNorm fused with quantisation: they choose a kernel.
#include "../quant/target_host.h"
#include "norm_host.h"
#include "quantised_params.h"

namespace {

using jitops::MutTensor;
using jitops::Optional;
using jitops::Tensor;
using Kernel = jitops::Kernel<QuantisedParams>;

// By whether they add a residual.
Kernel held_2[] = {{"quantised", "quantised_held_2"}, {"quantised", "add_quantised_held_2"}};
Kernel held_4[] = {{"quantised", "quantised_held_4"}, {"quantised", "add_quantised_held_4"}};
Kernel elements{"quantised", "quantised_1_unaligned"}, pairs{"quantised", "quantised_2_unaligned"};
Kernel strided{"quantised", "quantised_strided"};

Optional<Tensor> as_read(Optional<MutTensor> tensor) {
  return tensor ? Optional<Tensor>(*tensor) : Optional<Tensor>();
}

// Without a `target`, a row has no groups. `params_for(slab)` gives the kernel's parameters.
template <class ParamsFor>
void run(rmsnorm::Norm& norm, Tensor out, const quant::HostTarget* target, ParamsFor params_for) {
  const int64_t vectors = norm.width() / kWidest;
  if (!norm.width()) return;
  Kernel* kernel = &strided;
  jitops::Extent block = rows::block_for(rows::ceil_div(norm.width(), 4));
  const rows::Access access = rows::worse(norm.access(), rows::access_of({out}, kWidest));
  const bool has_groups = target && !target->is_per_row();
  const int held_pieces = held_in_pieces(access, true);
  if (access == rows::kVectors && vectors <= 4 * 1024 && (!has_groups || target->fits_a_wave(kWidest))) {
    const int held = rows::vectors_to_hold(norm.row_count(), vectors);
    kernel = &(held == 2 ? held_2 : held_4)[norm.adds()];
    const int64_t threads = rows::ceil_div(vectors, held);
    block = target ? target->block_for(threads, kWidest) : rows::block_for(threads);
  } else if (rows::holds_pieces(access, norm.width(), held_pieces) &&
             (!has_groups || target->fits_a_wave(rows::kGatheredWidth))) {
    kernel = access == rows::kPairs ? &pairs : &elements;
    block = rows::block_to_hold_pieces(access, norm.row_count(), norm.width(), held_pieces,
                                       has_groups ? target->lanes(rows::kGatheredWidth) : 1);
  }
  norm.layout.for_each_slab([&](const rows::Layout::Slab& slab) {
    (*kernel)({slab.grid(block.y), block, 0, true}, params_for(slab));
  });
}

template <bool Gemma>
void dynamic(MutTensor out, MutTensor yscale, Optional<MutTensor> unquantised, Tensor input,
             Optional<Tensor> residual_in, Optional<MutTensor> residual_out, Tensor weight, double epsilon,
             int model_sensitive, int64_t group_size, bool shuffled) {
  rmsnorm::Norm norm(as_read(unquantised), input, residual_in, as_read(residual_out), weight, epsilon, Gemma,
                     model_sensitive);
  rows::check_shape("out", out, input);
  quant::HostTarget target(out, "yscale", yscale, group_size, shuffled);
  rows::check_apart("out", out, "input", input);
  rows::check_apart("yscale", yscale, "input", input);
  target.add_to(norm.layout);
  run(norm, out, &target, [&](const rows::Layout::Slab& slab) {
    return QuantisedParams{norm.params_for(slab), target.in(slab)};
  });
}
JITOPS_EXPORT_AS(norm_quant, dynamic<false>);
JITOPS_EXPORT_AS(gemma_norm_quant, dynamic<true>);

void static_norm_quant(MutTensor out, Tensor scale, Optional<MutTensor> unquantised, Tensor input,
                       Optional<Tensor> residual_in, Optional<MutTensor> residual_out, Tensor weight,
                       double epsilon, bool rounds_first) {
  rmsnorm::Norm norm(as_read(unquantised), input, residual_in, as_read(residual_out), weight, epsilon, false,
                     0);
  rows::check_shape("out", out, input);
  rows::check_writable("out", out);
  rows::check_apart("out", out, "input", input);
  const float* given = quant::one_value<float>("scale", scale);
  const int codes = norm.layout.add(out);
  run(norm, out, nullptr, [&](const rows::Layout::Slab& slab) {
    return QuantisedParams{norm.params_for(slab), {slab.view<quant::Code>(codes)}, given, rounds_first};
  });
}
JITOPS_EXPORT(static_norm_quant);

}  // namespace
