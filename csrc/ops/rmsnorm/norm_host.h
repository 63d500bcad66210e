// The checked arguments of a norm, for the exports that round its result and those that quantise it.
#pragma once

#include <jitops/rows/host.h>
#include "params.h"

namespace rmsnorm {

using jitops::Optional;
using jitops::Tensor;

inline void check_inputs(Tensor input, Tensor weight, double epsilon, int model_sensitive) {
  JITOPS_CHECK(input.ndim() > 0, "input must have at least one dimension");
  JITOPS_CHECK(weight.ndim() > 0 && weight.size(-1) == input.size(-1) && weight.numel() == input.size(-1),
               "weight has shape ", weight.shape(), ", but input's rows have ", input.size(-1), " elements");
  JITOPS_CHECK(epsilon >= 0, "epsilon must not be negative, and is ", epsilon);
  JITOPS_CHECK(model_sensitive == 0 || model_sensitive == 1,
               "use_model_sensitive_rmsnorm must be 0 or 1, not ", model_sensitive);
  rows::check_dtype<Weight>("weight", weight);
}

class Norm {
 public:
  rows::Layout layout;

  Norm(Optional<Tensor> out, Tensor input, Optional<Tensor> residual_in, Optional<Tensor> residual_out,
       Tensor weight, double epsilon, bool gemma, int model_sensitive)
      : layout(input), input_(input), weight_(weight), residual_in_(residual_in) {
    check_inputs(input, weight, epsilon, model_sensitive);
    if (out) check_output("out", *out);
    JITOPS_CHECK(bool(residual_in) == bool(residual_out), "residual_in and residual_out go together");
    if (residual_in) {
      rows::check_shape("residual_in", *residual_in, input);
      rows::check_dtype<Element>("residual_in", *residual_in);
      check_output("residual_out", *residual_out);
      if (out) rows::check_apart("residual_out", *residual_out, "out", *out);
    }
    slots_[0] = layout.add(input), slots_[1] = layout.add(residual_in);
    slots_[2] = layout.add(out), slots_[3] = layout.add(residual_out);
    access_ = rows::access_of({input, residual_in, out, residual_out, weight}, kWidest);
    params_.weight = weight.data<Weight>();
    params_.weight_stride = weight.stride(-1);
    params_.epsilon = epsilon;
    params_.inverse_width = 1.0f / width();
    params_.weight_offset = gemma;
    params_.model_sensitive = model_sensitive;
  }

  int64_t width() const { return input_.size(-1); }
  int64_t row_count() const { return input_.numel() / width(); }
  bool adds() const { return bool(residual_in_); }

  rows::Access access() const { return access_; }

  const NormParams& params_for(const rows::Layout::Slab& slab) {
    params_.input = slab.view<const Element>(slots_[0]),
    params_.residual_in = slab.view<const Element>(slots_[1]);
    params_.out = slab.view<Element>(slots_[2]), params_.residual_out = slab.view<Element>(slots_[3]);
    params_.extent = slab.extent;
    return params_;
  }

 private:
  void check_output(const char* name, Tensor output) const {
    rows::check_shape(name, output, input_);
    rows::check_dtype<Element>(name, output);
    rows::check_writable(name, output);
    rows::check_same_or_apart(name, output, "input", input_);
    if (residual_in_) rows::check_same_or_apart(name, output, "residual_in", *residual_in_);
    rows::check_apart(name, output, "weight", weight_);
  }

  Tensor input_, weight_;
  Optional<Tensor> residual_in_;
  int slots_[4];
  rows::Access access_;
  NormParams params_;
};

}  // namespace rmsnorm
