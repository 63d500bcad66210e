// The backward's export. Each kind of library links it with its own functions of kind.h.
#include "arguments.h"

namespace attention {
namespace {

// Has the kernels write grad_k and grad_v in parts, and then sums those into the caller's tensors.
class Parts {
 public:
  // `others_aligned` is Problem::aligned, but for grad_k and grad_v.
  Parts(BackwardParams& p, int count, bool others_aligned)
      : sum_{
            {{nullptr, p.grad_k, uint32_t(p.head_qk / 8), 0}, {nullptr, p.grad_v, uint32_t(p.head_v / 8), 0}},
            uint32_t(p.keys.rows),
            uint32_t(p.key_heads),
            count,
            p.aligned} {
    p.grad_heads = p.key_heads * count;
    if (count == 1) return;
    p.grad_k = dense_rows<Element>(p, p.keys, p.grad_heads, p.head_qk);
    p.grad_v = dense_rows<Element>(p, p.keys, p.grad_heads, p.head_v);
    p.aligned = others_aligned;
    heads_ = batch_entries(p) * p.keys.rows * p.key_heads;
  }

  // One allocation holds the kind's scratch, and then the parts.
  void allocate(BackwardParams& p, int64_t scratch_bytes) {
    const int64_t start =
        rows::ceil_div(scratch_bytes, JITOPS_WORKSPACE_ALIGNMENT) * JITOPS_WORKSPACE_ALIGNMENT;
    const int64_t parts = heads_ * sum_.parts;
    auto* memory =
        static_cast<char*>(jitops::workspace(start + parts * (p.head_qk + p.head_v) * sizeof(Element)));
    p.scratch = reinterpret_cast<float*>(memory);
    if (!parts) return;
    sum_.tensors[0].parts = p.grad_k.data = reinterpret_cast<Element*>(memory + start);
    sum_.tensors[1].parts = p.grad_v.data = p.grad_k.data + parts * p.head_qk;
  }

  // Only few keys have parts, or those that AITER's objects can address, so 32 bits count the threads.
  void sum() {
    static jitops::Kernel<SumParams> sum_parts("padding", "sum_parts");
    uint32_t most = 0;
    for (SummedTensor& tensor : sum_.tensors)
      if ((tensor.threads = heads_ * tensor.groups) > most) most = tensor.threads;
    sum_parts({{rows::ceil_div(most, kSumThreads), 2}, kSumThreads, 0, true}, sum_);
  }

 private:
  SumParams sum_;
  int64_t heads_ = 0;  // in all rows of grad_k, or 0 if it comes whole
};

// The parameters are those of the op in jitops/families/attention/backward.py.
void backward(MutTensor dq, MutTensor dk, MutTensor dv, Optional<MutTensor> dbias, Optional<MutTensor> dsink,
              Tensor dout, Optional<Tensor> dlse, Tensor out, Tensor softmax_lse, Tensor q, Tensor k,
              Tensor v, Optional<Tensor> cu_seqlens_q, Optional<Tensor> cu_seqlens_k,
              Optional<Tensor> cu_seqlens_kv, Optional<Tensor> cu_seqlens_q_padded,
              Optional<Tensor> cu_seqlens_k_padded, Optional<Tensor> bias, Optional<Tensor> alibi_slopes,
              Optional<Tensor> dropout_seed, Optional<Tensor> sink_ptr, float softmax_scale,
              int64_t window_size_left, int64_t window_size_right, bool top_left, float logits_soft_cap,
              float dropout_p, bool deterministic, int64_t /* num_splits */) {
  Call call({q, k, v, cu_seqlens_q, cu_seqlens_k, cu_seqlens_kv, cu_seqlens_q_padded, cu_seqlens_k_padded,
             bias, alibi_slopes, dropout_seed, sink_ptr, softmax_scale, window_size_left, window_size_right,
             top_left, logits_soft_cap, dropout_p});
  const Problem& problem = call.problem;
  const Sequences &queries = problem.queries, &keys = problem.keys;
  BackwardParams p{};
  p.extras = call.extras;
  p.deterministic = deterministic;
  p.out = call.rows<const Element>("out", out, queries, problem.heads, problem.head_v);
  p.grad_out = call.rows<const Element>("dout", dout, queries, problem.heads, problem.head_v);
  p.lse = call.row_values<const float>("softmax_lse", softmax_lse);
  if (dlse) p.grad_lse = call.row_values<const float>("dlse", *dlse);
  p.grad_q = call.rows<Element>("dq", dq, queries, problem.heads, problem.head_qk);
  const bool others_aligned = problem.aligned;
  p.grad_k = call.rows<Element>("dk", dk, keys, problem.key_heads, problem.head_qk);
  p.grad_v = call.rows<Element>("dv", dv, keys, problem.key_heads, problem.head_v);
  if (dbias) p.grad_bias = call.grad_bias(*dbias);
  JITOPS_CHECK(sink_ptr || !dsink, "dsink is given, but sink_ptr is not");
  if (dsink) p.grad_sinks = call.row_values<float>("dsink", *dsink);
  call.check_outputs(5, {{"dq", dq},
                         {"dk", dk},
                         {"dv", dv},
                         {"dbias", dbias ? Optional<Tensor>(*dbias) : Optional<Tensor>()},
                         {"dsink", dsink ? Optional<Tensor>(*dsink) : Optional<Tensor>()},
                         {"dout", dout},
                         {"dlse", dlse},
                         {"out", out},
                         {"softmax_lse", softmax_lse}});
  static_cast<Problem&>(p) = problem;

  Parts parts(p, call.is_empty() ? 1 : parts_for(p), others_aligned);
  if (!call.is_empty()) parts.allocate(p, accept(p));
  call.cut_to_bias(p);
  call.fill_padding(p, {{p.queries, p.grad_q, {}, p.heads, p.head_qk},
                        {p.keys, p.grad_k, {}, p.grad_heads, p.head_qk},
                        {p.keys, p.grad_v, {}, p.grad_heads, p.head_v}});
  if (call.is_empty()) return;
  run(p);
  parts.sum();
}
JITOPS_EXPORT(backward);

}  // namespace
}  // namespace attention
