// The export of multi-head latent attention. Its parameters are those of the op in
// jitops/families/attention/paged/latent.py.
#include "arguments.h"

namespace attention::paged {
namespace {

void mla_decode_into(MutTensor o, Optional<MutTensor> lse, Tensor q, Tensor kv_buffer, Tensor qo_indptr,
                     Tensor kv_indptr, Tensor kv_indices, Optional<Tensor> kv_last_page_lens,
                     Optional<Tensor> q_scale, Optional<Tensor> kv_scale, int64_t max_seqlen_q,
                     int64_t page_size, float sm_scale, bool causal, int64_t num_kv_splits) {
  JITOPS_CHECK(page_size > 0, "page_size must be positive, not ", page_size);
  JITOPS_CHECK(kv_buffer.ndim() == 4 && kv_buffer.size(1) == page_size && kv_buffer.size(2) == 1 &&
                   kv_buffer.size(3) == kHeadQK,
               "kv_buffer has shape ", kv_buffer.shape(), ", but must be [pages, page_size, 1, ", kHeadQK,
               "] with a page_size of ", page_size);
  JITOPS_CHECK(q.ndim() == 3 && q.size(2) == kHeadQK, "q has shape ", q.shape(), ", but must be [total, H, ",
               kHeadQK, "]");
  const int batch = batch_of("qo_indptr", qo_indptr);
  Call call(q, {"kv_buffer", kv_buffer}, {"kv_buffer", kv_buffer}, {"o", o}, true, batch);
  Params& p = call.p;
  call.pack_queries(checked_integers("qo_indptr", qo_indptr, batch + 1));
  // As in AITER, these may have entries to spare.
  auto at_least = [](const char* name, Tensor tensor, int64_t size) {
    return checked_integers(name, tensor, clamped(tensor.numel(), size, INT64_MAX));
  };
  p.keys.starts = at_least("kv_indptr", kv_indptr, batch + 1), p.keys.ends = p.keys.starts + 1;
  call.look_up_in(at_least("kv_indices", kv_indices, 0), 0, batch, kv_indices.numel());
  if (page_size > 1) {
    JITOPS_CHECK(kv_last_page_lens, "a page_size above 1 needs kv_last_page_lens");
    p.keys.tails = at_least("kv_last_page_lens", *kv_last_page_lens, batch);
    p.keys.unit = p.pages.size, p.keys.more = -p.pages.size;
  }
  call.set_window(-1, causal ? 0 : -1);
  call.set_splits("num_kv_splits", num_kv_splits);
  call.set_lse("lse", lse, true);
  p.scale = checked_scale("sm_scale", sm_scale);
  p.descales.q = call.descale("q_scale", q_scale);
  p.descales.k = p.descales.v = call.descale("kv_scale", kv_scale);
  call.keep_descales_of_fp8();
  p.fills_padding = bool(lse);
  call.run(max_seqlen_q);
}
JITOPS_EXPORT(mla_decode_into);

}  // namespace
}  // namespace attention::paged
