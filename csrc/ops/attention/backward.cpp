// attention_bwd's export. Each kind of library links it with its own run().
#include "arguments.h"

namespace attention {
namespace {

constexpr int kScratchTileRows = 128;

int grad_heads_of(Tensor grad_k, const Problem& problem) {
  const int64_t heads = grad_k.ndim() < 2 ? 0 : grad_k.size(-2);
  const bool shares_heads = heads && heads % problem.key_heads == 0 && problem.heads % heads == 0;
  return shares_heads ? int(heads) : problem.key_heads;
}

void backward(MutTensor scratch, MutTensor grad_q, MutTensor grad_k, MutTensor grad_v,
              Optional<MutTensor> grad_bias, Tensor grad_out, Optional<Tensor> grad_lse, Tensor out,
              Tensor lse, Tensor q, Tensor k, Tensor v, Optional<Tensor> query_offsets,
              Optional<Tensor> key_offsets, Optional<Tensor> query_starts, Optional<Tensor> key_starts,
              Optional<Tensor> bias, Optional<Tensor> slopes, Optional<Tensor> seed, float scale,
              int64_t left, int64_t right, bool top_left, float soft_cap, float dropout, bool deterministic) {
  Call call({q, k, v, query_offsets, key_offsets, query_starts, key_starts, bias, slopes, seed, scale, left,
             right, top_left, soft_cap, dropout});
  const Problem& problem = call.problem;
  const Sequences &queries = problem.queries, &keys = problem.keys;
  BackwardParams p{};
  p.extras = call.extras;
  p.deterministic = deterministic;
  p.out = call.rows<const Element>("out", out, queries, problem.heads, problem.head_v);
  p.grad_out = call.rows<const Element>("dout", grad_out, queries, problem.heads, problem.head_v);
  p.lse = call.row_values<const float>("softmax_lse", lse);
  if (grad_lse) p.grad_lse = call.row_values<const float>("dlse", *grad_lse);
  p.grad_heads = grad_heads_of(grad_k, problem);
  p.grad_q = call.rows<Element>("dq", grad_q, queries, problem.heads, problem.head_qk);
  p.grad_k = call.rows<Element>("dk", grad_k, keys, p.grad_heads, problem.head_qk);
  p.grad_v = call.rows<Element>("dv", grad_v, keys, p.grad_heads, problem.head_v);
  if (grad_bias) p.grad_bias = call.grad_bias(*grad_bias);
  rows::check_dtype<float>("scratch", scratch);
  call.check_outputs(5, {{"dq", grad_q},
                         {"dk", grad_k},
                         {"dv", grad_v},
                         {"dbias", grad_bias ? Optional<Tensor>(*grad_bias) : Optional<Tensor>()},
                         {"scratch", scratch},
                         {"dout", grad_out},
                         {"dlse", grad_lse},
                         {"out", out},
                         {"softmax_lse", lse}});
  p.scratch = scratch.data<float>();
  p.scratch_floats = 4 + (kHeadQK + 3) * kScratchTileRows *
                             tile_count(queries, problem.batch, kScratchTileRows) * problem.heads;
  call.use_scratch(scratch, p.scratch_floats);
  call.fill_padding({{queries, p.grad_q, {}, problem.heads, problem.head_qk},
                     {keys, p.grad_k, {}, p.grad_heads, problem.head_qk},
                     {keys, p.grad_v, {}, p.grad_heads, problem.head_v}});
  if (call.is_empty()) return;
  static_cast<Problem&>(p) = problem;
  run(p);
}
JITOPS_EXPORT(backward);

}  // namespace
}  // namespace attention
