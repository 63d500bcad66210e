// attention's export. Each kind of library links it with its own run().
#include "arguments.h"

namespace attention {
namespace {

void forward(MutTensor out, MutTensor lse, MutTensor scratch, Tensor q, Tensor k, Tensor v,
             Optional<Tensor> query_offsets, Optional<Tensor> key_offsets, Optional<Tensor> query_starts,
             Optional<Tensor> key_starts, Optional<Tensor> bias, Optional<Tensor> slopes,
             Optional<Tensor> seed, float scale, int64_t left, int64_t right, bool top_left, float soft_cap,
             float dropout, bool /* deterministic */) {
  Call call({q, k, v, query_offsets, key_offsets, query_starts, key_starts, bias, slopes, seed, scale, left,
             right, top_left, soft_cap, dropout});
  const Problem& problem = call.problem;
  const auto out_rows = call.rows<Element>("out", out, problem.queries, problem.heads, problem.head_v);
  const auto lse_rows = call.row_values<float>("softmax_lse", lse);
  rows::check_dtype<int32_t>("scratch", scratch);
  call.check_outputs(3, {{"out", out}, {"softmax_lse", lse}, {"scratch", scratch}});
  call.use_scratch(scratch, 1);
  call.fill_padding({{problem.queries, out_rows, lse_rows, problem.heads, problem.head_v}});
  if (!call.is_empty())
    run(ForwardParams{problem, call.extras, out_rows, lse_rows, static_cast<uint32_t*>(scratch.raw_data()),
                      scratch.numel()});
}
JITOPS_EXPORT(forward);

}  // namespace
}  // namespace attention
