// What the exports ask of a kind of kernels, and what the kinds' answers share.
#pragma once

#include <jitops/check.h>

#include "sequences.h"

namespace attention {

struct ForwardNeeds {
  bool lse;  // whether the kernels write it even if the caller does not want it
  bool counter;
  bool padding = true;  // whether it must be filled before run()
};

// Each kind defines these in its launch_forward.cpp and launch_backward.cpp. The arguments are checked, and
// there is at least one query row and one key row.
//
// accept() comes before anything is allocated or launched. It declines a call that the kind cannot serve, and
// says what memory it needs for any other: for the backward, the bytes of scratch.
ForwardNeeds accept(const ForwardParams& params);
int64_t accept(const BackwardParams& params);
// In how many parts the kernels give each head of grad_k and grad_v. It divides heads / key_heads.
int parts_for(const Problem& problem);
// The sequences' padding has been dealt with, if the kind needs that.
void run(const ForwardParams& params);
void run(const BackwardParams& params);

constexpr bool is_plain(const Problem& p, const Extras& extras) {
  return p.aligned && is_usual_scale(p.scale) && !extras.soft_cap && !extras.bias.data &&
         !extras.slopes.data && !extras.dropout;
}

inline void decline_unless_plain(const Problem& p, const Extras& extras) {
  JITOPS_DECLINE_UNLESS(
      is_plain(p, extras),
      "these kernels need aligned rows, a usual scale, and no soft cap, bias, ALiBi or dropout");
}

// A packed tensor has one for all sequences.
constexpr int64_t batch_entries(const Problem& p) { return p.queries.starts ? 1 : p.batch; }

// The fewest that make enough blocks. It ignores the card, so that all cards sum in the same order.
constexpr int parts_to_fill_a_gpu(const Problem& p) {
  constexpr int kTileKeys = 128, kBlocksToFillAGpu = 256;
  const int64_t blocks = batch_entries(p) * p.key_heads * ((p.keys.rows + kTileKeys - 1) / kTileKeys);
  const int group = p.heads / p.key_heads;
  int parts = 1;
  while (blocks && parts < group && (group % parts || blocks * parts < kBlocksToFillAGpu)) ++parts;
  return parts;
}

// The strides of a contiguous tensor that has no memory yet.
template <class Type>
constexpr Rows<Type> dense_rows(const Problem& p, const Sequences& sequences, int heads, int width) {
  const int64_t row = int64_t(heads) * width;
  return {nullptr, batch_entries(p) > 1 ? sequences.rows * row : 0, sequences.rows > 1 ? row : 0,
          heads > 1 ? width : 0};
}

}  // namespace attention
