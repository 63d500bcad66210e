// Finding and filling the rows that are in no sequence.
#pragma once

#include <jitops/vector.h>

#include "padding.h"
#include "sequences.h"
#include "sinks.h"

namespace attention {

JITOPS_DEVICE bool is_padding(const Sequences& sequences, int batch, int entry, int row) {
  int b = entry;
  // The last of the packed sequences that starts at or before the row.
  for (int high = sequences.starts ? batch : 0; high - b > 1;) {
    const int middle = (b + high) / 2;
    (sequences.starts[middle] <= row ? b : high) = middle;
  }
  const Span span = span_of(sequences, b);
  return row < span.start || row >= span.start + span.length;
}

JITOPS_DEVICE void write_group(Element* first, jitops::Packed<Element, 8> group, bool aligned) {
  if (aligned) return jitops::store(first, group);
  JITOPS_UNROLL
  for (int i = 0; i < 8; ++i) first[i] = group[i];
}

// Shared by `threads` threads, of which this is `thread`.
JITOPS_DEVICE void fill_row(const PaddedTensor& tensor, bool aligned, int entry, int row, int thread,
                            int threads, const Sinks& sinks = {}) {
  const int groups = tensor.width / 8;
  JITOPS_NO_UNROLL
  for (int i = thread; i < tensor.heads * groups; i += threads) {
    const int head = i / groups, group = i % groups;
    write_group(tensor.rows.at(row, entry, head) + group * 8, {}, aligned);
    if (tensor.lse.data && group == 0) *tensor.lse.at(row, entry, head) = sink_of(sinks, head);
  }
}

}  // namespace attention
