// Exports that take text, dtypes, optionals, lists, keywords and host tensors, or return a tensor.
#include <jitops/gpu.h>

#include <optional>
#include <string_view>
#include <vector>

using namespace jitops;

__global__ void add_kernel(float* out, const float* x, float factor, bool clears) {
  out[threadIdx.x] = (clears ? 0 : out[threadIdx.x]) + factor * x[threadIdx.x];
}

void add_to(MutTensor out, Tensor x, double factor, bool clears) {
  launch(add_kernel, {1, x.numel()}, out.data<float>(), x.data<float>(), factor, clears);
}

// Writes what it was given.
void echo(MutTensor out, Tensor like, std::string_view mode, DType dtype, Optional<int64_t> limit,
          std::optional<double> scale, Optional<bool> flag, Optional<DType> other,
          Optional<std::string_view> note, List<int> sizes, Optional<std::vector<double>> weights) {
  JITOPS_CHECK(mode != "bad", "no mode '", mode.substr(0, 2), "'");
  double* values = out.data<double>();
  for (int i = 0; i < 9; ++i) values[i] = 0;
  for (unsigned char byte : mode) values[0] += byte;
  values[1] = dtype.code * 100 + dtype.bits;
  values[2] = limit.value_or(-7);
  values[3] = scale.value_or(-7);
  values[4] = flag ? *flag : -7;
  values[5] = other ? other->bits : -7;
  values[6] = note ? int(note->size()) : -7;
  for (int size : sizes) values[7] = values[7] * 10 + size;
  for (double weight : weights.value_or({-7})) values[8] += weight;
}
JITOPS_EXPORT(echo, "out", "like", arg("mode") = "a", arg("dtype") = dtype_of<float16>, arg("limit") = {},
              arg("scale") = std::nullopt, arg("flag") = true, arg("other") = nullptr, arg("note") = {},
              arg("sizes") = {1, 2}, arg("weights") = {0.5, 0.25});

void weighted_sum(MutTensor out, List<Tensor> terms, List<double> weights, double scale) {
  for (int64_t i = 0; i < terms.size(); ++i) add_to(out, terms[i], weights[i] * scale, i == 0);
}
JITOPS_EXPORT(weighted_sum, "out", "terms", arg("weights") = {}, arg("scale") = 1);

void add_to_each(const std::vector<MutTensor>& targets, Tensor x) {
  for (MutTensor target : targets) add_to(target, x, 1, false);
}
JITOPS_EXPORT(add_to_each);

template <int Dim, int Factor>
int64_t scaled_size(Optional<Tensor> x, Optional<int> offset) {
  int64_t size = x->size(Dim);
  return size * Factor + *offset;
}
JITOPS_EXPORT_AS(rows_twice, scaled_size<0, 2>).named({"matrix", arg("offset") = 0});

// The host reads the table, and so does the kernel.
void add_table(MutTensor out, HostTensor table, Optional<MutHostTensor> copy) {
  add_to(out, table, table.data<float>()[0], true);
  if (copy) add_to(*copy, out, 1, true);
}
JITOPS_EXPORT(add_table, "out", "table", arg("copy") = {});

__global__ void select_kernel(float* out, int64_t* count, const float* x, int64_t size) {
  *count = 0;
  for (int64_t i = 0; i < size; ++i) {
    if (x[i] > 0 && out) out[*count] = x[i];
    *count += x[i] > 0;
  }
}

Tensor positives(Tensor x) {
  auto* count = static_cast<int64_t*>(workspace(sizeof(int64_t)));
  launch(select_kernel, {1, 1}, nullptr, count, x.data<float>(), x.numel());
  MutTensor out = new_tensor({read_back(count)}, x.dtype());
  launch(select_kernel, {1, 1}, out.data<float>(), count, x.data<float>(), x.numel());
  return out;
}
JITOPS_EXPORT(positives, "x");

MutTensor make(Optional<Tensor> like, int64_t rows, DType dtype) {
  await_stream();
  return new_tensor({rows, 3}, dtype);
}
JITOPS_EXPORT(make);

Tensor returns_its_argument(Tensor x) { return x; }
JITOPS_EXPORT(returns_its_argument);
