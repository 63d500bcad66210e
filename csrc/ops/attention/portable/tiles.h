// The public tiles in attention's sizes, where T is a Tiling.
#pragma once

#include <jitops/tiles.h>

#include "tiling.h"

namespace attention::portable {

// One head of one sequence.
using Input = Matrix<const Element>;
using Output = Matrix<Element>;

template <class T>
using ScoreTile = Tile<T::kTeamRows, T::kStep>;
template <class T, int Width>
using ResultTile = WeightedSums<T::kTeamRows, Width>;

// A value for each row that a lane has a part of.
template <class T, class Value = float>
using PerRow = jitops::Vector<Value, ScoreTile<T>::kLaneRows>;

template <class T, int Width>
using HeldRows = Held<Element, T::kTeamRows, Width, T::kHeldInRegisters, !T::kGeneral>;
template <class T, int Width>
using StepRows = StagedRows<Element, T::kStep, Width>;

// If `carefully`, a staged row that has only weights of 0 adds nothing, though it hold a NaN.
template <class T, int Width>
JITOPS_DEVICE void add_weighted(ResultTile<T, Width>& sums, ScoreTile<T>& weights, StepRows<T, Width> staged,
                                bool carefully) {
  if (!carefully) return add_weighted_rows(sums, weights, staged);
  uint32_t used = 0;
  weights.each([&](float weight, int, int c) { used |= uint32_t(weight != 0) << c; });
  add_weighted_rows(sums, weights, staged,
                    {across_column(used, [](uint32_t a, uint32_t b) { return a | b; })});
}

// After the last step, when the room of the held queries or keys is free.
template <class T, int Width>
JITOPS_DEVICE void write_result(const Output& to, const ResultTile<T, Width>& sums) {
  write_rows<!T::kGeneral>(to, sums, Room<Element, T::kTeamRows, kHeadQK>{T::kHeldQKAt});
}

}  // namespace attention::portable
