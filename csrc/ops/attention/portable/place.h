// Which rows a block and its teams work on, and where those lie in the tensors.
#pragma once

#include "../sequences.h"
#include "tiles.h"

namespace attention::portable {

template <class T>
struct Place {
  int batch, head;  // the latter among the heads of the pass's results
  Span queries, keys;
  Band band;
  int block_row, team_row;  // the first held rows, counted in their sequence

  JITOPS_DEVICE Place(const Problem& p, const Grid& grid, int heads) {
    // Counting down puts the one incomplete bundle first, where it leaves no multiprocessor idle.
    const int64_t block = grid.strands * grid.tiles - 1 - (grid.first_block + blockIdx.x);
    const int64_t first_strand = block / (grid.bundle * grid.tiles) * grid.bundle;
    const int64_t in_bundle = block - first_strand * grid.tiles, left = grid.strands - first_strand;
    const int64_t bundle = left < grid.bundle ? left : grid.bundle;
    const int64_t strand = first_strand + in_bundle % bundle;
    // Under a causal mask the last queries and the first keys have the most work, so they start first.
    int tile = T::kHoldsKeys ? grid.tiles - 1 - in_bundle / bundle : in_bundle / bundle;

    const Sequences& held = T::kHoldsKeys ? p.keys : p.queries;
    head = strand % heads, batch = strand / heads;
    if (held.starts) {
      batch = sequence_of_tile<T::kRows>(held, p.batch, tile);
      tile -= first_tile<T::kRows>(held, batch);
    }
    queries = span_of(p.queries, batch), keys = span_of(p.keys, batch);
    band = Band::of(p, queries.length, keys.length);
    // A tile before the first sequence or far past its own has no rows either.
    block_row = unsigned(tile) < kUnbounded / T::kRows ? tile * T::kRows : kUnbounded;
    team_row = block_row + unsigned(team()) * T::kTeamRows % T::kRows;  // spare teams share rows
  }

  // Cuts the sequence to the queries that see a key and the keys that are seen. The others may hold NaN.
  JITOPS_DEVICE void drop_unused_rows() {
    const Range seeing = band.seeing_queries(), seen = band.seen_keys();
    queries = {queries.start + seeing.begin, clamp(seeing.end - seeing.begin, 0, queries.length)};
    keys = {keys.start + seen.begin, clamp(seen.end - seen.begin, 0, keys.length)};
    const int moved = seeing.begin - seen.begin;
    band = {queries.length, keys.length, band.low + moved, band.high + moved};
  }

  JITOPS_DEVICE int held_rows() const { return T::kHoldsKeys ? keys.length : queries.length; }
  JITOPS_DEVICE bool is_empty() const { return block_row >= held_rows(); }

  // The streamed rows that any of these held rows meets.
  JITOPS_DEVICE Range reach(int first, int count) const {
    return T::kHoldsKeys ? band.queries_of(first, count) : band.keys_of(first, count);
  }
  JITOPS_DEVICE Range block_reach() const { return reach(block_row, T::kRows); }

  // Scales a held row's gradient. That of a row that meets none is 0, whatever the row holds.
  template <class Sums>
  JITOPS_DEVICE void finish_gradient(Sums& sums, float scale) const {
    sums.each([&](float& x, int r, int) {
      const Range met = reach(team_row + row_of(r), 1);
      x = met.begin < met.end ? x * scale : 0;
    });
  }

  // Whether this team has nothing to do in the step from the streamed row `first` on.
  JITOPS_DEVICE bool team_skips(int first) const {
    const Range range = reach(team_row, T::kTeamRows);
    return team_row >= held_rows() || first >= range.end || first + T::kStep <= range.begin;
  }

  template <class Type>
  JITOPS_DEVICE Matrix<Type> query_rows(const Rows<Type>& tensor, int of_head, int width = 1) const {
    return matrix(tensor, queries, of_head, width);
  }
  template <class Type>
  JITOPS_DEVICE Matrix<Type> key_rows(const Rows<Type>& tensor, int of_head, int width) const {
    return matrix(tensor, keys, of_head, width);
  }

  // That of the sequence's first query, among the scratch_rows().
  JITOPS_DEVICE int64_t scratch_row(const Problem& p, int of_head) const {
    const int64_t tile =
        of_head * tile_count(p.queries, p.batch, kTotalsTile) + first_tile<kTotalsTile>(p.queries, batch);
    return tile * kTotalsTile;
  }
  JITOPS_DEVICE RowTotals* totals(const BackwardParams& p, int of_head) const {
    return reinterpret_cast<RowTotals*>(p.scratch) + scratch_row(p, of_head);
  }

 private:
  template <class Type>
  JITOPS_DEVICE Matrix<Type> matrix(const Rows<Type>& tensor, Span span, int of_head, int width) const {
    return {tensor.at(span.start, batch, of_head), tensor.row_stride, span.length, width};
  }
};

}  // namespace attention::portable
