// Exports of every shape that the ABI allows.
#include <jitops/gpu.h>

#include <optional>
#include <stdexcept>
#include <string>

using jitops::MutTensor;
using jitops::Optional;
using jitops::Tensor;

__global__ void scale_kernel(float* out, const float* x, const float* bias, float factor, int64_t count) {
  int64_t i = int64_t(blockIdx.x) * blockDim.x + threadIdx.x;
  if (i < count) out[i] = x[i] * factor + (bias ? bias[i] : 0);
}

void affine(MutTensor out, Tensor x, Optional<Tensor> bias, double factor) {
  JITOPS_CHECK(out.shape() == x.shape(), "out has shape ", out.shape(), ", but x has ", x.shape());
  JITOPS_CHECK(out.is_contiguous() && x.is_contiguous(), std::string("out and x must be contiguous"));
  jitops::launch(scale_kernel, {(x.numel() + 63) / 64, 64}, out.data<float>(), x.data<float>(),
                 bias ? bias->data<float>() : nullptr, factor, x.numel());
}
JITOPS_EXPORT(affine);

void scale(MutTensor out, const Tensor& x, float factor) { affine(out, x, {}, factor); }
JITOPS_EXPORT(scale);

void two_scales(MutTensor twice, MutTensor thrice, Tensor x) { scale(twice, x, 2), scale(thrice, x, 3); }
JITOPS_EXPORT(two_scales);

void oversized_block(MutTensor out) {
  jitops::launch(scale_kernel, {1, 4096}, nullptr, nullptr, nullptr, 0, 0);
}
JITOPS_EXPORT(oversized_block);

int64_t stream_of(Tensor x) { return reinterpret_cast<int64_t>(jitops::stream()); }
JITOPS_EXPORT(stream_of);

int64_t stride(Tensor x, int dim) { return x.stride(dim); }
JITOPS_EXPORT(stride);

bool is_given(std::optional<Tensor> x) { return x.has_value(); }
JITOPS_EXPORT(is_given);

double mix(int64_t whole, double real, bool negate) { return (negate ? -1 : 1) * (whole + real); }
JITOPS_EXPORT(mix);

template <class Number>
Number identity(Number value) {
  return value;
}
JITOPS_EXPORT_AS(same_int64, identity<int64_t>);
JITOPS_EXPORT_AS(same_unsigned, identity<unsigned>);
JITOPS_EXPORT_AS(build, identity<bool>);

void throws(bool standard) {
  if (standard) throw std::runtime_error("thrown from C++");
  throw 42;
}
JITOPS_EXPORT(throws);

// Doubles x `steps` times, each time into a workspace of its own.
void through_workspaces(MutTensor out, Tensor x, int steps) {
  const float* values = x.data<float>();
  for (int step = 1; step <= steps + 1; ++step) {
    auto* next = static_cast<float*>(step > steps ? out.raw_data() : jitops::workspace(4 * x.numel()));
    jitops::launch(scale_kernel, {(x.numel() + 63) / 64, 64}, next, values, nullptr, step > steps ? 1 : 2,
                   x.numel());
    values = next;
  }
}
JITOPS_EXPORT(through_workspaces);

int64_t workspace_address(Tensor like, int64_t bytes) {
  return reinterpret_cast<int64_t>(jitops::workspace(bytes));
}
JITOPS_EXPORT(workspace_address);

void read_workspace(MutTensor out) {
  const auto* unwritten = static_cast<float*>(jitops::workspace(4 * out.numel()));
  jitops::launch(scale_kernel, {1, out.numel()}, out.data<float>(), unwritten, nullptr, 1, out.numel());
}
JITOPS_EXPORT(read_workspace);
