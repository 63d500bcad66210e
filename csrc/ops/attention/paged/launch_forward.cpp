// The paged kernels as a kind of the dense forward, for short queries over long keys. Each batch entry's keys
// are one block.
#include "../kind.h"
#include "params.h"

namespace attention {

ForwardNeeds accept(const ForwardParams& p) {
  JITOPS_DECLINE_UNLESS(!paged::kIsQuantised && p.aligned && !p.extras.bias.data && !p.extras.dropout &&
                            int64_t(p.queries.rows) * (p.heads / p.key_heads) < paged::kRowLimit,
                        "these kernels need aligned rows, few queries, and no bias or dropout");
  return {false, false, false};
}

void run(const ForwardParams& p) {
  auto as_cache = [](Rows<const Element> rows) -> Rows<const paged::Stored> {
    return {reinterpret_cast<const paged::Stored*>(rows.data), rows.batch_stride, rows.row_stride,
            rows.head_stride};
  };
  paged::Params to{};
  to.q = p.q, to.k = as_cache(p.k), to.v = as_cache(p.v), to.out = p.out, to.lse = p.lse;
  to.queries = p.queries;
  to.keys = {p.keys.starts, p.keys.starts, p.keys.offsets, nullptr, 1, p.keys.offsets ? 0 : p.keys.rows,
             p.keys.rows};
  to.pages.entry_count = to.pages.block_count = to.batch = p.batch;
  to.pages.size = p.keys.rows;
  to.heads = p.heads, to.key_heads = p.key_heads, to.head_qk = p.head_qk, to.head_v = p.head_v;
  to.aligned = to.fills_padding = true;
  to.scale = p.scale, to.soft_cap = p.extras.soft_cap, to.slopes = p.extras.slopes, to.sinks = p.extras.sinks;
  to.left = p.left, to.right = p.right, to.top_left = p.top_left;
  to.splits = p.splits;
  to.most_queries = p.queries.starts && p.queries.rows <= p.batch ? 1 : p.queries.rows;
  paged::run(to);
}

}  // namespace attention
