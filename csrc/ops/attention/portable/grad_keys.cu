// The second half of attention's backward pass: the gradients of the keys and values. A block holds a tile
// of both, and the queries of each head that shares them stream past, so its score tiles are transposed.
#include "kernel.h"
#include "totals.h"

namespace attention::portable {

template <class T, bool OfKeys, bool OfValues>
JITOPS_DEVICE void sum_gradients(const BackwardParams& p, const Place<T>& at) {
  const int key_head = at.head / (p.grad_heads / p.key_heads);
  const HeldRows<T, kHeadQK> k(at.key_rows(p.k, key_head, p.head_qk).from_row(at.team_row), {T::kHeldQKAt});
  const HeldRows<T, kHeadV> v(at.key_rows(p.v, key_head, p.head_v).from_row(at.team_row), {T::kHeldVAt});
  ResultTile<T, kHeadQK> grad_k{};
  ResultTile<T, kHeadV> grad_v{};
  const int group = p.heads / p.grad_heads, first_head = at.head * group;
  const Range queries = at.block_reach();
  Stream<T> stream;
  for (int head = first_head; head < first_head + group; ++head) {
    stream.open(queries, at.query_rows(p.q, head, p.head_qk), at.query_rows(p.grad_out, head, p.head_v),
                at.totals(p, head));
    const Scoring<T> scoring(p, p.extras, at, head);
    for (int query = queries.begin; query < queries.end; query += T::kStep) {
      const Step<T> step = stream.next();
      if (at.team_skips(query)) continue;

      const bool is_any_huge = has_huge_rows<T::kStep>(step.totals);
      ScoreTile<T> probabilities = dot_rows(k, step.qk);
      Scored<T> scored = scoring.score(probabilities, query);
      if (is_any_huge)
        lower_huge_rows(probabilities, scoring.unit(), step.totals, at.query_rows(p.lse, head), query);
      const ScoreTile<T> kept = scoring.survivors(query);
      ScoreTile<T> grads{};
      if constexpr (OfKeys) grads = dot_rows(v, step.v), scored.forget_hidden(probabilities, grads);
      probabilities.each([&](float& x, int r, int c) {
        const RowTotals totals = step.totals[column_of(c)];
        x = weight_of(x, scoring.unit(), totals.offset);
        grads(r, c) =
            x * (grads(r, c) * kept(r, c) * scoring.rescale() - totals.delta) * scored.derivatives(r, c);
        x *= kept(r, c);
      });
      if constexpr (OfValues) add_weighted<T>(grad_v, probabilities, step.v, scored.hides);
      if constexpr (OfKeys) add_weighted<T>(grad_k, grads, step.qk, scored.hides);
    }
  }

  if constexpr (OfKeys) {
    at.finish_gradient(grad_k, p.scale);
    write_result<T>(at.key_rows(p.grad_k, at.head, p.head_qk).from_row(at.team_row), grad_k);
  }
  if constexpr (OfValues) {
    const float rescale = Scoring<T>(p, p.extras, at, first_head).rescale();
    grad_v.each([&](float& x, int, int) { x *= rescale; });
    write_result<T>(at.key_rows(p.grad_v, at.head, p.head_v).from_row(at.team_row), grad_v);
  }
}

template <class T>
JITOPS_DEVICE void grad_keys(const BackwardParams& p, const Grid& grid) {
  const Place<T> at(p, grid, p.grad_heads);
  if (at.is_empty()) return;
  if constexpr (T::kParts == 1) {
    sum_gradients<T, true, true>(p, at);
  } else {
    blockIdx.y == 0 ? sum_gradients<T, true, false>(p, at) : sum_gradients<T, false, true>(p, at);
  }
}

ATTENTION_KERNELS(grad_keys, Pass::kGradKeys, BackwardParams)

}  // namespace attention::portable
