// The forward's exports. Each kind of library links them with its own functions of kind.h.
#include "arguments.h"

namespace attention {
namespace {

// One allocation serves both needs.
void provide(ForwardParams& p, ForwardNeeds needs) {
  const int64_t rows = p.queries.rows, entries = batch_entries(p);
  const int64_t floats = needs.lse && !p.lse.data ? entries * p.heads * rows : 0;
  if (!floats && !needs.counter) return;
  auto* memory = static_cast<float*>(jitops::workspace((floats + needs.counter) * sizeof(float)));
  if (floats) p.lse = {memory, entries > 1 ? p.heads * rows : 0, rows > 1, p.heads > 1 ? rows : 0};
  if (needs.counter) p.counter = reinterpret_cast<uint32_t*>(memory + floats);
}

void attend(MutTensor out, Optional<Tensor> lse, const Arguments& arguments, int64_t splits) {
  JITOPS_CHECK(splits >= 0, "num_splits must be 0 or more, not ", splits);
  Call call(arguments);
  const Problem& problem = call.problem;
  const auto out_rows = call.rows<Element>("out", out, problem.queries, problem.heads, problem.head_v);
  const auto lse_rows = lse ? call.row_values<float>("softmax_lse", *lse) : Rows<float>{};
  call.check_outputs(2, {{"out", out}, {"softmax_lse", lse}});
  ForwardParams p{problem, call.extras, out_rows, lse_rows, nullptr, int(rows::smaller(splits, kUnbounded))};
  const ForwardNeeds needs = call.is_empty() ? ForwardNeeds{} : accept(p);
  provide(p, needs);
  call.cut_to_bias(p);
  if (needs.padding) call.fill_padding(p, {{p.queries, out_rows, lse_rows, p.heads, p.head_v}}, p.counter);
  if (!call.is_empty()) run(p);
}

// The parameters are those of the ops in jitops/families/attention/forward.py. Only the backward looks at
// `deterministic`.
template <class... Lse>
struct Forward {
  static void call(MutTensor out, Lse... lse, Tensor q, Tensor k, Tensor v, Optional<Tensor> cu_seqlens_q,
                   Optional<Tensor> cu_seqlens_k, Optional<Tensor> cu_seqlens_kv,
                   Optional<Tensor> cu_seqlens_q_padded, Optional<Tensor> cu_seqlens_k_padded,
                   Optional<Tensor> bias, Optional<Tensor> alibi_slopes, Optional<Tensor> dropout_seed,
                   Optional<Tensor> sink_ptr, float softmax_scale, int64_t window_size_left,
                   int64_t window_size_right, bool top_left, float logits_soft_cap, float dropout_p,
                   bool /* deterministic */, int64_t num_splits) {
    attend(out, Optional<Tensor>(lse...),
           {q, k, v, cu_seqlens_q, cu_seqlens_k, cu_seqlens_kv, cu_seqlens_q_padded, cu_seqlens_k_padded,
            bias, alibi_slopes, dropout_seed, sink_ptr, softmax_scale, window_size_left, window_size_right,
            top_left, logits_soft_cap, dropout_p},
           num_splits);
  }
};
JITOPS_EXPORT_AS(forward, Forward<MutTensor>::call);
JITOPS_EXPORT_AS(forward_without_lse, Forward<>::call);

}  // namespace
}  // namespace attention
