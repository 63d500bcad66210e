// The first half of attention's backward pass: the gradients of the queries and of the bias, and each
// query's RowTotals. A block holds a tile of queries, and the keys and values stream past.
#include "kernel.h"
#include "totals.h"

namespace attention::portable {

template <class T>
JITOPS_DEVICE void grad_queries(const BackwardParams& p, const Grid& grid) {
  const Place<T> at(p, grid, p.heads);
  if (at.is_empty()) return;
  const int key_head = at.head / (p.heads / p.key_heads);
  const Range keys = at.block_reach();
  Stream<T> stream;
  stream.open(keys, at.key_rows(p.k, key_head, p.head_qk), at.key_rows(p.v, key_head, p.head_v));

  PerRow<T, RowTotals> totals;
  PerRow<T> lse;
  bool is_any_huge = false;
  repeat<ScoreTile<T>::kLaneRows>([&](int r) {
    const int query = at.team_row + row_of(r);
    lse[r] = lse_of(p, at, query);
    totals[r] = find_totals(p, at, query, lse[r]);
    is_any_huge |= needs_lse(totals[r].offset);
    if (query < at.queries.length && lane_in_row() == 0) at.totals(p, at.head)[query] = totals[r];
  });
  is_any_huge = any_in_team(is_any_huge);
  const HeldRows<T, kHeadQK> q(at.query_rows(p.q, at.head, p.head_qk).from_row(at.team_row), {T::kHeldQKAt});
  const HeldRows<T, kHeadV> grad_out(at.query_rows(p.grad_out, at.head, p.head_v).from_row(at.team_row),
                                     {T::kHeldVAt});
  const Scoring<T> scoring(p, p.extras, at, at.head);
  ResultTile<T, kHeadQK> grad_q{};
  for (int key = keys.begin; key < keys.end; key += T::kStep) {
    const Step<T> step = stream.next();
    if (at.team_skips(key)) continue;

    ScoreTile<T> scores = dot_rows(q, step.qk);
    Scored<T> scored = scoring.score(scores, key);
    if (is_any_huge)
      scores.each([&](float& x, int r, int) {
        if (needs_lse(totals[r].offset)) x = less_lse(x, scoring.unit(), lse[r]);
      });
    const ScoreTile<T> kept = scoring.survivors(key);
    ScoreTile<T> grads = dot_rows(grad_out, step.v);
    scored.forget_hidden(scores, grads);
    grads.each([&](float& grad, int r, int c) {
      const float probability = weight_of(scores(r, c), scoring.unit(), totals[r].offset);
      grad = probability * (grad * kept(r, c) * scoring.rescale() - totals[r].delta);
    });
    scoring.write_grad_bias(p.grad_bias, grads, key);
    grads.each([&](float& grad, int r, int c) { grad *= scored.derivatives(r, c); });
    add_weighted<T>(grad_q, grads, step.qk, scored.hides);
  }

  at.finish_gradient(grad_q, p.scale);
  write_result<T>(at.query_rows(p.grad_q, at.head, p.head_qk).from_row(at.team_row), grad_q);
}

ATTENTION_KERNELS(grad_queries, Pass::kGradQueries, BackwardParams)

}  // namespace attention::portable
