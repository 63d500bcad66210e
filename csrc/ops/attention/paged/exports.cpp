// The exports of attention over a cache. Their parameters are those of the ops in
// jitops/families/attention/paged/.
#include "arguments.h"

namespace attention::paged {
namespace {

void unified_attention_into(MutTensor out, Tensor q, Tensor k, Tensor v, Tensor cu_seqlens_q,
                            Tensor seqused_k, Tensor block_table, Optional<Tensor> q_descale,
                            Optional<Tensor> k_descale, Optional<Tensor> v_descale,
                            Optional<Tensor> alibi_slopes, Optional<Tensor> sinks, int64_t max_seqlen_q,
                            float softmax_scale, int64_t window_size_left, int64_t window_size_right,
                            float softcap, bool fills_padding) {
  const int batch = count_of("seqused_k", seqused_k.numel(), "sequences");
  Call call(q, {"k", k}, {"v", v}, {"out", out}, true, batch);
  Params& p = call.p;
  // As in AITER, there may be offsets to spare.
  const int64_t offsets = clamped(cu_seqlens_q.numel(), batch + 1, INT64_MAX);
  call.pack_queries(checked_integers("cu_seqlens_q", cu_seqlens_q, offsets));
  p.keys.ends = checked_integers("seqused_k", seqused_k, batch);
  call.look_up_in("block_table", block_table);
  call.set_window(window_size_left, window_size_right);
  call.set_descales(q_descale, k_descale, v_descale);
  p.scale = checked_scale("softmax_scale", softmax_scale);
  p.soft_cap = checked_soft_cap("softcap", softcap);
  p.slopes = checked_slopes(alibi_slopes, batch, p.heads), p.slopes_from_first = true;
  p.sinks = checked_sinks("sinks", sinks, p.heads);
  p.fills_padding = fills_padding;
  call.run(max_seqlen_q);
}
JITOPS_EXPORT(unified_attention_into);

void paged_varlen_attention_into(MutTensor out, Optional<MutTensor> softmax_lse, Tensor q, Tensor k, Tensor v,
                                 Tensor cu_seqlens_q, Tensor cu_seqlens_k, Tensor block_table,
                                 Optional<Tensor> cu_seqlens_q_padded, Optional<Tensor> alibi_slopes,
                                 Optional<Tensor> sink_ptr, int64_t max_seqlen_q, float softmax_scale,
                                 int64_t window_size_left, int64_t window_size_right, bool top_left,
                                 float logits_soft_cap, int64_t num_splits) {
  const int batch = batch_of("cu_seqlens_q", cu_seqlens_q);
  Call call(q, {"k", k}, {"v", v}, {"out", out}, true, batch);
  Params& p = call.p;
  call.pack_queries(checked_integers("cu_seqlens_q", cu_seqlens_q, batch + 1),
                    checked_integers("cu_seqlens_q_padded", cu_seqlens_q_padded, batch + 1));
  p.keys.offsets = checked_integers("cu_seqlens_k", cu_seqlens_k, batch + 1);
  call.look_up_in("block_table", block_table);
  call.set_window(window_size_left, window_size_right), p.top_left = top_left;
  call.set_splits("num_splits", num_splits);
  call.set_lse("softmax_lse", softmax_lse);
  p.scale = checked_scale("softmax_scale", softmax_scale);
  p.soft_cap = checked_soft_cap("logits_soft_cap", logits_soft_cap);
  p.slopes = checked_slopes(alibi_slopes, batch, p.heads);
  p.sinks = checked_sinks("sink_ptr", sink_ptr, p.heads);
  p.fills_padding = true;
  call.run(max_seqlen_q);
}
JITOPS_EXPORT(paged_varlen_attention_into);

// A sequence's keys end at cache_seqlens + more_keys + its share of cu_seqlens_k_new. A negative more_keys
// stands for all that the cache holds.
void kvcache_attention_into(MutTensor out, Optional<MutTensor> softmax_lse, Tensor q, Tensor k_cache,
                            Tensor v_cache, Optional<Tensor> cache_seqlens, Optional<Tensor> cache_batch_idx,
                            Optional<Tensor> cache_leftpad, Optional<Tensor> block_table,
                            Optional<Tensor> page_table, Optional<Tensor> cu_seqlens_q,
                            Optional<Tensor> cu_seqlens_k_new, Optional<Tensor> q_descale,
                            Optional<Tensor> k_descale, Optional<Tensor> v_descale,
                            Optional<Tensor> alibi_slopes, Optional<Tensor> s_aux, int64_t more_keys,
                            int64_t max_seqlen_q, float softmax_scale, int64_t window_size_left,
                            int64_t window_size_right, int64_t attention_chunk, float softcap,
                            int64_t num_splits) {
  const int batch = cu_seqlens_q ? batch_of("cu_seqlens_q", *cu_seqlens_q)
                                 : count_of("q", q.ndim() ? q.size(0) : 0, "sequences");
  Call call(q, {"k_cache", k_cache}, {"v_cache", v_cache}, {"out", out}, bool(cu_seqlens_q), batch);
  Params& p = call.p;
  call.pack_queries(checked_integers("cu_seqlens_q", cu_seqlens_q, batch + 1));
  const int32_t* entries = checked_integers("cache_batch_idx", cache_batch_idx, batch);
  JITOPS_CHECK(!block_table || !page_table, "block_table and page_table are one argument: pass only one");
  if (block_table || page_table)
    call.look_up_in(block_table ? "block_table" : "page_table", block_table ? *block_table : *page_table,
                    entries);
  else
    call.take_blocks(entries);
  p.keys.starts = checked_integers("cache_leftpad", cache_leftpad, batch);
  p.keys.ends = checked_integers("cache_seqlens", cache_seqlens, batch);
  p.keys.offsets = checked_integers("cu_seqlens_k_new", cu_seqlens_k_new, batch + 1);
  p.keys.more = more_keys < 0 ? p.keys.capacity : int(rows::smaller(more_keys, p.keys.capacity));
  call.set_window(window_size_left, window_size_right);
  JITOPS_CHECK(attention_chunk >= 0, "attention_chunk must be 0 or more, not ", attention_chunk);
  p.chunk = int(rows::smaller(attention_chunk, kUnbounded));
  call.set_descales(q_descale, k_descale, v_descale);
  call.keep_descales_of_fp8();
  call.set_splits("num_splits", num_splits);
  call.set_lse("softmax_lse", softmax_lse);
  p.scale = checked_scale("softmax_scale", softmax_scale);
  p.soft_cap = checked_soft_cap("softcap", softcap);
  p.slopes = checked_slopes(alibi_slopes, batch, p.heads);
  p.sinks = checked_sinks("s_aux", s_aux, p.heads);
  p.fills_padding = bool(cu_seqlens_q);
  call.run(cu_seqlens_q && max_seqlen_q > 0 ? max_seqlen_q : p.queries.rows);
}
JITOPS_EXPORT(kvcache_attention_into);

}  // namespace
}  // namespace attention::paged
