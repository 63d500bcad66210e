// merge_attn_states: checks its arguments and chooses a kernel.
#include "merge_params.h"
#include "storage_host.h"

namespace {

using namespace kv_cache;
namespace rows = jitops::rows;
using jitops::MutTensor;
using jitops::Optional;
using jitops::Tensor;

jitops::Kernel<MergeParams> vectorised{"merge", "merge_vectorised"}, pairs{"merge", "merge_2_unaligned"};
jitops::Kernel<MergeParams> strided{"merge", "merge_strided"};

// The first `needed` tokens must be there, and the output's others may be.
bool has_tokens(int64_t tokens, int64_t needed, Tensor output) {
  return needed <= tokens && tokens <= output.size(0);
}

Strides describe_values(const char* name, Tensor values, Tensor output, int64_t needed) {
  JITOPS_CHECK(values.ndim() == 3 && has_tokens(values.size(0), needed, output) &&
                   values.size(1) == output.size(1) && values.size(2) == output.size(2),
               name, " has shape ", values.shape(), ", but output has ", output.shape());
  rows::check_dtype<Element>(name, values);
  rows::check_same_or_apart("output", output, name, values);
  return {values.stride(0), values.stride(1), values.stride(2)};
}

Strides describe_lse(const char* name, Tensor lse, Tensor output, int64_t needed) {
  JITOPS_CHECK(lse.ndim() == 2 && lse.size(0) == output.size(1) && has_tokens(lse.size(1), needed, output),
               name, " must be [heads, tokens], here ", rows::shape_of({output.size(1), output.size(0)}),
               ", but has shape ", lse.shape());
  rows::check_dtype<float>(name, lse);
  return {lse.stride(1), lse.stride(0), 0};
}

void merge_attn_states(MutTensor output, Tensor prefix_output, Tensor prefix_lse, Tensor suffix_output,
                       Tensor suffix_lse, Optional<MutTensor> output_lse,
                       Optional<int64_t> prefill_tokens_with_context, Optional<Tensor> output_scale) {
  JITOPS_CHECK(output.ndim() == 3, "output must be [tokens, heads, head_size], but has shape ",
               output.shape());
  rows::check_writable("output", output);
  const int64_t tokens = output.size(0), row_count = tokens * output.size(1), head_size = output.size(2);
  JITOPS_CHECK(row_count <= INT32_MAX && head_size <= INT32_MAX,
               "output may have fewer than 2^31 heads in all, and features in each, but has shape ",
               output.shape());
  const int64_t with_prefix = rows::smaller(prefill_tokens_with_context.value_or(tokens), tokens);
  JITOPS_CHECK(with_prefix >= 0, "prefill_tokens_with_context must not be negative, and is ", with_prefix);

  MergeParams p{};
  p.prefix.value_strides = describe_values("prefix_output", prefix_output, output, with_prefix);
  p.suffix.value_strides = describe_values("suffix_output", suffix_output, output, tokens);
  p.prefix.lse_strides = describe_lse("prefix_lse", prefix_lse, output, with_prefix);
  p.suffix.lse_strides = describe_lse("suffix_lse", suffix_lse, output, tokens);
  p.prefix.values = prefix_output.data<Element>(), p.prefix.lse = prefix_lse.data<float>();
  p.suffix.values = suffix_output.data<Element>(), p.suffix.lse = suffix_lse.data<float>();
  p.output = output.raw_data(), p.output_strides = {output.stride(0), output.stride(1), output.stride(2)};
  p.storage = storage_of("output", output);
  JITOPS_CHECK(output_scale || !is_fp8(p.storage), "an output of ", output.dtype(), " needs output_scale");
  if (output_scale) {
    rows::check_dtype<float>("output_scale", *output_scale);
    JITOPS_CHECK(output_scale->numel() == 1, "output_scale must hold one value, not have shape ",
                 output_scale->shape());
    p.output_scale = output_scale->data<float>();
  }
  if (output_lse) {
    p.lse_strides = describe_lse("output_lse", *output_lse, output, tokens);
    rows::check_writable("output_lse", *output_lse);
    rows::check_same_or_apart("output_lse", *output_lse, "prefix_lse", prefix_lse);
    rows::check_same_or_apart("output_lse", *output_lse, "suffix_lse", suffix_lse);
    p.output_lse = output_lse->data<float>();
  }
  p.rows = row_count, p.heads = output.size(1), p.head_size = head_size, p.tokens_with_prefix = with_prefix;

  const int width = width_of(
      rows::worse(access_to(output, p.storage), rows::access_of({prefix_output, suffix_output}, kWidest)));
  auto& kernel = width == kWidest ? vectorised : width == 2 ? pairs : strided;
  const int64_t lanes = rows::ceil_div(head_size, merged_at_once(width) * width);
  const int64_t across = lanes ? rows::smaller(lanes, kMergeThreads) : 1, down = kMergeThreads / across;
  // HIP counts a grid's threads along x in 32 bits.
  const int64_t rows_per_launch = UINT32_MAX / kMergeThreads * down;
  for (int64_t first = 0; first < row_count; first += rows_per_launch) {
    p.first_row = first;
    kernel({rows::ceil_div(rows::smaller(row_count - first, rows_per_launch), down), {across, down}, 0, true},
           p);
  }
}
JITOPS_EXPORT(merge_attn_states);

}  // namespace
