// The order in which persistent blocks take tiles, and where those lie.
#pragma once

#include <jitops/sm90/copy.h>
#include "../sequences.h"
#include "plan.h"

namespace attention {

struct Assignment {
  int batch, head;
  int rank;   // among its head's tiles; under a causal mask, rank 0 has the least work
  int ranks;  // 0 for an index that stands for no tile
};

template <int TileRows>
JITOPS_DEVICE Assignment assign(const Schedule& schedule, int index, const Sequences& tiled, int batch,
                                int heads) {
  uint32_t place = schedule.tiles - 1 - index, columns = batch * heads;
  int b = 0, rows = tiled.rows;
  if (tiled.starts) {
    b = sequence_of_tile<TileRows>(tiled, batch, place / heads);
    place -= first_tile<TileRows>(tiled, b) * heads, columns = heads, rows = span_of(tiled, b).length;
  }
  const uint32_t ranks = (rows + TileRows - 1) / TileRows;
  if (place >= ranks * columns) return {};
  const Ranked tile = rank_in_sections(place, ranks, columns, schedule.section_tiles);
  return {int(b + uint32_t(tile.column) / heads), int(uint32_t(tile.column) % heads), tile.rank, int(ranks)};
}

// The next index that no block has had, for a whole warp.
JITOPS_DEVICE int claim(uint32_t* taken) {
  return sm90::uniform(sm90::lane_index() ? 0 : atomicAdd(taken, 1));
}

template <class Type>
JITOPS_DEVICE sm90::GlobalRows<Type> rows_at(const Rows<Type>& tensor, sm90::RowsAt at, int columns = 1) {
  return {tensor.at(at.row, at.batch, at.head), tensor.row_stride, at.count, columns};
}

// The blocks of `Rows` rows that hold a range.
template <int Rows>
JITOPS_DEVICE Range blocks_of(Range rows) {
  return rows.begin < rows.end ? Range{rows.begin / Rows, (rows.end + Rows - 1) / Rows} : Range{0, 0};
}

}  // namespace attention
