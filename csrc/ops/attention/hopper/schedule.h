// The order in which persistent blocks take tiles, and where those lie.
#pragma once

#include <jitops/sm90/copy.h>
#include "../sequences.h"
#include "plan.h"

namespace attention {

// first_tile() and sequence_of_tile() of packed sequences, for a whole warp and tiles of any height.
JITOPS_DEVICE int first_packed_tile(const Schedule& schedule, const Sequences& tiled, int b) {
  return schedule.tile_rows.quotient(clamp(tiled.starts[b], 0, tiled.rows)) + b;
}
JITOPS_DEVICE int owner_of_tile(const Schedule& schedule, const Sequences& tiled, int batch, int tile) {
  int b = 0;
  JITOPS_NO_UNROLL
  for (int bits = (31 - __clz(batch)) / 5 * 5; bits >= 0; bits -= 5) {
    const int64_t probed = b + (int64_t(sm90::lane_index()) << bits);
    const bool is_before = probed > b && probed < batch && first_packed_tile(schedule, tiled, probed) <= tile;
    b += __popc(__ballot_sync(~0u, is_before)) << bits;
  }
  return b;
}

struct Assignment {
  int batch, strand;
  int rank;   // within its strand; under a causal mask, rank 0 has the least work
  int ranks;  // 0 for an index that stands for no tile
};

JITOPS_DEVICE Assignment assign(const Schedule& schedule, int index, const Sequences& tiled, int batch) {
  const int strands = schedule.strands.value;
  uint32_t place = schedule.tiles - 1 - index, columns = batch * strands;
  int b = 0, rows = tiled.rows;
  if (tiled.starts) {
    b = owner_of_tile(schedule, tiled, batch, schedule.strands.quotient(place));
    place -= first_packed_tile(schedule, tiled, b) * strands;
    columns = strands, rows = span_of(tiled, b).length;
  }
  const uint32_t ranks = schedule.tile_rows.quotient(rows + schedule.tile_rows.value - 1);
  if (place >= ranks * columns) return {};
  const Ranked tile =
      ranks == 1 ? Ranked{int(place), 0} : rank_in_sections(place, ranks, columns, schedule.section_tiles);
  const int entry = schedule.strands.quotient(tile.column);
  return {b + entry, tile.column - entry * strands, tile.rank, int(ranks)};
}

// The next index that no block has had. Lane 0 gets it, and the warp waits only once it asks for that.
JITOPS_DEVICE int claim(uint32_t* taken) { return sm90::lane_index() ? 0 : atomicAdd(taken, 1); }

// The blocks of `Rows` rows that hold a range.
template <int Rows>
JITOPS_DEVICE Range blocks_of(Range rows) {
  return rows.begin < rows.end ? Range{rows.begin / Rows, (rows.end + Rows - 1) / Rows} : Range{0, 0};
}

template <int Rows>
JITOPS_DEVICE uint32_t spoilt_rows(const Changes& changes, sm90::RowsAt keys) {
  if (keys.count <= 0) return 0;
  const uint8_t* flags = changes.spoilt_keys.at(keys.row, keys.batch, keys.head);
  return sm90::rows_where<Rows>([&](int row) { return flags[min(row, keys.count - 1)] != 0; });
}

}  // namespace attention
