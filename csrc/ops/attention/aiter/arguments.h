// The argument segments of AITER's kernels. jitops/families/attention/aiter/layouts.py holds each object to
// these.
#pragma once

#include <stdint.h>

namespace attention::aiter {

template <class Type>
struct alignas(16) Slot {
  Type value{};

  void operator=(Type given) { value = given; }
};

using Pointer = Slot<const void*>;
using Word = Slot<uint32_t>;  // strides are in bytes

struct ForwardArguments {
  Pointer out, q, k, v, lse;
  Slot<float> scale;
  Word queries, q_row, q_tile, q_head, q_batch, group, k_row, k_head, k_batch;
  Word schedule, writes_lse, keys, head_qk, head_v, heads;
  Word v_row, v_head, v_batch, out_row, out_head, out_batch;
  Pointer query_offsets, key_offsets;
  Word lse_head;
  Pointer query_starts, key_starts;
};
static_assert(sizeof(ForwardArguments) == 512);

struct BackwardArguments {
  Pointer grad_q_sums, grad_k, grad_v, q, k, v, grad_out, lse, delta;
  Slot<float> scale, log2e;
  Word queries, k_tile, q_head, q_batch, q_row, group, k_head, k_batch, k_row, grad_k_row;
  Word keys, head_qk, head_v, heads, v_head, v_batch, v_row, grad_out_head, grad_out_batch, grad_out_row;
  Word grad_k_head, grad_k_batch, grad_v_head, grad_v_batch, grad_v_row, lse_head;
  Pointer query_offsets, key_offsets, query_starts, key_starts;
  Word unused[3];  // by the objects that have no window and sum in fp32
};
static_assert(sizeof(BackwardArguments) == 704);

}  // namespace attention::aiter
