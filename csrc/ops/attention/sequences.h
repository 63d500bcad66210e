// Which rows a tile covers, and which keys its queries see.
#pragma once

#include "params.h"

#if defined(JITOPS_CODE_OBJECT)
#include <jitops/device.h>
#endif

namespace attention {

// Packed sequence b has the tiles from starts[b] / tile_rows + b on. That leaves each enough of them, at most
// one too many, and needs neither a prefix sum nor the longest length.
constexpr int64_t tile_count(Sequences sequences, int batch, int tile_rows) {
  return sequences.starts ? int64_t(sequences.rows) / tile_rows + batch
                          : int64_t(sequences.rows + tile_rows - 1) / tile_rows * batch;
}

#if defined(JITOPS_CODE_OBJECT)

JITOPS_DEVICE int clamp(int value, int low, int high) {
  return value < low ? low : value > high ? high : value;
}

struct Span {
  int start, length;
};

// The host cannot check offsets without waiting for the GPU, so they are held within the tensor here.
JITOPS_DEVICE Span span_of(const Sequences& sequences, int b) {
  if (!sequences.offsets) return {0, sequences.rows};
  const int start = sequences.starts ? clamp(sequences.starts[b], 0, sequences.rows) : 0;
  const int length = int(unsigned(sequences.offsets[b + 1]) - unsigned(sequences.offsets[b]));
  return {start, clamp(length, 0, sequences.rows - start)};
}

template <int TileRows>
JITOPS_DEVICE int first_tile(const Sequences& sequences, int b) {
  return sequences.starts ? clamp(sequences.starts[b], 0, sequences.rows) / TileRows + b
                          : (sequences.rows + TileRows - 1) / TileRows * b;
}

template <int TileRows>
JITOPS_DEVICE int sequence_of_tile(const Sequences& sequences, int batch, int tile) {
  if (!sequences.starts) return tile / ((sequences.rows + TileRows - 1) / TileRows);
  int low = 0;
  for (int high = batch; high - low > 1;) {
    const int middle = (low + high) / 2;
    (first_tile<TileRows>(sequences, middle) <= tile ? low : high) = middle;
  }
  return low;
}

struct Ranked {
  int column, rank;
};

// Orders a grid of tiles, whose columns are heads and whose work grows with their rank. Columns go one
// section after another, so that those in progress stay in L2. Within a section the heaviest tiles go first,
// so that blocks end together. `place` counts from the end, which leaves a whole section for last.
JITOPS_DEVICE Ranked rank_in_sections(uint32_t place, uint32_t ranks, uint32_t columns,
                                      uint32_t section_tiles) {
  const uint32_t section = (section_tiles + ranks - 1) / ranks;
  const uint32_t first = place / (section * ranks) * section;
  const uint32_t width = section < columns - first ? section : columns - first,
                 within = place - first * ranks;
  return {int(first + within % width), int(within / width)};
}

// From `begin` up to but not including `end`. Empty unless begin < end.
struct Range {
  int begin, end;
};

// The mask of one sequence: query i sees the keys from i + low to i + high that exist.
struct Band {
  int queries, keys;
  int low, high;

  static JITOPS_DEVICE int shift(const Problem& p, int queries, int keys) {
    return p.top_left ? 0 : keys - queries;
  }
  static JITOPS_DEVICE Band of(const Problem& p, int queries, int keys) {
    return {queries, keys, shift(p, queries, keys) - p.left, shift(p, queries, keys) + p.right};
  }

  // The keys that any of these queries sees.
  JITOPS_DEVICE Range keys_of(int first, int count) const {
    return {clamp(first + low, 0, keys), clamp(clamp(first + count, 0, queries) + high, 0, keys)};
  }
  // The queries that see any of these keys.
  JITOPS_DEVICE Range queries_of(int first, int count) const {
    return {clamp(first - high, 0, queries), clamp(clamp(first + count, 0, keys) - low, 0, queries)};
  }
  // The rows outside these two take no part, and may hold anything.
  JITOPS_DEVICE Range seen_keys() const { return keys_of(0, queries); }
  JITOPS_DEVICE Range seeing_queries() const { return queries_of(0, keys); }
  // The same mask over these keys alone, counted from the first of them.
  JITOPS_DEVICE Band over_keys(Range kept) const {
    return {queries, kept.end - kept.begin, low - kept.begin, high - kept.begin};
  }
  // Whether some of these queries does not see some of these keys. Queries past the end count as the others.
  JITOPS_DEVICE bool cuts(int query, int query_count, int key, int key_count) const {
    return key + key_count > keys || key + key_count - 1 > query + high ||
           key < query + query_count - 1 + low;
  }
};

#endif

}  // namespace attention
