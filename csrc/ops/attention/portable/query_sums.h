// The fused backward's sums for grad_q, which lie in the scratch: the work before and after it adds to them.
// Rows count from the first query that sees a key.
#pragma once

#include <jitops/tiles/exchange.h>

#include "totals.h"

namespace attention::portable {

template <class T>
JITOPS_DEVICE GlobalSums<kHeadQK> query_sums(const BackwardParams& p, const Place<T>& at, int head) {
  float* after_totals = p.scratch + scratch_rows(p) * (sizeof(RowTotals) / sizeof(float));
  return {after_totals + at.scratch_row(p, head) * kHeadQK};
}

// Gives a gradient of zeros to those of the block's rows that are not in `used`.
template <class T>
JITOPS_DEVICE void zero_unused(const Output& gradient, const Place<T>& at, Range used) {
  if (at.block_row >= used.begin && at.block_row + T::kRows <= used.end) return;
  constexpr int kChunks = kHeadQK / kChunkWidth;
  static_assert(T::kRows * kChunks % T::kThreads == 0);
  // All threads loop alike. Otherwise NVRTC keeps none of the caller's addresses in uniform registers.
  JITOPS_NO_UNROLL
  for (int first = 0; first < T::kRows * kChunks; first += T::kThreads) {
    const int i = first + threadIdx.x, row = at.block_row + i / kChunks;
    if (row < used.begin || row >= used.end)
      write_run<true>(gradient, row, i % kChunks * kChunkWidth, Chunk<Element>{});
  }
}

// Also finds each query's RowTotals.
template <class T>
JITOPS_DEVICE void clear_query_sums(const BackwardParams& p, const Grid& grid) {
  Place<T> at(p, grid, p.heads);
  if (at.is_empty()) return;
  zero_unused(at.query_rows(p.grad_q, at.head, p.head_qk), at, at.band.seeing_queries());
  at.drop_unused_rows();
  if (at.team_row >= at.queries.length) return;
  query_sums(p, at, at.head).template clear<T::kTeamRows>(at.team_row);
  repeat<Tile<T::kTeamRows, kHeadQK>::kLaneRows>([&](int r) {
    const int query = at.team_row + row_of(r);
    const RowTotals totals = find_totals(p, at, query, lse_of(p, at, query));
    if (query < at.queries.length && lane_in_row() == 0) at.totals(p, at.head)[query] = totals;
  });
}

template <class T>
JITOPS_DEVICE void round_query_sums(const BackwardParams& p, const Grid& grid) {
  Place<T> at(p, grid, p.heads);
  at.drop_unused_rows();
  if (at.team_row >= at.queries.length) return;
  auto grad_q = query_sums(p, at, at.head).template read<T::kTeamRows>(at.team_row);
  grad_q.each([&](float& x, int, int) { x *= p.scale; });
  write_rows<true>(at.query_rows(p.grad_q, at.head, p.head_qk).from_row(at.team_row), grad_q,
                   Room<Element, T::kTeamRows, kHeadQK>{0});
}

}  // namespace attention::portable
