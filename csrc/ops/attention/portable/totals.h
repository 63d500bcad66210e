// Each query's RowTotals: how the backward finds them, and how a block of keys uses those that stream past.
#pragma once

#include "../sinks.h"
#include "place.h"

namespace attention::portable {

// The sum over a row of probability * its gradient equals that of output * its gradient.
template <class T>
JITOPS_DEVICE float dot_of_row(const Input& out, const Input& grad_out, int row) {
  float sum = 0;
  for (int first = 0; first < kHeadV; first += kLanesPerRow * kChunkWidth) {
    const int column = first + lane_in_row() * kChunkWidth;
    const auto a = jitops::to_float(read_chunk<!T::kGeneral>(out, row, column));
    const auto b = jitops::to_float(read_chunk<!T::kGeneral>(grad_out, row, column));
    repeat<kChunkWidth>([&](int i) { sum += delta_term(a[i], b[i]); });
  }
  return across_row(sum, jitops::Sum());
}

template <class T>
JITOPS_DEVICE float lse_of(const BackwardParams& p, const Place<T>& at, int query) {
  return query < at.queries.length ? *at.query_rows(p.lse, at.head).at(query, 0) : -kInfinity;
}

template <class T>
JITOPS_DEVICE RowTotals find_totals(const BackwardParams& p, const Place<T>& at, int query, float lse) {
  float delta = dot_of_row<T>(at.query_rows(p.out, at.head, p.head_v),
                              at.query_rows(p.grad_out, at.head, p.head_v), query);
  if (lse == -kInfinity) return {-kInfinity, 0};  // every probability is 0
  if (p.grad_sinks.data && lane_in_row() == 0)
    *at.query_rows(p.grad_sinks, at.head).at(query, 0) =
        grad_sink_of_row(sink_of(p.extras.sinks, at.head), lse, delta);
  if (p.grad_lse.data) delta -= *at.query_rows(p.grad_lse, at.head).at(query, 0);
  return {offset_of_lse(lse), delta};
}

// Here and below, a tile's columns are queries, and `totals` starts at that of its first.
template <int Queries>
JITOPS_DEVICE bool has_huge_rows(const RowTotals* totals) {
  bool found = false;
  repeat<(Queries + kTeamSize - 1) / kTeamSize>(
      [&](int i) { found |= needs_lse(totals[(i * kTeamSize + threadIdx.x % kTeamSize) % Queries].offset); });
  return any_in_team(found);
}

// Puts the scores of those that need it through less_lse(). `query` is the first column's.
template <class Scores>
JITOPS_DEVICE void lower_huge_rows(Scores& scores, float unit, const RowTotals* totals,
                                   const Matrix<const float>& lse, int query) {
  repeat<Scores::kLaneColumns>([&](int c) {
    if (!needs_lse(totals[column_of(c)].offset)) return;
    const float own = *lse.at(query + column_of(c), 0);
    repeat<Scores::kLaneRows>([&](int r) { scores(r, c) = less_lse(scores(r, c), unit, own); });
  });
}

}  // namespace attention::portable
