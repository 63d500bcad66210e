// The backward pass on AITER's objects, which give grad_k and grad_v a head for each of q's.
#include "objects.h"

namespace attention {
namespace aiter {
namespace {

// The scratch has kHeadQK + 3 floats for each of these. A Workspace takes all but one, and a plan the rest.
int64_t scratch_rows(const Problem& p) {
  return tile_count(p.queries, p.batch, kSmallestTile) * kSmallestTile * p.heads;
}

int64_t scratch_floats(const Problem& p) { return 4 + (kHeadQK + 3) * scratch_rows(p); }

Workspace workspace_of(const BackwardParams& p) {
  const int skipped = p.queries.starts ? 0 : Mask::of(p, p.queries.rows, p.keys.rows).blind_queries();
  const int64_t rows = int64_t(p.queries.starts ? 1 : p.batch) * p.heads * (p.queries.rows - skipped);
  return {p.scratch, p.scratch + rows * kHeadQK, p.scratch + rows * (kHeadQK + 1), rows, skipped};
}

// AITER's bottom-right objects go unused: gfx950's stores past the end of grad_k and grad_v.
void differentiate(const BackwardParams& p, const Workspace& space, bool diagonal) {
  const Object& object = object_for(p, diagonal ? kTopLeft : kFull);
  auto a = arguments_for<BackwardArguments>(p);
  a.grad_out = p.grad_out.data, a.grad_k = p.grad_k.data, a.grad_v = p.grad_v.data;
  set_strides(p, p.grad_out, p.heads, kHeadV, a.grad_out_batch, a.grad_out_row, a.grad_out_head);
  set_strides(p, p.grad_k, p.heads, kHeadQK, a.grad_k_batch, a.grad_k_row, a.grad_k_head);
  set_strides(p, p.grad_v, p.heads, kHeadV, a.grad_v_batch, a.grad_v_row, a.grad_v_head);
  a.grad_q_sums = space.grad_q_sums, a.lse = space.lse, a.delta = space.delta;
  a.lse_head = p.queries.rows * sizeof(float);
  a.log2e = kLog2E;
  a.k_tile = object.tile * a.k_row.value;
  if (object.packed) {
    float* spare = space.delta + space.rows;
    const int slots = plan_pieces(p, p.keys, object, spare, p.scratch + scratch_floats(p) - spare, a);
    return launch(object, {1, p.heads, slots}, a);
  }
  const Piece piece = Mask::of(p, p.queries.rows, p.keys.rows).key_piece(diagonal);
  if (!piece.keys) return;
  a.q = p.q.at(piece.query), a.grad_out = p.grad_out.at(piece.query);
  a.k = p.k.at(piece.key), a.grad_k = p.grad_k.at(piece.key);
  a.v = p.v.at(piece.key), a.grad_v = p.grad_v.at(piece.key);
  a.queries = piece.queries, a.keys = piece.keys;
  launch(object, {blocks_for(piece.keys, object.tile, diagonal), p.heads, p.batch}, a);
}

}  // namespace
}  // namespace aiter

int parts_for(const Problem& p) { return p.heads / p.key_heads; }

int64_t accept(const BackwardParams& p) {
  using namespace aiter;
  JITOPS_DECLINE_UNLESS(!p.deterministic, "AITER's backward is not deterministic");
  decline_unless_covered(p, p.extras, p.keys);
  decline_unless_addressable(p, "out", p.out, p.queries, p.heads, p.head_v);
  decline_unless_addressable(p, "dout", p.grad_out, p.queries, p.heads, p.head_v);
  decline_unless_addressable(p, "dq", p.grad_q, p.queries, p.heads, p.head_qk);
  decline_unless_addressable(p, "dk", p.grad_k, p.keys, p.heads, p.head_qk);
  decline_unless_addressable(p, "dv", p.grad_v, p.keys, p.heads, p.head_v);
  JITOPS_DECLINE_UNLESS(!p.keys.starts || plan_words(p, p.keys) <= scratch_rows(p),
                        "AITER's backward takes no packed call with so many keys for each query");
  return scratch_floats(p) * sizeof(float);
}

void run(const BackwardParams& p) {
  using namespace aiter;
  static jitops::Kernel<BackwardParams, Workspace> prepare("glue", "prepare"),
      narrow("glue", "narrow_grad_q");
  static jitops::Kernel<BackwardParams> clear_unseen_keys("glue", "clear_unseen_keys");
  const Workspace space = workspace_of(p);
  const jitops::Launch each_row{tile_count(p.queries, p.batch, kGlueRows) * p.heads, kGlueThreads};
  prepare(each_row, p, space);
  if (is_causal(p)) differentiate(p, space, true);
  if (!is_causal(p) || !p.top_left) differentiate(p, space, false);
  if (p.keys.starts || Mask::of(p, p.queries.rows, p.keys.rows).seen_keys() < p.keys.rows)
    clear_unseen_keys({tile_count(p.keys, p.batch, kGlueRows), kGlueThreads}, p);
  narrow(each_row, p, space);
}

}  // namespace attention
