// Cutting sequences into pieces that the objects get right.
//
// They take a full or a causal mask, mishandle rows that see nothing, trust their offsets, and size a packed
// grid by the longest sequence, which the host cannot know. So they are given a plan in which each piece, of
// one tile, is a sequence.
#pragma once

#include "../sequences.h"

namespace attention::aiter {

struct Piece {
  int query, queries, key, keys;  // the first of each, and how many
};

constexpr int within(int value, int high) { return value < 0 ? 0 : value > high ? high : value; }

constexpr bool is_causal(const Problem& p) { return p.right == 0; }

// One sequence, in which query i sees the keys up to i + shift.
struct Mask {
  int queries, keys, shift;

  static constexpr Mask of(const Problem& p, int queries, int keys) {
    return {queries, keys, !is_causal(p) ? keys : p.top_left ? 0 : keys - queries};
  }

  // The queries on the diagonal, for a bottom-right mask; or those after them, which see every key.
  constexpr Piece query_piece(bool diagonal, int skip = 0, int most = kUnbounded) const {
    const int corner = within(keys - shift, queries);
    const int first = (diagonal ? within(-shift, queries) : corner) + skip;
    const int count = within((diagonal ? corner : queries) - first, most);
    return {first, count, 0, diagonal ? first + count + shift : keys};
  }

  // The keys on the diagonal, for a top-left mask; or those before them, which every query sees.
  constexpr Piece key_piece(bool diagonal, int skip = 0, int most = kUnbounded) const {
    const int corner = within(shift, keys);
    const int first = (diagonal ? corner : 0) + skip, query = diagonal ? first - shift : 0;
    return {query, queries - query, first, within((diagonal ? seen_keys() : corner) - first, most)};
  }

  // The first so many queries see no key, and only the first so many keys are seen.
  constexpr int blind_queries() const { return keys ? within(-shift, queries) : queries; }
  constexpr int seen_keys() const { return queries ? within(queries + shift, keys) : 0; }
};

// Offsets and starts as Sequences has them, of `slots` pieces.
struct Plan {
  int32_t* words;
  int slots;

  constexpr int32_t* query_offsets() const { return words; }
  constexpr int32_t* key_offsets() const { return words + (slots + 1); }
  constexpr int32_t* query_starts() const { return words + 2 * (slots + 1); }
  constexpr int32_t* key_starts() const { return words + 3 * (slots + 1); }
  constexpr int64_t size() const { return 4 * (int64_t(slots) + 1); }
};

inline constexpr int kGlueThreads = 256;
inline constexpr int kGlueRows = 64;  // of the tiles in which rows are cleared

// The backward objects' own tensors, each [batch, head, row] and contiguous. Packed rows are one batch.
struct Workspace {
  float* grad_q_sums;  // of kHeadQK features
  float *lse, *delta;
  int64_t rows;  // of all heads and batch entries
  int skipped;   // a batch's blind queries, which have no rows here
};

}  // namespace attention::aiter
