// gdr's export: it checks its arguments and chooses a kernel.
#include <jitops/rows/host.h>
#include "params.h"

namespace rows = jitops::rows;

namespace {

using jitops::bfloat16;
using jitops::MutTensor;
using jitops::Optional;
using jitops::Tensor;

constexpr int64_t kRowsPerLaunch = 65535;  // a grid's reach along y
// Up to here, latency decides the time on an H100.
constexpr int kWideBlocksPerMultiprocessor = 4;

struct Plan {
  jitops::Kernel<UpdateParams> kernel;
  int64_t blocks_per_head;
};

Plan narrow{{"update", "update_narrow"}, Narrow::kBlocksPerHead};
Plan wide{{"update", "update_wide"}, Wide::kBlocksPerHead};
Plan strided{{"update", "update_strided"}, Narrow::kBlocksPerHead};

template <class Element>
void check_tensor(const char* name, Tensor tensor, const char* meaning, rows::Sizes sizes) {
  const jitops::Shape expected = rows::shape_of(sizes);
  JITOPS_CHECK(tensor.shape() == expected, name, " has shape ", tensor.shape(), ", but must be ", meaning,
               " = ", expected);
  rows::check_dtype<Element>(name, tensor);
}

void check_heads(int64_t key_dim, int64_t value_dim, int key_heads, int heads) {
  JITOPS_CHECK(key_heads > 0 && heads > 0 && heads % key_heads == 0, "num_heads_v (", heads,
               ") must be a positive multiple of num_heads_qk (", key_heads, ")");
  JITOPS_CHECK(key_dim == int64_t(key_heads) * kHeadDim, "key_dim is ", key_dim,
               ", but num_heads_qk * head_dim is ", int64_t(key_heads) * kHeadDim);
  JITOPS_CHECK(value_dim == int64_t(heads) * kHeadDim, "value_dim is ", value_dim,
               ", but num_heads_v * head_dim is ", int64_t(heads) * kHeadDim);
}

// Whether the output is the v channels of mixed_qkv, each of which is read before it is written.
bool replaces_values(Tensor output, Tensor qkv, int64_t key_dim) {
  const int64_t strides[] = {qkv.stride(0), qkv.stride(2), qkv.stride(1) * kHeadDim, qkv.stride(1)};
  for (int i = 0; i < 4; ++i)
    if (output.size(i) > 1 && output.stride(i) != strides[i]) return false;
  return output.data<bfloat16>() == qkv.data<bfloat16>() + 2 * key_dim * qkv.stride(1);
}

bool has_dense_heads(Tensor state) {
  return rows::is_vectorised(state, kQuad) && state.stride(3) == kQuad && state.stride(2) == kHeadDim * kQuad;
}

Plan& choose_plan(Optional<MutTensor> state, int64_t total_heads) {
  if (state && !has_dense_heads(*state)) return strided;
  return total_heads * wide.blocks_per_head > kWideBlocksPerMultiprocessor * jitops::multiprocessors()
             ? wide
             : narrow;
}

void fused_split_gdr_update(Tensor qkv, Tensor a_log, Tensor a, Tensor dt_bias, Tensor b_gate,
                            Optional<MutTensor> state, Optional<Tensor> indices, int64_t key_dim,
                            int64_t value_dim, int key_heads, int heads, int head_dim, float softplus_beta,
                            float softplus_threshold, float scale, bool normalise, MutTensor output) {
  JITOPS_CHECK(head_dim == kHeadDim, "this variant is for head_dim ", kHeadDim, ", not ", head_dim);
  check_heads(key_dim, value_dim, key_heads, heads);
  JITOPS_CHECK(__builtin_isnormal(softplus_beta) && softplus_beta > 0,
               "softplus_beta must be positive and finite, and is ", softplus_beta);
  JITOPS_CHECK(!__builtin_isnan(softplus_threshold), "softplus_threshold is NaN");
  JITOPS_CHECK(!__builtin_isnan(scale), "scale is NaN");
  JITOPS_CHECK(qkv.ndim() == 3, "mixed_qkv must have 3 dimensions, but has shape ", qkv.shape());
  const int64_t batch = qkv.size(0), steps = qkv.size(2);
  JITOPS_CHECK(batch <= INT32_MAX, "mixed_qkv has ", batch, " rows, more than int32 can count");
  check_tensor<bfloat16>("mixed_qkv", qkv, "[B, 2 * key_dim + value_dim, T]",
                         {batch, 2 * key_dim + value_dim, steps});
  check_tensor<float>("A_log", a_log, "[HV]", {heads});
  check_tensor<bfloat16>("dt_bias", dt_bias, "[HV]", {heads});
  check_tensor<bfloat16>("a", a, "[B * T, HV]", {batch * steps, heads});
  check_tensor<bfloat16>("b_gate", b_gate, "[B * T, HV]", {batch * steps, heads});
  check_tensor<bfloat16>("output", output, "[B, T, HV, V]", {batch, steps, heads, kHeadDim});
  if (indices && indices->numel() == 0) indices = {};
  if (indices) check_tensor<int32_t>("initial_state_indices", *indices, "[B]", {batch});
  if (state && state->numel() == 0) state = {};
  if (state) {
    check_tensor<float>("initial_state_source", *state, "[N, HV, K / 4, V, 4]",
                        {state->ndim() ? state->size(0) : 1, heads, kHeadDim / kQuad, kHeadDim, kQuad});
    JITOPS_CHECK(indices || batch <= 1, "initial_state_indices is needed to give each of ", batch,
                 " rows a state of its own");
    rows::check_writable("initial_state_source", *state);
    rows::check_apart("output", output, "initial_state_source", *state);
  }
  rows::check_writable("output", output);
  auto check_input = [&](const char* name, Tensor input, bool may_meet_output = false) {
    if (!may_meet_output) rows::check_apart("output", output, name, input);
    if (state) rows::check_apart("initial_state_source", *state, name, input);
  };
  check_input("mixed_qkv", qkv, replaces_values(output, qkv, key_dim));
  check_input("A_log", a_log), check_input("dt_bias", dt_bias);
  check_input("a", a), check_input("b_gate", b_gate);
  if (indices) check_input("initial_state_indices", *indices);
  if (steps == 0) return;

  UpdateParams p{};
  p.qkv = {qkv.data<bfloat16>(), qkv.stride(0), qkv.stride(1), qkv.stride(2)};
  if (state)
    p.state = {state->data<float>(), state->stride(0), state->stride(1), state->stride(2),
               state->stride(3),     state->stride(4), state->size(0)};
  if (state && indices) p.indices = {indices->data<int32_t>(), indices->stride(0)};
  p.output = {output.data<bfloat16>(), output.stride(0), output.stride(1), output.stride(2),
              output.stride(3)};
  p.a_log = {a_log.data<float>(), 0, a_log.stride(0)};
  p.dt_bias = {dt_bias.data<bfloat16>(), 0, dt_bias.stride(0)};
  p.a = {a.data<bfloat16>(), a.stride(0), a.stride(1)};
  p.b_gate = {b_gate.data<bfloat16>(), b_gate.stride(0), b_gate.stride(1)};
  p.steps = steps;
  p.key_dim = key_dim;
  p.value_heads_per_key_head = heads / key_heads;
  p.softplus_beta = softplus_beta;
  p.inverse_softplus_beta = 1 / softplus_beta;
  p.softplus_threshold = softplus_threshold;
  p.scale = scale > 0 ? scale : float(1 / __builtin_sqrt(kHeadDim));
  p.normalise = normalise;

  Plan& plan = choose_plan(state, batch * heads);
  for (; p.first_row < batch; p.first_row += kRowsPerLaunch) {
    const jitops::Extent grid{heads * plan.blocks_per_head,
                              rows::smaller(batch - p.first_row, kRowsPerLaunch)};
    plan.kernel({grid, kBlockThreads, 0, true}, p);
  }
}
JITOPS_EXPORT(fused_split_gdr_update);

}  // namespace
