// What the launches of the Hopper kernels share.
#pragma once

#include "launch_changes.h"
#include "plan.h"

namespace attention {

template <int BoxRows, class Type>
void encode(sm90::CountedRowsMap<BoxRows>& map, const Problem& p, Rows<Type> tensor,
            const Sequences& sequences, int heads, int columns, int pack = 1) {
  sm90::encode_rows(map, tensor.data, {p.batch, tensor.batch_stride}, {sequences.rows, tensor.row_stride},
                    {heads, tensor.head_stride, pack}, columns);
}

inline Schedule schedule_for(const Problem& p, const Sequences& tiled, int tile_rows, int strands) {
  const int64_t tiles = tile_count(tiled, p.batch, tile_rows) * strands;
  JITOPS_CHECK(tiles < 1 << 30, "attention cannot take ", tiles, " tiles in one call");
  return {int(tiles), 2 * jitops::multiprocessors(), nullptr, Divisor::of(tile_rows), Divisor::of(strands)};
}

// If `in_pairs`, each multiprocessor takes two blocks.
inline jitops::Launch persistent(const Schedule& schedule, int threads, bool in_pairs = false) {
  const int most = (in_pairs ? 2 : 1) * jitops::multiprocessors();
  return {schedule.tiles < most ? schedule.tiles : most, threads, in_pairs ? kHalfSharedBytes : kSharedBytes,
          true};
}

}  // namespace attention
