// One piece of a decode, on mma.sync. Each warp works alone, so it never waits for another.
#pragma once

#include "../portable/team_rows.h"
#include "products.h"

namespace attention::paged::mma {

JITOPS_DEVICE void attend(const Plan& plan, const Piece& piece) {
  // What is read after the ring has filled arrives only after all of that.
  Ring ring(plan, piece);
  Queries q(plan, piece.target);
  const Scoring scoring = Scoring::of(plan.p, piece.target);
  ring.fill();
  q.widen(plan.p);

  portable::TeamRows<T::kRows, T::kStep> rows(plan, piece, scoring, 0);
  Sums sums{};
  JITOPS_NO_UNROLL
  for (int key = piece.keys.begin; key < piece.keys.end; key += T::kStep) {
    const char* stage = ring.await();
    Scores scores = q.dot(stage);
    rows.weigh(scores, key, sums);
    add_weighted(sums, scores, stage + T::kValuesAt);
    ring.refill();
  }
  rows.write(sums, 0, [&](int r, auto visit) { each_run_of(sums, r, visit); });
}

}  // namespace attention::paged::mma
