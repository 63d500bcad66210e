// One piece of paged attention. A block holds its rows, and the keys and values pass by a step at a time.
#pragma once

#include "../../portable/softmax.h"
#include "../results.h"
#include "gather.h"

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
    Gather<T, T::kWidthQK> keys(finder, p.k, piece_.target.key_head, p.head_qk, p.aligned, panel_);
    Gather<T, T::kWidthV> values(finder, p.v, piece_.target.key_head, p.head_v, p.aligned, panel_);
    // The table is read two steps ahead, and the cache one.
    StepSpots<T> spots(finder, piece_.keys.begin), later_spots(finder, piece_.keys.begin + T::kStep);
    keys.start(spots);
    if (!kIsLatent) values.start(spots);

    const Scoring scoring = Scoring::of(p, piece_.target);
    const Queries q = kIsQuantised && p.coded_q.data ? hold(p.coded_q) : hold(p.q);
    const auto key_stage = StagedRows<Element, T::kStep, T::kWidthQK>::at_offset(panel_ * T::kPanelBytes);
    const auto value_stage =
        StagedRows<Element, T::kStep, T::kWidthV>::at_offset(T::kValuesAt + panel_ * T::kPanelBytes);
    const Range unmasked = piece_.keys_of_all(plan_, first_row_, first_row_ + T::kTeamRows - 1);
    const bool has_rows = T::kRowTeams == 1 || first_row_ < piece_.target.rows;
    Softmax softmax(scoring.unit());
    Sums sums{};
    JITOPS_NO_UNROLL
    for (int key = piece_.keys.begin; key < piece_.keys.end; key += T::kStep) {
      spots = later_spots, later_spots = {finder, key + 2 * T::kStep};
      if (T::kOneStage) __syncthreads();
      keys.finish(key_stage, key), keys.start(spots);
      __syncthreads();

      Scores scores{};
      if (has_rows) add_dot_rows(scores, q, key_stage);
      if (T::kPanels > 1) sum_panels(scores);
      if (has_rows) {
        if (!scoring.is_plain) change(scores, scoring, key);
        if (key < unmasked.begin || key + T::kStep > unmasked.end) mask(scores, key);
        softmax.weigh(scores, sums);
      }

      if (!kIsLatent) {
        if (T::kOneStage && T::kPanels == 1) __syncthreads();
        values.finish(value_stage, key), values.start(spots);
        __syncthreads();
      }
      if (has_rows) add_weighted_rows(sums, scores, value_stage);
    }
    if (has_rows) write(sums, softmax, scoring.unit());
  }

 private:
  using Queries = Held<Element, T::kTeamRows, T::kWidthQK>;
  using Scores = Tile<T::kTeamRows, T::kStep>;
  using Sums = WeightedSums<T::kTeamRows, T::kWidthV>;
  using Softmax = attention::portable::RunningSoftmax<Scores>;
  static constexpr int kLaneRows = Scores::kLaneRows, kLaneColumns = Scores::kLaneColumns;

  template <class Type>
  JITOPS_DEVICE Queries hold(const Rows<const Type>& q) const {
    auto read = [&](int row, int column) {
      const Type* from = row_in(q, plan_, piece_.target, first_row_ + row);
      column += panel_ * T::kWidthQK;
      return widened(read_run(from + column, from && column < plan_.p.head_qk));
    };
    __syncthreads();  // the last piece is done with the room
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

  JITOPS_DEVICE void change(Scores& scores, const Scoring& scoring, int key) const {
    repeat<kLaneRows>([&](int r) {
      scoring.change<true>(plan_, piece_, first_row_ + row_of(r), key, [&](auto visit) {
        repeat<kLaneColumns>([&](int c) { visit(scores(r, c), column_of(c)); });
      });
    });
  }

  JITOPS_DEVICE void mask(Scores& scores, int key) const {
    repeat<kLaneRows>([&](int r) {
      const Range seen = piece_.keys_of(plan_, first_row_ + row_of(r));
      repeat<kLaneColumns>([&](int c) {
        if (key + column_of(c) < seen.begin || key + column_of(c) >= seen.end) scores(r, c) = -kInfinity;
      });
    });
  }

  JITOPS_DEVICE void write(Sums& sums, const Softmax& softmax, float unit) const {
    const int first = panel_ * T::kWidthV, width = padded_width(plan_.p.head_v) - first;
    repeat<kLaneRows>([&](int r) {
      const int row = first_row_ + row_of(r);
      const Mass mass{softmax.peak(r).score(), softmax.sum(r)};
      const float factor = end_row(plan_, piece_, row, mass, unit, panel_ == 0 && lane_in_row() == 0);
      if (row >= piece_.target.rows) return;
      if (piece_.slot >= 0) return write_row(sums_of(plan_.parts, piece_.slot, row) + first, sums, r, width);
      repeat<Sums::kLaneColumns>([&](int c) { sums(r, c) *= factor; });
      write_row(row_in(plan_.p.out, plan_, piece_.target, row) + first, sums, r, width);
    });
  }

  template <class Type>
  static JITOPS_DEVICE void write_row(Type* to, const Sums& sums, int r, int width) {
    each_run(sums, r, [&](auto values, int column) {
      if (column < width) jitops::store(to + column, jitops::from_float<Type>(values));
    });
  }

  const Plan& plan_;
  const Piece& piece_;
  const int panel_, first_row_;  // of this team
};

}  // namespace attention::paged::portable
