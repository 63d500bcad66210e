// What rope's host code passes to its kernels. Strides are in elements.
#pragma once

#include <jitops/dtype.h>

namespace rope {

using Element = jitops::DTYPE;

inline constexpr int kMaxThreads = 256;
inline constexpr int kStridedHeadsPerThread = 8;

// rotate_style.
enum Style : uint8_t { kHalves, kInterleaved, kInterleavedToHalves };

template <class Type>
struct Heads {
  Type* data;
  int64_t step_stride, batch_stride, head_stride, feature_stride;
};

struct Channel {
  Heads<const Element> input;
  Heads<Element> output;
};

// An int32 or int64 tensor, seen as [step, batch].
struct Indices {
  const void* data;  // null for an absent tensor
  int64_t step_stride, batch_stride;
  bool is_int64;
};

// How a token finds its row of the tables.
struct Placement {
  Indices positions, offsets;
  Indices cu_seqlens;  // indexed by batch
  uint32_t steps, sequences;
  uint32_t cp_size, cp_rank;
};

struct Table {
  const void* data;
  int64_t row_stride, column_stride;
};

enum class TableType : uint8_t { bfloat16, float16, float32 };

struct Tables {
  Table cos, sin;  // both are the angles, if holds_angles
  int64_t rows;
  TableType type;
  bool holds_angles;
  bool column_per_pair;  // reuse_freqs_front_part
};

// A lane is one thread's part of a head: two vectors. The rotating lanes come first, then the copying ones.
struct Features {
  uint32_t rotating_lanes, lanes;
  uint32_t first_rotated, pairs;
  uint32_t first_copied, copied;
};

struct Params {
  Channel x, y;
  uint32_t x_heads, heads;  // y's heads are numbered after x's
  uint32_t first_token, tokens, batch;
  Features features;
  Placement placement;
  Tables tables;
  Style style;
  bool backward;
};

// Each lane's rotations in shared memory, and one of padding against bank conflicts.
constexpr int shared_rotations_per_lane(int width) { return width | 1; }
inline constexpr int kRotationBytes = 4 * sizeof(float);

}  // namespace rope
