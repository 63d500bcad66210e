// What gdr's host code passes to its kernels, and how they divide a state. Strides are in elements.
#pragma once

#include <jitops/dtype.h>

constexpr int kHeadDim = HEAD_DIM;
// The state keeps each four rows of a column, a quad, together.
constexpr int kQuad = 4;
constexpr int kBlockThreads = 128;

// Each column of a state evolves apart from the others, so a head spreads over blocks by columns.
template <int QuadsPerThread, bool WavesShareColumns>
struct Tiling {
  static constexpr int kQuadsPerThread = QuadsPerThread;
  static constexpr bool kWavesShareColumns = WavesShareColumns;
  static constexpr int kThreadsPerColumn = kHeadDim / kQuad / kQuadsPerThread;
  static constexpr int kColumnsPerBlock = kBlockThreads / kThreadsPerColumn;
  static constexpr int kBlocksPerHead = kHeadDim / kColumnsPerBlock;
  // How many neighbouring threads take neighbouring columns, as memory has them.
  static constexpr int kRun = (WavesShareColumns ? kBlockThreads : JITOPS_WAVE_SIZE) / kThreadsPerColumn;
  static_assert(kBlocksPerHead * kColumnsPerBlock == kHeadDim);
};

// For latency: more blocks, and a column's sums need only shuffles.
using Narrow = Tiling<kHeadDim == 256 ? 8 : 4, false>;
// For bandwidth: a wave's accesses are long runs of memory.
using Wide = Tiling<8, true>;

template <class Element>
struct PerHead {
  const Element* data;
  int64_t token_stride, head_stride;
};

struct UpdateParams {
  struct {
    const jitops::bfloat16* data;
    int64_t row_stride, channel_stride, step_stride;
  } qkv;
  struct {
    float* data;
    int64_t slot_stride, head_stride, quad_stride, column_stride, element_stride;
    int64_t slots;  // 0 without a state
  } state;
  struct {
    const int32_t* data;  // null stands for slot 0
    int64_t stride;
  } indices;
  struct {
    jitops::bfloat16* data;
    int64_t row_stride, step_stride, head_stride, column_stride;
  } output;
  PerHead<float> a_log;
  PerHead<jitops::bfloat16> dt_bias, a, b_gate;
  int64_t steps;
  int64_t key_dim;
  uint32_t first_row;
  uint32_t value_heads_per_key_head;
  float softplus_beta, inverse_softplus_beta, softplus_threshold;
  float scale;
  bool normalise;
};
