// One piece of paged attention. A block holds its rows, and the keys and values pass by a step at a time.
#pragma once

#include "gather.h"
#include "team_rows.h"

namespace attention::paged::portable {

template <class T>
class Attender {
 public:
  JITOPS_DEVICE Attender(const Plan& plan, const Piece& piece)
      : plan_(plan),
        piece_(piece),
        panel_(T::kPanels > 1 ? team() / T::kRowTeams : 0),
        first_row_(T::kRowTeams > 1 ? team() % T::kRowTeams * T::kTeamRows : 0) {}

  JITOPS_DEVICE void run() const {
    const Params& p = plan_.p;
    const KeyFinder finder(plan_, piece_);
    Gather<T, T::kWidthQK> keys(p.head_qk, p.aligned, panel_);
    Gather<T, T::kWidthV> values(p.head_v, p.aligned, panel_);
    const auto key_stage = StagedRows<Element, T::kStep, T::kWidthQK>::at_offset(panel_ * T::kPanelBytes);
    const auto value_stage =
        StagedRows<Element, T::kStep, T::kWidthV>::at_offset(T::kValuesAt + panel_ * T::kPanelBytes);
    // The table is read a step ahead of the cache.
    auto own_spot = [&](int key) { return finder.spot_of(key + keys.own_row()); };
    Spot spot = own_spot(piece_.keys.begin), later_spot = own_spot(piece_.keys.begin + T::kStep);
    __syncthreads();  // the last piece is done with shared memory
    keys.start(key_stage, finder.row_at(p.k, spot));
    if (T::kOneStage && !kIsLatent) values.start(value_stage, finder.row_at(p.v, spot));

    TeamRows<T::kTeamRows, T::kStep> rows(plan_, piece_, Scoring::of(p, piece_.target), first_row_);
    const Queries q = kIsQuantised && p.coded_q.data ? hold(p.coded_q) : hold(p.q);
    const bool has_rows = T::kRowTeams == 1 || first_row_ < piece_.target.rows;
    WeightedSums<T::kTeamRows, T::kWidthV> sums{};
    JITOPS_NO_UNROLL
    for (int key = piece_.keys.begin; key < piece_.keys.end; key += T::kStep) {
      const Spot current = spot;
      spot = later_spot, later_spot = own_spot(key + 2 * T::kStep);
      if (T::kOneStage) __syncthreads();
      keys.finish(key_stage);
      __syncthreads();
      // With one stage, a whole step waits in registers. With two, each matrix loads during the other's
      // product.
      if (T::kOneStage)
        keys.start(key_stage, finder.row_at(p.k, spot));
      else
        values.start(value_stage, finder.row_at(p.v, current));

      Scores scores{};
      if (has_rows) add_dot_rows(scores, q, key_stage);
      if (T::kPanels > 1) sum_panels(scores);
      if (has_rows) rows.weigh(scores, key, sums);

      if (!kIsLatent) {
        if (T::kOneStage && T::kPanels == 1) __syncthreads();
        values.finish(value_stage);
        __syncthreads();
        if (T::kOneStage)
          values.start(value_stage, finder.row_at(p.v, spot));
        else
          keys.start(key_stage, finder.row_at(p.k, spot));
      }
      if (has_rows) add_weighted_rows(sums, scores, value_stage);
    }
    await_copies();
    if (has_rows) rows.write(sums, panel_ * T::kWidthV, [&](int r, auto visit) { each_run(sums, r, visit); });
  }

 private:
  using Queries = Held<Element, T::kTeamRows, T::kWidthQK>;
  using Scores = Tile<T::kTeamRows, T::kStep>;
  static constexpr int kLaneRows = Scores::kLaneRows, kLaneColumns = Scores::kLaneColumns;

  template <class Type>
  JITOPS_DEVICE Queries hold(const Rows<const Type>& q) const {
    auto read = [&](int row, int column) {
      const Type* from = row_in(q, plan_, piece_.target, first_row_ + row);
      column += panel_ * T::kWidthQK;
      return widened(read_run(from + column, from && column < plan_.p.head_qk));
    };
    return {gathered(read), {T::kHeldAt}};
  }

  // Every panel's team sums in the same order, so that they get the same weights.
  JITOPS_DEVICE void sum_panels(Scores& dots) const {
    float* own = shared_at<float>(T::kDotsAt) + threadIdx.x % T::kPanelThreads;
    auto at = [&](int panel, int r, int c) -> float& {
      return own[((panel * kLaneRows + r) * kLaneColumns + c) * T::kPanelThreads];
    };
    dots.each([&](float x, int r, int c) { at(panel_, r, c) = x; });
    __syncthreads();
    dots.each([&](float& x, int r, int c) {
      x = at(0, r, c);
      repeat<T::kPanels - 1>([&](int other) { x += at(other + 1, r, c); });
    });
  }

  const Plan& plan_;
  const Piece& piece_;
  const int panel_, first_row_;  // of this team
};

}  // namespace attention::paged::portable
