// From a token to its row of the tables, and from there to each pair's rotation.
#pragma once

#include "params.h"
#include "rotation.h"

namespace rope {

inline constexpr int64_t kNoRow = -1;

JITOPS_DEVICE int64_t read_index(const Indices& indices, uint32_t step, uint32_t batch) {
  const int64_t at = step * indices.step_stride + batch * indices.batch_stride;
  return indices.is_int64 ? static_cast<const int64_t*>(indices.data)[at]
                          : static_cast<const int32_t*>(indices.data)[at];
}

struct Sequence {
  uint32_t batch, begin, end;
};

// The packed sequence that holds a step. Whatever cu_seqlens holds, `batch` is in range.
JITOPS_DEVICE Sequence find_sequence(const Placement& p, uint32_t step) {
  const int64_t next_global_step = int64_t(step + 1) * p.cp_size;
  uint32_t low = 0;
  JITOPS_NO_UNROLL
  for (uint32_t high = p.sequences; high - low > 1;) {
    const uint32_t middle = (low + high) / 2;
    (read_index(p.cu_seqlens, 0, middle) < next_global_step ? low : high) = middle;
  }
  const uint64_t begin = read_index(p.cu_seqlens, 0, low), end = read_index(p.cu_seqlens, 0, low + 1);
  if ((begin | end) >> 32) return {low, 0, 0};
  return {low, uint32_t(begin) / p.cp_size, uint32_t(end) / p.cp_size};
}

// Not yet checked against the tables' length.
JITOPS_DEVICE int64_t find_row(const Placement& p, uint32_t step, uint32_t batch) {
  uint64_t row;
  if (p.positions.data) {
    row = read_index(p.positions, step, batch);
  } else {
    const Sequence sequence = p.cu_seqlens.data ? find_sequence(p, step) : Sequence{batch, 0, p.steps};
    if (step < sequence.begin || step >= sequence.end) return kNoRow;
    const uint32_t local = step - sequence.begin, length = sequence.end - sequence.begin;
    batch = sequence.batch, row = local;
    if (p.cp_size > 1) {
      if (length % 2) return kNoRow;
      // Of a sequence's 2 * cp_size chunks, a rank holds the one cp_rank from each end.
      const uint32_t chunk = length / 2;
      row += uint64_t(chunk) * (local < chunk ? p.cp_rank : 2 * p.cp_size - p.cp_rank - 2);
    }
  }
  return p.offsets.data ? row + read_index(p.offsets, step, batch) : row;
}

template <class Type>
JITOPS_DEVICE Rotation read_entries(const Tables& tables, int64_t row, uint32_t first, uint32_t second) {
  auto read = [&](const Table& table, uint32_t column) {
    return static_cast<const Type*>(table.data)[row * table.row_stride + column * table.column_stride];
  };
  const Type entries[] = {read(tables.cos, first), read(tables.sin, first), read(tables.cos, second),
                          read(tables.sin, second)};
  using jitops::to_float;
  return {to_float(entries[0]), to_float(entries[1]), to_float(entries[2]), to_float(entries[3])};
}

JITOPS_DEVICE Rotation from_angles(float first, float second) {
  Rotation r;
  sincosf(first, &r.sin0, &r.cos0);
  r.sin1 = r.sin0, r.cos1 = r.cos0;
  // Nearly every model gives both members one angle.
  if (jitops::bit_cast<uint32_t>(first) != jitops::bit_cast<uint32_t>(second))
    sincosf(second, &r.sin1, &r.cos1);
  return r;
}

JITOPS_DEVICE Rotation read_pair(const Tables& tables, Style style, uint32_t pairs, int64_t row,
                                 uint32_t pair) {
  const bool adjacent = style == kInterleaved && !tables.column_per_pair;
  const uint32_t first = adjacent ? 2 * pair : pair;
  const uint32_t second = first + (tables.column_per_pair ? 0 : adjacent ? 1 : pairs);
  return tables.type == TableType::float32    ? read_entries<float>(tables, row, first, second)
         : tables.type == TableType::bfloat16 ? read_entries<jitops::bfloat16>(tables, row, first, second)
                                              : read_entries<jitops::float16>(tables, row, first, second);
}

JITOPS_DEVICE Rotation read_rotation(const Params& p, int64_t row, uint32_t pair) {
  Rotation r = read_pair(p.tables, p.style, p.features.pairs, row, pair);
  if (p.tables.holds_angles) r = from_angles(r.cos0, r.cos1);
  return p.backward ? r.transposed() : r;
}

}  // namespace rope
