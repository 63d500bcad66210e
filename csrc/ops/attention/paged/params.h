// What the paged kernels are told. CACHE is the variant's macro for the dtype of the keys and values.
#pragma once

#include "../params.h"

namespace attention::paged {

using Stored = jitops::CACHE;
inline constexpr bool kIsQuantised = sizeof(Stored) == 1;
// Multi-head latent attention: a value is the first part of its key.
inline constexpr bool kIsLatent = kHeadQK > 256;
// The kernels count a key head's queries, over all sequences, in an int.
inline constexpr int kRowLimit = 1 << 30;

// A sequence's keys have the positions from `unit * starts[b]` up to
//   unit * ends[b] + (offsets[b + 1] - offsets[b]) + tails[b] + more,
// as far as those lie from 0 to `capacity`. An absent array counts as zeros.
struct Positions {
  const int32_t *starts, *ends, *offsets, *tails;
  int unit, more;
  int capacity;  // below kUnbounded
};

// Position j of sequence b is row j % size of block table[entry * stride + j / size], where `entry` is
// entries[b], or else b. With no table it is row j of block `entry`. An entry or a block that does not exist
// reads as zeros.
struct Pages {
  const int32_t *table, *entries;
  int64_t stride;
  int entry_count, block_count;
  int size;
};

// [batch, key head], with no rows. Absent ones count as 1.
struct Descales {
  Rows<const float> q, k, v;
};

// Sequence b's query i has the place p = i + Sk - Sq among its keys, or p = i if top_left.
struct Params {
  Rows<const Element> q;       // rows start on multiples of 16 bytes
  Rows<const Stored> coded_q;  // instead, an fp8 query, whose rows start on multiples of 8 bytes
  Rows<const Stored> k, v;     // the batch stride is that between blocks
  Rows<Element> out;           // rows start on multiples of 16 bytes
  Rows<float> lse;             // may be absent
  Sequences queries;
  Positions keys;
  Pages pages;
  int batch, heads, key_heads;
  int head_qk, head_v;  // of k and v. The rows of q and out are these rounded up to 8, with zeros in q.
  bool aligned;         // whether the rows of k and v are whole, aligned runs of 8 elements
  float scale, soft_cap;
  Descales descales;
  int left, right;  // the window, each from 0 to kUnbounded
  bool top_left;
  int chunk;                 // if not 0, a query sees only the keys j with j / chunk == p / chunk
  Rows<const float> slopes;  // ALiBi's, with no rows: a score loses slope * |p - j|
  bool slopes_from_first;    // whether it then gains slope * i, as in AITER's unified_attention
  Sinks sinks;
  int splits;          // the most parts into which a sequence's keys are split, or 0 for any number
  bool fills_padding;  // whether rows in no sequence get zeros and an LSE of -inf, or are left alone
  int most_queries;    // of one sequence. It is a hint: no result is wrong if it is.
};

// The arguments are checked. It may decline, before it launches anything. Any size may be 0 but the heads'.
void run(const Params& params);

}  // namespace attention::paged
