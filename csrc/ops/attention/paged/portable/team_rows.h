// One team's rows of a piece: their scores, their softmax and their results.
#pragma once

#include "../../portable/softmax.h"
#include "../results.h"

namespace attention::paged::portable {

using namespace jitops::tiles;

template <int Rows, int Step>
class TeamRows {
 public:
  using Scores = Tile<Rows, Step>;

  JITOPS_DEVICE TeamRows(const Plan& plan, const Piece& piece, Scoring scoring, int first_row)
      : plan_(plan),
        piece_(piece),
        scoring_(scoring),
        first_row_(first_row),
        unmasked_(piece.keys_of_all(plan, first_row, first_row + Rows - 1)),
        softmax_(scoring.unit()) {}

  // Turns the dot products with the keys from `key` on into weights, and keeps `sums` on their scale.
  template <class Sums>
  JITOPS_DEVICE void weigh(Scores& dots, int key, Sums& sums) {
    if (!scoring_.is_plain || key < unmasked_.begin || key + Step > unmasked_.end) score(dots, key);
    softmax_.weigh(dots, sums);
  }

  // `sums` has the features from `first` on. runs(r, visit) does what each_run() does.
  template <class Sums, class Runs>
  JITOPS_DEVICE void write(Sums& sums, int first, Runs runs) const {
    const int width = padded_width(plan_.p.head_v) - first;
    repeat<Scores::kLaneRows>([&](int r) {
      const int row = first_row_ + row_of(r);
      const Mass mass{softmax_.peak(r).score(), softmax_.sum(r)};
      if (row >= piece_.target.rows) return;
      const float factor =
          end_row(plan_, piece_, row, mass, scoring_.unit(), first == 0 && lane_in_row() == 0);
      if (piece_.slot >= 0) {
        float* to = sums_of(plan_.parts, piece_.slot, row) + first;
        return runs(r, [&](auto values, int column) {
          if (!kIsLatent || column < width) jitops::store(to + column, jitops::from_float<float>(values));
        });
      }
      repeat<Sums::kLaneColumns>([&](int c) { sums(r, c) *= factor; });
      Element* to = row_in(plan_.p.out, plan_, piece_.target, row) + first;
      runs(r, [&](auto values, int column) {
        if (column < width) jitops::store(to + column, jitops::from_float<Element>(values));
      });
    });
  }

 private:
  JITOPS_DEVICE void score(Scores& dots, int key) const {
    int first_row = first_row_;
#if defined(JITOPS_CUDA)
    asm volatile("" : "+r"(first_row));  // or nvcc keeps each row's limits in registers for these few steps
#endif
    repeat<Scores::kLaneRows>([&](int r) {
      auto each = [&](auto visit) {
        repeat<Scores::kLaneColumns>([&](int c) { visit(dots(r, c), column_of(c)); });
      };
      const int row = first_row + row_of(r);
      if (!scoring_.is_plain) scoring_.change<true>(plan_, piece_, row, key, each);
      const Range seen = piece_.keys_of(plan_, row);
      each([&](float& x, int column) {
        if (column < seen.begin - key || column >= seen.end - key) x = -kInfinity;
      });
    });
  }

  const Plan& plan_;
  const Piece& piece_;
  const Scoring scoring_;
  const int first_row_;
  const Range unmasked_;  // the keys that all rows see
  attention::portable::RunningSoftmax<Scores> softmax_;
};

}  // namespace attention::paged::portable
