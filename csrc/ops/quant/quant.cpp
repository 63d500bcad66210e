// quant's exports: they check their arguments and choose a kernel.
#include "params.h"
#include "target_host.h"

namespace {

using jitops::MutTensor;
using jitops::Optional;
using jitops::Tensor;
using quant::one_value;
using DynamicKernel = jitops::Kernel<DynamicParams>;
using PerTensorKernel = jitops::Kernel<PerTensorParams>;

constexpr int kWidest = 16 / sizeof(Element);

DynamicKernel per_row_2{"dynamic", "per_row_2"}, per_row_4{"dynamic", "per_row_4"};
DynamicKernel per_group_packed{"dynamic", "per_group_packed"}, dynamic_strided{"dynamic", "dynamic_strided"};
// By activation.
DynamicKernel per_group[] = {{"dynamic", "per_group_plain"},
                             {"dynamic", "per_group_silu"},
                             {"dynamic", "per_group_gelu"},
                             {"dynamic", "per_group_gelu_tanh"}};
// By whether they access pairs.
DynamicKernel per_row_pieces[] = {{"dynamic", "per_row_1_unaligned"}, {"dynamic", "per_row_2_unaligned"}};
DynamicKernel per_group_pieces[] = {{"dynamic", "per_group_1_unaligned"},
                                    {"dynamic", "per_group_2_unaligned"}};
DynamicKernel activated_pieces[] = {{"dynamic", "activated_1_unaligned"},
                                    {"dynamic", "activated_2_unaligned"}};
jitops::Kernel<float*> reset_scale{"per_tensor", "reset_scale"};
// By rows::Access.
PerTensorKernel raise_scale[] = {{"per_tensor", "raise_scale_strided"},
                                 {"per_tensor", "raise_scale_1_unaligned"},
                                 {"per_tensor", "raise_scale_2_unaligned"},
                                 {"per_tensor", "raise_scale_vectorised"}};
PerTensorKernel apply_scale[] = {{"per_tensor", "apply_scale_strided"},
                                 {"per_tensor", "apply_scale_1_unaligned"},
                                 {"per_tensor", "apply_scale_2_unaligned"},
                                 {"per_tensor", "apply_scale_vectorised"}};

// `parts` is how many times as wide the input is.
void check_shapes(Tensor out, Tensor input, int parts) {
  JITOPS_CHECK(input.ndim() > 0, "input must have at least one dimension");
  JITOPS_CHECK(input.size(-1) % parts == 0, "input's last dimension must be even, and is ", input.size(-1));
  JITOPS_CHECK(input.size(-1) < int64_t(1) << 31, "rows may have fewer than 2^31 elements, not ",
               input.size(-1));
  bool fits = out.ndim() == input.ndim() && out.size(-1) * parts == input.size(-1);
  for (int i = 0; fits && i < input.ndim() - 1; ++i) fits = out.size(i) == input.size(i);
  JITOPS_CHECK(fits, "out has shape ", out.shape(), ", but input has ", input.shape());
  rows::check_apart("out", out, "input", input);
}

void dynamic_quant(MutTensor out, Tensor input, MutTensor scales, int64_t group_size, bool shuffled,
                   int activation, Optional<Tensor> scale_ub, Optional<Tensor> num_rows,
                   int num_rows_factor) {
  JITOPS_CHECK(activation >= kNoActivation && activation <= kGeluTanh, "there is no activation ", activation);
  check_shapes(out, input, activation == kNoActivation ? 1 : 2);
  quant::HostTarget target(out, "scales", scales, group_size, shuffled);
  rows::check_apart("scales", scales, "input", input);
  JITOPS_CHECK(!num_rows || target.row_step(), "with num_rows, scales must be contiguous");
  JITOPS_CHECK(num_rows_factor >= 1, "num_rows_factor must be positive, and is ", num_rows_factor);
  DynamicParams p{};
  p.activation = activation;
  p.amax_ceiling = one_value<float>("scale_ub", scale_ub);
  p.row_limit = one_value<int32_t>("num_rows", num_rows);
  p.scales_per_limit = target.row_step() * num_rows_factor;
  p.first_scale = static_cast<const float*>(scales.raw_data());

  const int64_t width = out.size(-1), vectors = width / kWidest;
  const rows::Access access = rows::access_of({input, out}, kWidest);
  const bool vectorised = access == rows::kVectors, activates = activation != kNoActivation;
  DynamicKernel* kernel = &dynamic_strided;
  rows::Tiling tiling{rows::block_for(rows::ceil_div(width, 4))};
  const bool packs = num_rows && shuffled && !target.is_per_row();
  if (vectorised && target.fits_a_wave(kWidest) && (activates ? !packs : !target.is_per_row())) {
    kernel = packs ? &per_group_packed : &per_group[activation];
    tiling = rows::tile_vectors(vectors, kTileVectors, target.lanes(kWidest));
  } else if (vectorised && target.is_per_row() && !activates && vectors <= 4 * 1024) {
    const int held = rows::vectors_to_hold(out.numel() / width, vectors);
    kernel = held == 2 ? &per_row_2 : &per_row_4;
    tiling.block = rows::block_for(rows::ceil_div(vectors, held));
  } else if (target.is_per_row() && !activates && rows::holds_pieces(access, width, held_in_pieces(access))) {
    kernel = &per_row_pieces[access == rows::kPairs];
    tiling.block = rows::block_to_hold_pieces(access, out.numel() / width, width, held_in_pieces(access));
  } else if (access != rows::kStrided && target.fits_a_wave(rows::kGatheredWidth)) {
    const rows::Access piece = vectorised ? rows::kPairs : access;
    kernel = &(activates ? activated_pieces : per_group_pieces)[piece == rows::kPairs];
    tiling = rows::tile_pieces(piece, width, tile_in_pieces(activates), target.lanes(rows::kGatheredWidth));
  }
  p.tiles = tiling.tiles;

  rows::Layout layout(out);
  const int input_slot = layout.add(input);
  target.add_to(layout);
  layout.for_each_slab([&](const rows::Layout::Slab& slab) {
    p.input = slab.view<const Element>(input_slot), p.target = target.in(slab), p.extent = slab.extent;
    (*kernel)(tiling.over(slab), p);
  });
}
JITOPS_EXPORT(dynamic_quant);

void per_tensor_pass(PerTensorKernel* kernels, Tensor out, Tensor input, float* scale) {
  rows::Layout layout(input);
  const int input_slot = layout.add(input), out_slot = layout.add(out);
  const rows::Access access = layout.join_rows(kWidest);
  layout.for_each_slab([&](const rows::Layout::Slab& slab) {
    const rows::Tiling tiling =
        rows::tile_for(access, slab.extent.width, kWidest, kTileVectors, kTileVectors);
    kernels[access](tiling.over(slab), {slab.view<const Element>(input_slot),
                                        slab.view<quant::Code>(out_slot), slab.extent, tiling.tiles, scale});
  });
}

float* checked_scale(Tensor out, Tensor input, Tensor scale) {
  check_shapes(out, input, 1);
  rows::check_writable("out", out);
  rows::check_apart("scale", scale, "out", out);
  return const_cast<float*>(one_value<float>("scale", scale));
}

void static_per_tensor_quant(MutTensor out, Tensor input, Tensor scale) {
  per_tensor_pass(apply_scale, out, input, checked_scale(out, input, scale));
}
JITOPS_EXPORT(static_per_tensor_quant);

void dynamic_per_tensor_quant(MutTensor out, Tensor input, MutTensor scale) {
  float* written = checked_scale(out, input, scale);
  rows::check_apart("scale", scale, "input", input);
  reset_scale({1, 1, 0, true}, written);
  per_tensor_pass(raise_scale, out, input, written);
  per_tensor_pass(apply_scale, out, input, written);
}
JITOPS_EXPORT(dynamic_per_tensor_quant);

}  // namespace
