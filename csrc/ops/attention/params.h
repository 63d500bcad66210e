// What every attention kernel is told. DTYPE, HEAD_QK and HEAD_V are the variant's macros.
#pragma once

#include <jitops/dtype.h>

namespace attention {

using Element = jitops::DTYPE;
// The widest heads that this variant takes. Narrower ones count as padded with zeros.
inline constexpr int kHeadQK = HEAD_QK, kHeadV = HEAD_V;
// No tensor has as many rows and no window is wider, so a sum of three positions fits an int.
inline constexpr int kUnbounded = 1 << 29;
inline constexpr float kLog2E = 1.44269504f;

// Whether a kernel may put off the scale until after the mask and the maximum: see exponents.h.
constexpr bool is_usual_scale(float scale) { return scale >= __FLT_MIN__ && scale <= 0x1p120f; }

// [batch, row, head, feature], with adjacent features. Strides are in elements, and 0 for a size of 1.
// Packed sequences have a batch stride of 0.
template <class Type>
struct Rows {
  Type* data;  // null for an absent tensor
  int64_t batch_stride, row_stride, head_stride;

  constexpr Type* at(int64_t row, int64_t batch = 0, int64_t head = 0) const {
    return data + batch * batch_stride + row * row_stride + head * head_stride;
  }
};

// [batch, head, query, key]. Rows and columns count from the start of their sequence.
template <class Type>
struct Scores {
  Type* data;  // null for an absent tensor
  int64_t batch_stride, head_stride, query_stride, key_stride;
};

// Where the sequences of queries, or of keys, lie.
struct Sequences {
  const int32_t* offsets;  // batch + 1 running totals of their lengths, or null if each has `rows`
  const int32_t* starts;   // the first row of each if they are packed, or null if each has a batch entry
  int rows;                // of the tensor
};

struct Problem {
  Rows<const Element> q, k, v;
  Sequences queries, keys;
  int batch, heads, key_heads;
  int head_qk, head_v;  // multiples of 8
  float scale;
  int left, right;  // the window, each from 0 to kUnbounded
  bool top_left;    // whether query 0 lines up with key 0, and not the last query with the last key
  bool aligned;     // whether every row of the call's Rows<Element> starts on a multiple of 16 bytes
};

// One for each head: see sinks.h.
struct Sinks {
  const void* data;  // null for none
  int64_t stride;
  jitops::DType dtype;  // float32, bfloat16 or float16
};

// A score becomes soft_cap * tanh(scale * q.k / soft_cap) + bias - slope * |query + shift - key|.
struct Extras {
  float soft_cap;           // 0 for none
  Scores<const void> bias;  // of float or Element
  bool float_bias;
  int bias_queries, bias_keys;  // its last two sizes, once broadcast
  Rows<const float> slopes;     // ALiBi's, with no rows
  float dropout;                // the chance that a probability is dropped
  const int64_t* seed;          // of the dropout mask
  Sinks sinks;
};

struct ForwardParams : Problem {
  Extras extras;
  Rows<Element> out;
  Rows<float> lse;    // absent if neither the caller nor the kind needs it
  uint32_t* counter;  // if the kind needs it: 0 where the queries have offsets, and else uninitialised
  int splits;         // the most parts in which a kind may take a sequence's keys, or 0 for no limit
};

struct BackwardParams : Problem {
  Extras extras;
  Rows<const Element> out, grad_out;
  Rows<const float> lse, grad_lse;  // the latter may be absent
  Rows<Element> grad_q, grad_k, grad_v;
  // grad_k and grad_v have this many heads, a multiple of key_heads that divides `heads`. Each sums over its
  // own share of the query heads, which gives few key heads enough blocks to fill a GPU.
  int grad_heads;
  Scores<float> grad_bias;  // if present, zeroed and not broadcast
  Rows<float> grad_sinks;   // if present, zeroed and like lse: what each row's output adds to the gradient
  bool deterministic;
  float* scratch;  // uninitialised
};

}  // namespace attention
