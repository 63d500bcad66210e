// Attention's forward pass. A block holds a tile of queries, and the keys and values stream past.
#include "../sinks.h"
#include "kernel.h"
#include "softmax.h"

namespace attention::portable {

template <class T>
JITOPS_DEVICE void forward(const ForwardParams& p, const Grid& grid) {
  const Place<T> at(p, grid, p.heads);
  if (at.is_empty()) return;
  const int key_head = at.head / (p.heads / p.key_heads);
  const Range keys = at.block_reach();
  Stream<T> stream;
  stream.open(keys, at.key_rows(p.k, key_head, p.head_qk), at.key_rows(p.v, key_head, p.head_v));

  const HeldRows<T, kHeadQK> q(at.query_rows(p.q, at.head, p.head_qk).from_row(at.team_row), {T::kHeldQKAt});
  const Scoring<T> scoring(p, p.extras, at, at.head);
  RunningSoftmax<ScoreTile<T>> softmax(scoring.unit());
  ResultTile<T, kHeadV> out{};
  for (int key = keys.begin; key < keys.end; key += T::kStep) {
    const Step<T> step = stream.next();
    if (at.team_skips(key)) continue;

    ScoreTile<T> tile = dot_rows(q, step.qk);
    const bool hides = scoring.score(tile, key).hides;
    softmax.weigh(tile, out);
    const ScoreTile<T> kept = scoring.survivors(key);
    tile.each([&](float& weight, int r, int c) { weight *= kept(r, c); });
    add_weighted<T>(out, tile, step.v, hides);
  }

  const float sink = sink_of(p.extras.sinks, at.head);
  PerRow<T> factor, lse;
  repeat<ScoreTile<T>::kLaneRows>([&](int r) {
    const float sum = softmax.sum(r);
    const RowEnd end = end_row(sum, softmax.peak(r).lse(logf(sum), scoring.unit()), sink);
    factor[r] = scoring.rescale() * end.factor, lse[r] = end.lse;
  });
  out.each([&](float& x, int r, int) { x *= factor[r]; });
  write_result<T>(at.query_rows(p.out, at.head, p.head_v).from_row(at.team_row), out);
  if (!p.lse.data || lane_in_row() != 0) return;
  const Matrix<float> lse_rows = at.query_rows(p.lse, at.head).from_row(at.team_row);
  repeat<ScoreTile<T>::kLaneRows>([&](int r) {
    if (lse_rows.has(row_of(r), 0)) *lse_rows.at(row_of(r), 0) = lse[r];
  });
}

ATTENTION_KERNELS(forward, Pass::kForward, ForwardParams)

}  // namespace attention::portable
