// What the launches of the Hopper kernels share.
#pragma once

#include <jitops/launch.h>

#include "../kind.h"
#include "plan.h"

namespace attention {

template <int BoxRows, class Type>
void encode(sm90::RowsMap<BoxRows>& map, const Problem& p, Rows<Type> tensor, const Sequences& sequences,
            int heads, int columns) {
  sm90::encode_rows(map, tensor.data, {p.batch, tensor.batch_stride}, {sequences.rows, tensor.row_stride},
                    {heads, tensor.head_stride}, columns);
}

inline Schedule schedule_for(int64_t tiles) {
  JITOPS_CHECK(tiles < 1 << 30, "attention cannot take ", tiles, " tiles in one call");
  return {int(tiles), 2 * jitops::multiprocessors(), nullptr};
}

inline jitops::Launch persistent(const Schedule& schedule, int threads) {
  const int blocks = schedule.tiles < jitops::multiprocessors() ? schedule.tiles : jitops::multiprocessors();
  return {blocks, threads, kSharedBytes, true};
}

}  // namespace attention
