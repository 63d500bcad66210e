// The forward pass on AITER's objects.
#include "objects.h"

namespace attention {
namespace aiter {
namespace {

// How a causal object deals tiles to the chiplets. These are the values that AITER gives it.
uint32_t schedule_of(const Object& object, int heads, int queries) {
  if (object.heads_first) return 0;
  return object.mask != kFull && (heads % 8 || queries > 16384) ? 3 : 5;
}

void attend(const ForwardParams& p, void* plan, bool diagonal) {
  const Object& object = object_for(p, diagonal ? kBottomRight : kFull);
  auto a = arguments_for<ForwardArguments>(p);
  a.out = p.out.data, a.lse = p.lse.data, a.writes_lse = true;
  set_strides(p, p.out, p.heads, p.head_v, a.out_batch, a.out_row, a.out_head);
  a.lse_head = (p.heads > 1 ? p.lse.head_stride : p.lse.batch_stride) * sizeof(float);
  a.q_tile = object.tile * a.q_row.value;
  a.schedule = schedule_of(object, p.heads, p.queries.rows);
  if (object.packed) {
    const int slots = plan_pieces(p, p.queries, object, plan, plan_words(p, p.queries), a);
    a.queries = object.tile;  // the longest sequence
    return launch(object, {p.heads, slots}, a);
  }
  const Piece piece = Mask::of(p, p.queries.rows, p.keys.rows).query_piece(diagonal);
  if (!piece.queries) return;
  a.q = p.q.at(piece.query), a.out = p.out.at(piece.query), a.lse = p.lse.at(piece.query);
  a.queries = piece.queries, a.keys = piece.keys;
  const int64_t blocks = blocks_for(piece.queries, object.tile, diagonal && !object.heads_first);
  using jitops::Extent;
  launch(object, object.heads_first ? Extent(p.heads, blocks, p.batch) : Extent(blocks, p.heads, p.batch), a);
}

// The objects take only the LSE's stride between heads, and derive the others.
bool has_dense_lse(const ForwardParams& p) {
  const int64_t rows = p.queries.rows;
  return (rows == 1 || p.lse.row_stride == 1) && (p.heads == 1 || p.lse.head_stride == rows) &&
         (batch_entries(p) == 1 || p.lse.batch_stride == p.heads * rows);
}

}  // namespace
}  // namespace aiter

ForwardNeeds accept(const ForwardParams& p) {
  aiter::decline_unless_covered(p, p.extras, p.queries);
  aiter::decline_unless_addressable(p, "out", p.out, p.queries, p.heads, p.head_v);
  JITOPS_DECLINE_UNLESS(!p.lse.data || aiter::has_dense_lse(p),
                        "AITER's assembly needs a contiguous softmax_lse");
  return {true, false};
}

void run(const ForwardParams& p) {
  using namespace aiter;
  static jitops::Kernel<ForwardParams> clear_blind_queries("glue", "clear_blind_queries");
  void* plan = p.queries.starts ? jitops::workspace(plan_words(p, p.queries) * sizeof(int32_t)) : nullptr;
  if (p.queries.starts || Mask::of(p, p.queries.rows, p.keys.rows).blind_queries())
    clear_blind_queries({tile_count(p.queries, p.batch, kGlueRows), kGlueThreads}, p);
  if (is_causal(p)) attend(p, plan, true);
  if (!is_causal(p) || p.top_left) attend(p, plan, false);
}

}  // namespace attention
