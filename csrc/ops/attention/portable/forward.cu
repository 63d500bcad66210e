// Attention's forward pass. A block holds a tile of queries, and the keys and values stream past.
#include "../sinks.h"
#include "kernel.h"

namespace attention::portable {

// A softmax over rows that arrive a step at a time.
template <class T>
class RunningSoftmax {
 public:
  JITOPS_DEVICE explicit RunningSoftmax(const Scoring<T>& scoring) : scoring_(scoring) {
    repeat<kLaneRows>([&](int r) { sum_[r] = 0; });
  }

  // Turns scores into weights, and keeps `out`, the weighted sum so far, on the same scale.
  JITOPS_DEVICE void weigh(ScoreTile<T>& tile, ResultTile<T, kHeadV>& out) {
    PerRow<T> highest;
    tile.each([&](float x, int r, int c) { highest[r] = c == 0 ? x : fmaxf(highest[r], x); });
    bool unsettled = false;
    PerRow<T> offset;
    repeat<kLaneRows>([&](int r) {
      unsettled |= peaks_[r].is_unsettled(highest[r], scoring_.unit());
      offset[r] = peaks_[r].offset(scoring_.unit());
    });
    if (any_in_team(unsettled)) follow(highest, out), offset = move_huge_rows(tile);
    tile.each([&](float& x, int r, int) { sum_[r] += x = weight_of(x, scoring_.unit(), offset[r]); });
  }

  // Completes `out`, and returns the rows' log-sum-exp.
  JITOPS_DEVICE PerRow<T> finish(ResultTile<T, kHeadV>& out, float sink) const {
    PerRow<T> factor, lse;
    repeat<kLaneRows>([&](int r) {
      const float sum = across_row(sum_[r], jitops::Sum());
      const RowEnd end = end_row(sum, peaks_[r].lse(logf(sum), scoring_.unit()), sink);
      factor[r] = scoring_.rescale() * end.factor, lse[r] = end.lse;
    });
    out.each([&](float& x, int r, int) { x *= factor[r]; });
    return lse;
  }

 private:
  static constexpr int kLaneRows = ScoreTile<T>::kLaneRows;

  JITOPS_DEVICE void follow(const PerRow<T>& highest, ResultTile<T, kHeadV>& out) {
    PerRow<T> factor;
    repeat<kLaneRows>([&](int r) {
      factor[r] = peaks_[r].follow(across_row(highest[r], jitops::Max()), scoring_.unit());
      sum_[r] *= factor[r];
    });
    out.each([&](float& x, int r, int) { x *= factor[r]; });
  }

  // Moves any row of huge scores to its origin. Returns the offsets that then apply.
  JITOPS_DEVICE PerRow<T> move_huge_rows(ScoreTile<T>& tile) const {
    tile.each([&](float& x, int r, int) { x -= peaks_[r].origin(scoring_.unit()); });
    PerRow<T> offset;
    repeat<kLaneRows>([&](int r) { offset[r] = peaks_[r].offset_from_origin(scoring_.unit()); });
    return offset;
  }

  const Scoring<T>& scoring_;
  Peak peaks_[kLaneRows];
  PerRow<T> sum_;  // of this lane's columns only
};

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
  RunningSoftmax<T> softmax(scoring);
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

  const PerRow<T> lse = softmax.finish(out, sink_of(p.extras.sinks, at.head));
  write_result<T>(at.query_rows(p.out, at.head, p.head_v).from_row(at.team_row), out);
  if (!p.lse.data || lane_in_row() != 0) return;
  const Matrix<float> lse_rows = at.query_rows(p.lse, at.head).from_row(at.team_row);
  repeat<ScoreTile<T>::kLaneRows>([&](int r) {
    if (lse_rows.has(row_of(r), 0)) *lse_rows.at(row_of(r), 0) = lse[r];
  });
}

ATTENTION_KERNELS(forward, Pass::kForward, ForwardParams)

}  // namespace attention::portable
