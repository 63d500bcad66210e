// What the kernels around the forward and the backward objects share.
#pragma once

#include <jitops/gpu.h>

#include "pieces.h"

namespace attention::aiter {

// Tile `index` of one side's tiles, in the sequence that has it.
struct Tile {
  int sequence, index;
  Span queries, keys;
  Mask mask;

  template <int Rows>
  static JITOPS_DEVICE Tile of(const Problem& p, const Sequences& side, int tile) {
    const int b = sequence_of_tile<Rows>(side, p.batch, tile);
    const Span queries = span_of(p.queries, b), keys = span_of(p.keys, b);
    const int index = tile - first_tile<Rows>(side, b);
    return {b, index < 0 ? kUnbounded / Rows : index, queries, keys,
            Mask::of(p, queries.length, keys.length)};
  }
};

// The block zeroes `count` rows of each head.
JITOPS_DEVICE void clear_rows(Rows<Element> rows, int b, int first, int count, int heads) {
  constexpr int kWidth = jitops::kVectorWidth<Element>, kVectors = kHeadV / kWidth;
  for (int i = threadIdx.x; i < count * heads * kVectors; i += kGlueThreads) {
    Element* row = rows.at(first + i / kVectors / heads, b, i / kVectors % heads);
    jitops::store(row + i % kVectors * kWidth, jitops::Packed<Element>{});
  }
}

// One block writes the plan. `piece_of` takes a slot, and gives its piece in the tensors' own rows.
template <class PieceOf>
JITOPS_DEVICE void write_plan(Plan plan, PieceOf piece_of) {
  // The objects only subtract neighbouring offsets, so these may wrap.
  __shared__ uint32_t query_totals[kGlueThreads], key_totals[kGlueThreads];
  const int thread = threadIdx.x, share = (plan.slots + kGlueThreads - 1) / kGlueThreads;
  const int begin = within(thread * share, plan.slots), end = within(begin + share, plan.slots);
  uint32_t queries = 0, keys = 0;
  for (int slot = begin; slot < end; ++slot) {
    Piece piece = piece_of(slot);
    if (piece.queries <= 0 || piece.keys <= 0) piece = {};
    plan.query_starts()[slot] = piece.query, plan.key_starts()[slot] = piece.key;
    plan.query_offsets()[slot + 1] = queries += piece.queries;
    plan.key_offsets()[slot + 1] = keys += piece.keys;
  }
  query_totals[thread] = queries, key_totals[thread] = keys;
  __syncthreads();
  queries = keys = 0;
  for (int earlier = 0; earlier < thread; ++earlier)
    queries += query_totals[earlier], keys += key_totals[earlier];
  for (int slot = begin; slot < end; ++slot)
    plan.query_offsets()[slot + 1] += queries, plan.key_offsets()[slot + 1] += keys;
  if (thread == 0) plan.query_offsets()[0] = plan.key_offsets()[0] = 0;
}

JITOPS_DEVICE Piece placed(Piece piece, const Tile& tile) {
  return {tile.queries.start + piece.query, piece.queries, tile.keys.start + piece.key, piece.keys};
}

}  // namespace attention::aiter
