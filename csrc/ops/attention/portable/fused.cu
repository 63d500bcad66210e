// Attention's backward pass in five products, where grad_queries.cu and grad_keys.cu make seven between them.
// A block holds a tile of keys and values, and the queries of each head that shares them stream past. All
// blocks add to the queries' gradients, in no fixed order.
#include "fused_tiling.h"

#if HEAD_QK <= ATTENTION_WIDEST_FUSED

#include "kernel.h"
#include "key_sums.h"
#include "query_sums.h"

namespace attention::portable {

// Its rows are keys, and its columns are queries.
template <class T>
using Pairs = Tile<T::kTeamRows, T::kTeamQueries>;

// It hides the keys past the end too, since grad_q sums over them.
template <class T>
JITOPS_DEVICE void mask(Pairs<T>& scores, const Place<T>& at, int query) {
  if (!at.band.cuts(query, T::kTeamQueries, at.team_row, T::kTeamRows)) return;
  // Counted from this lane's first pair, so that each comparison is with a constant.
  const int key = at.team_row + row_of(0), lead = key - (query + column_of(0));
  const int keys = at.band.keys - key, low = at.band.low - lead, high = at.band.high - lead;
  scores.each([&](float& x, int r, int c) {
    const int down = row_of(r) - row_of(0), offset = down - (column_of(c) - column_of(0));
    if (down >= keys || offset < low || offset > high) x = -kInfinity;
  });
}

template <class T>
JITOPS_DEVICE void fused(const BackwardParams& p, const Grid& grid) {
  Place<T> at(p, grid, p.grad_heads);
  if (at.is_empty()) return;
  zero_unused(at.key_rows(p.grad_k, at.head, p.head_qk), at, at.band.seen_keys());
  zero_unused(at.key_rows(p.grad_v, at.head, p.head_v), at, at.band.seen_keys());
  at.drop_unused_rows();
  if (at.is_empty()) return;

  // Where this team's scores start in a step, and where its part of grad_q does.
  constexpr int kKeyTeams = T::kRows / T::kTeamRows, kScoredAtOnce = T::kTeams / kKeyTeams * T::kTeamQueries;
  constexpr int kQueryTeams = T::kStep / T::kSumQueries, kSumColumns = kHeadQK * kQueryTeams / T::kTeams;
  static_assert(T::kTeams % kKeyTeams == 0 && T::kStep % kScoredAtOnce == 0,
                "the teams must share out a step");
  static_assert(T::kTeams / kQueryTeams * kSumColumns == kHeadQK, "the teams must share out grad_q");
  const unsigned place = team();
  const int own_key = at.team_row - at.block_row, own_query = place / kKeyTeams * T::kTeamQueries;
  const int sum_query = place % kQueryTeams * T::kSumQueries, sum_column = place / kQueryTeams * kSumColumns;

  const int key_head = at.head / (p.grad_heads / p.key_heads);
  const BlockRows<Element, T::kRows, kHeadQK, T::kThreads, true> keys(
      at.key_rows(p.k, key_head, p.head_qk).from_row(at.block_row), T::kHeldQKAt);
  const BlockRows<Element, T::kRows, kHeadV, T::kThreads, true> values(
      at.key_rows(p.v, key_head, p.head_v).from_row(at.block_row), T::kHeldVAt);
  const auto k = keys.template rows<T::kTeamRows>(own_key);
  const auto v = values.template rows<T::kTeamRows>(own_key);
  const auto k_columns = keys.template columns<kSumColumns>(sum_column);
  const auto all_probabilities = StepWeights<T>::at_offset(T::kProbabilitiesAt);
  const auto all_grads = StepWeights<T>::at_offset(T::kGradsAt);
  KeySums<T> key_sums;

  const int group = p.heads / p.grad_heads, first_head = at.head * group;
  Range queries = at.block_reach();
  queries.begin -= queries.begin % T::kStep;  // so that all blocks' steps agree with the scratch
  Stream<T> stream;
  for (int head = first_head; head < first_head + group; ++head) {
    stream.open(queries, at.query_rows(p.q, head, p.head_qk), at.query_rows(p.grad_out, head, p.head_v),
                at.totals(p, head));
    const GlobalSums<kHeadQK> sums = query_sums(p, at, head);
    Step<T> step = stream.await();
    for (int query = queries.begin; query < queries.end; query += T::kStep) {
      JITOPS_NO_UNROLL
      for (int scored = 0; scored < T::kStep; scored += kScoredAtOnce) {
        const int first = scored + own_query;
        const RowTotals* totals = step.totals + first;
        const bool is_any_huge = has_huge_rows<T::kTeamQueries>(totals);
        Pairs<T> probabilities = dot_rows(k, part_of<T::kTeamQueries>(step.qk, first));
        if (scored == 0) stream.request();  // while that product runs
        mask(probabilities, at, query + first);
        if (is_any_huge)
          lower_huge_rows(probabilities, p.scale, totals, at.query_rows(p.lse, head), query + first);
        probabilities.each(
            [&](float& x, int, int c) { x = weight_of(x, p.scale, totals[column_of(c)].offset); });
        Pairs<T> grads = dot_rows(v, part_of<T::kTeamQueries>(step.v, first));
        all_probabilities.put(own_key, first, probabilities);
        grads.each(
            [&](float& x, int r, int c) { x = probabilities(r, c) * (x - totals[column_of(c)].delta); });
        all_grads.put(own_key, first, grads);
      }
      __syncthreads();

      Tile<T::kSumQueries, kSumColumns> grad_q{};
      add_transposed(grad_q, all_grads, sum_query, k_columns);
      sums.add(query + sum_query, sum_column, grad_q);
      key_sums.add(all_probabilities, all_grads, step);
      // At the loop's head, AMD's compiler would have this wait for the additions too.
      step = stream.await();
    }
  }
  key_sums.write(p, at);
}

ATTENTION_KERNEL(clear_sums, clear_query_sums, QueryTiling, BackwardParams)
ATTENTION_KERNEL(fused_gradients, fused, FusedTiling, BackwardParams)
ATTENTION_KERNEL(round_sums, round_query_sums, QueryTiling, BackwardParams)

}  // namespace attention::portable

#endif
