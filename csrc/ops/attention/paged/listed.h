// An entry of the prefill kernel's list of work.
#pragma once

#include "scoring.h"

namespace attention::paged {

struct alignas(16) Listed {
  Piece piece;
  Scoring scoring;
  Range unmasked;  // the keys that all of its rows see

  static JITOPS_DEVICE Listed of(const Plan& plan, const Piece& piece) {
    return {piece, Scoring::of(plan.p, piece.target), piece.keys_of_all(plan, 0, piece.target.rows - 1)};
  }
};
static_assert(sizeof(Listed) == kListedBytes);

}  // namespace attention::paged
