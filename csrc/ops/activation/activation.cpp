// activation's exports: they check their arguments and choose a kernel.
#include <jitops/rows/host.h>
#include "params.h"

namespace {

using jitops::MutTensor;
using jitops::Optional;
using jitops::Tensor;
using Slab = rows::Layout::Slab;

// So few results to a multiprocessor are soonest done by the strided kernel, whose threads take two each.
constexpr int kFewResults = 512;

// By rows::Access, and for kVectors then by activation.
jitops::Kernel<ForwardParams> forward_kernels[] = {
    {"forward", "forward_strided"}, {"forward", "forward_1_unaligned"}, {"forward", "forward_2_unaligned"},
    {"forward", "forward_silu"},    {"forward", "forward_gelu"},        {"forward", "forward_gelu_tanh"}};
jitops::Kernel<BackwardParams> backward_kernels[] = {
    {"backward", "backward_strided"},     {"backward", "backward_1_unaligned"},
    {"backward", "backward_2_unaligned"}, {"backward", "backward_silu"},
    {"backward", "backward_gelu"},        {"backward", "backward_gelu_tanh"}};

// A gate and what it multiplies: two tensors, or the halves of one's last dimension.
class Operands {
 public:
  Operands(const char* name, Tensor first, Optional<Tensor> second)
      : gate_(*first.abi()), up_(second ? *second->abi() : gate_) {
    const int ndim = first.ndim();
    JITOPS_CHECK(ndim >= 1 && ndim <= kMaxDims, name, " must have 1 to ", kMaxDims, " dimensions, not ",
                 ndim);
    JITOPS_CHECK(first.size(-1) < int64_t(1) << 31, "rows may have fewer than 2^31 elements, not ",
                 first.size(-1));
    if (second) {
      JITOPS_CHECK(second->shape() == first.shape(), "up has shape ", second->shape(), ", but gate has ",
                   first.shape());
      rows::check_dtype<Element>("up", *second);
      return;
    }
    JITOPS_CHECK(first.size(-1) % 2 == 0, name, "'s last dimension must be even, and is ", first.size(-1));
    for (int i = 0; i < ndim; ++i) shape_[i] = first.size(i);
    shape_[ndim - 1] /= 2;
    gate_.shape = up_.shape = shape_;
    up_.data = static_cast<Element*>(up_.data) + shape_[ndim - 1] * first.stride(-1);
  }
  Operands(const Operands&) = delete;

  Tensor gate() const { return Tensor(&gate_); }
  Tensor up() const { return Tensor(&up_); }

 private:
  static constexpr int kMaxDims = rows::Layout::kMaxDims;

  JitopsTensor gate_, up_;
  int64_t shape_[kMaxDims];
};

// `others` take the layout's slots from 2 on, and `params_for(inputs, slab)` finds them there.
template <class Params, class ParamsFor>
void launch(jitops::Kernel<Params>* kernels, const Operands& operands, int kind, float limit,
            std::initializer_list<Tensor> others, ParamsFor params_for) {
  JITOPS_CHECK(kind >= kSilu && kind <= kGeluTanh, "there is no activation ", kind);
  JITOPS_CHECK(limit >= 0, "limit must be positive, or 0 for none, and is ", limit);
  rows::Layout layout(operands.gate());
  layout.add(operands.gate()), layout.add(operands.up());
  for (Tensor tensor : others) layout.add(tensor);
  const bool few = operands.gate().numel() <= kFewResults * jitops::multiprocessors();
  const rows::Access access = few ? rows::kStrided : layout.join_rows(kWidest);
  auto& kernel = kernels[access + (access == rows::kVectors ? kind - kSilu : 0)];
  layout.for_each_slab([&](const Slab& slab) {
    const rows::Tiling tiling =
        rows::tile_for(access, slab.extent.width, kWidest, kTileVectors, kTileVectorsInPieces);
    const Inputs inputs{slab.view<const Element>(0),
                        slab.view<const Element>(1),
                        slab.extent,
                        tiling.tiles,
                        limit ? limit : __builtin_inff(),
                        kind};
    kernel(tiling.over(slab), params_for(inputs, slab));
  });
}

void forward(Tensor out, const Operands& operands, int kind, float limit) {
  launch(forward_kernels, operands, kind, limit, {out},
         [](const Inputs& inputs, const Slab& slab) { return ForwardParams{inputs, slab.view<Result>(2)}; });
}

void act_and_mul(Tensor out, Tensor input, int kind, float limit) {
  const Operands halves("input", input, {});
  rows::check_result<Result>("out", out, halves.gate());
  if (!rows::same_elements(out, halves.gate()) && !rows::same_elements(out, halves.up())) {
    for (Tensor read : {input, halves.gate(), halves.up()})
      rows::check_apart("out", out, "part of input", read);
  }
  forward(out, halves, kind, limit);
}

void silu_and_mul(MutTensor out, Tensor input, float limit) { act_and_mul(out, input, kSilu, limit); }
JITOPS_EXPORT(silu_and_mul);

void gelu_and_mul(MutTensor out, Tensor input) { act_and_mul(out, input, kGelu, 0); }
JITOPS_EXPORT(gelu_and_mul);

void gelu_tanh_and_mul(MutTensor out, Tensor input) { act_and_mul(out, input, kGeluTanh, 0); }
JITOPS_EXPORT(gelu_tanh_and_mul);

void gated(MutTensor out, Tensor gate, Optional<Tensor> up, int kind, float limit) {
  const Operands operands("gate", gate, up);
  rows::check_result<Result>("the result", out, operands.gate());
  forward(out, operands, kind, limit);
}
JITOPS_EXPORT(gated);

void gated_backward(MutTensor grad_gate, MutTensor grad_up, Tensor grad_out, Tensor gate, Optional<Tensor> up,
                    int kind, float limit) {
  const Operands operands("gate", gate, up);
  rows::check_result<Element>("gate's gradient", grad_gate, gate);
  if (up) rows::check_result<Element>("up's gradient", grad_up, gate);
  const Operands gradients("gate", grad_gate, up ? Optional<Tensor>(grad_up) : up);
  JITOPS_CHECK(grad_out.shape() == operands.gate().shape(), "grad_out must have shape ",
               operands.gate().shape(), ", not ", grad_out.shape());
  rows::check_dtype<Element>("grad_out", grad_out);
  launch(backward_kernels, operands, kind, limit, {grad_out, gradients.gate(), gradients.up()},
         [](const Inputs& inputs, const Slab& slab) {
           return BackwardParams{inputs, slab.view<const Element>(2), slab.view<Element>(3),
                                 slab.view<Element>(4)};
         });
}
JITOPS_EXPORT(gated_backward);

}  // namespace
