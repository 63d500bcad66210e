// The gated delta rule. A block keeps some columns of one head's state in registers through all the steps.
#include <jitops/gpu.h>

#include "params.h"

namespace {

using namespace jitops;
using Quad = Vector<float, kQuad>;

constexpr int kFeaturesPerLane = kHeadDim / kWaveSize;
constexpr float kNormEpsilon = 1e-6f;
static_assert(kBlockThreads >= 2 * kWaveSize, "one wave stages q, and another k");

// This thread's part of the work.
struct Place {
  uint32_t row, head, wave, lane, column, first_quad;
};

template <class Tile>
JITOPS_DEVICE Place find_place(const UpdateParams& p) {
  const uint32_t run = threadIdx.x / Tile::kRun;
  const uint32_t in_block = run / Tile::kThreadsPerColumn * Tile::kRun + threadIdx.x % Tile::kRun;
  return {p.first_row + blockIdx.y,
          blockIdx.x / Tile::kBlocksPerHead,
          threadIdx.x / kWaveSize,
          threadIdx.x % kWaveSize,
          blockIdx.x % Tile::kBlocksPerHead * Tile::kColumnsPerBlock + in_block,
          run % Tile::kThreadsPerColumn};
}

// What a thread loads for one step. Even waves take q as their features, and odd waves k.
struct Token {
  bfloat16 features[kFeaturesPerLane];
  bfloat16 value, a, b_gate;
};

class TokenReader {
 public:
  JITOPS_DEVICE TokenReader(const UpdateParams& p, const Place& at) {
    const bfloat16* qkv = p.qkv.data + at.row * p.qkv.row_stride;
    const int64_t key_head = at.head / p.value_heads_per_key_head, token = at.row * p.steps;
    features_ = qkv + (at.wave % 2 * p.key_dim + key_head * kHeadDim + at.lane) * p.qkv.channel_stride;
    value_ = qkv + (2 * p.key_dim + int64_t(at.head) * kHeadDim + at.column) * p.qkv.channel_stride;
    a_ = p.a.data + token * p.a.token_stride + at.head * p.a.head_stride;
    b_gate_ = p.b_gate.data + token * p.b_gate.token_stride + at.head * p.b_gate.head_stride;
  }

  JITOPS_DEVICE Token next(const UpdateParams& p) {
    Token token;
    JITOPS_UNROLL
    for (int i = 0; i < kFeaturesPerLane; ++i)
      token.features[i] = features_[i * kWaveSize * p.qkv.channel_stride];
    token.value = *value_, token.a = *a_, token.b_gate = *b_gate_;
    features_ += p.qkv.step_stride, value_ += p.qkv.step_stride;
    a_ += p.a.token_stride, b_gate_ += p.b_gate.token_stride;
    return token;
  }

 private:
  const bfloat16 *features_, *value_, *a_, *b_gate_;
};

// A thread's quads of one column in memory. `Dense` means that each head's state is contiguous and aligned.
template <class Tile, bool Dense>
struct StoredColumn {
  float* data;
  int64_t quad_stride, element_stride;

  JITOPS_DEVICE StoredColumn(const UpdateParams& p, const Place& at, int32_t slot)
      : quad_stride(Dense ? kHeadDim * kQuad : p.state.quad_stride), element_stride(p.state.element_stride) {
    data = p.state.data + slot * p.state.slot_stride + at.head * p.state.head_stride +
           at.first_quad * quad_stride + at.column * (Dense ? kQuad : p.state.column_stride);
  }

  JITOPS_DEVICE Quad read(int i) const {
    if constexpr (Dense) {
      return to_float(load<kQuad>(address(i)));
    } else {
      Quad quad;
      JITOPS_UNROLL
      for (int j = 0; j < kQuad; ++j) quad[j] = address(i)[j * element_stride];
      return quad;
    }
  }

  JITOPS_DEVICE void write(int i, Quad quad) const {
    if constexpr (Dense) {
      // Without the promise, nvcc splits one of these stores in four.
      store(static_cast<float*>(__builtin_assume_aligned(address(i), 16)), from_float<float>(quad));
    } else {
      JITOPS_UNROLL
      for (int j = 0; j < kQuad; ++j) address(i)[j * element_stride] = quad[j];
    }
  }

  JITOPS_DEVICE float* address(int i) const { return data + i * Tile::kThreadsPerColumn * quad_stride; }
};

JITOPS_DEVICE bool exists(const UpdateParams& p, int32_t slot) { return slot >= 0 && slot < p.state.slots; }

// Only the first row to name a slot gets it, so that no two blocks touch the same state. The whole block
// calls this, with `repeats` in shared memory and zero.
JITOPS_DEVICE bool owns_slot(const UpdateParams& p, const Place& at, int32_t slot, int* repeats) {
  bool repeated = false;
  if (p.indices.data) {
    JITOPS_NO_UNROLL
    for (uint32_t earlier = threadIdx.x; earlier < at.row; earlier += kBlockThreads)
      repeated |= p.indices.data[earlier * p.indices.stride] == slot;
  }
  if (repeated) atomicMax(repeats, 1);
  __syncthreads();
  return !*repeats && exists(p, slot);
}

JITOPS_DEVICE void stage_features(const UpdateParams& p, const Place& at, const Token& token, float* staged) {
  float squares = 0;
  JITOPS_UNROLL
  for (bfloat16 feature : token.features) squares += to_float(feature) * to_float(feature);
  const float factor = p.normalise ? jitops::rsqrt(wave_reduce(squares, Sum()) + kNormEpsilon) : 1;
  JITOPS_UNROLL
  for (int i = 0; i < kFeaturesPerLane; ++i)
    staged[i * kWaveSize + at.lane] = to_float(token.features[i]) * factor;
}

JITOPS_DEVICE float softplus(const UpdateParams& p, float z) {
  const float x = p.softplus_beta * z;
  // In this form it cannot overflow, however high the threshold.
  return x > p.softplus_threshold ? z : (fmaxf(x, 0) + log1pf(expf(-fabsf(x)))) * p.inverse_softplus_beta;
}

// The elements of a staged q or k that meet this thread's i-th quad.
template <class Tile>
JITOPS_DEVICE Quad facing(const Place& at, const float* staged, int i) {
  return to_float(load<kQuad>(staged + (i * Tile::kThreadsPerColumn + at.first_quad) * kQuad));
}

// Every thread of the column gets the result. `partials` is shared, and needs a barrier before its next use.
template <class Tile>
JITOPS_DEVICE float column_dot(const Place& at, const Quad (&state)[Tile::kQuadsPerThread],
                               const float* staged, float* partials) {
  Quad sums{};
  JITOPS_UNROLL
  for (int i = 0; i < Tile::kQuadsPerThread; ++i) {
    const Quad other = facing<Tile>(at, staged, i);
    JITOPS_UNROLL
    for (int j = 0; j < kQuad; ++j) sums[j] += state[i][j] * other[j];
  }
  float sum = (sums[0] + sums[1]) + (sums[2] + sums[3]);
  if constexpr (Tile::kWavesShareColumns) {
    partials[threadIdx.x] = sum;
    __syncthreads();
    sum = 0;
    JITOPS_UNROLL
    for (int i = 0; i < Tile::kThreadsPerColumn; ++i)
      sum += partials[i * Tile::kRun + threadIdx.x % Tile::kRun];
  } else {
    JITOPS_UNROLL
    for (int mask = Tile::kRun; mask < kWaveSize; mask *= 2) sum += shuffle_xor(sum, mask);
  }
  return sum;
}

// A head's blocks each ask the L2 cache for one contiguous part of it, which DRAM serves faster than columns.
template <class Tile>
JITOPS_DEVICE void prefetch_head(const UpdateParams& p, const Place& at, int32_t slot) {
#if JITOPS_SM >= 90
  constexpr int kPart = kHeadDim * Tile::kColumnsPerBlock;
  if (threadIdx.x != 0 || !exists(p, slot)) return;
  const float* part = p.state.data + slot * p.state.slot_stride + at.head * p.state.head_stride +
                      blockIdx.x % Tile::kBlocksPerHead * kPart;
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(part), "n"(kPart * sizeof(float)));
#endif
}

template <class Tile, bool Dense>
JITOPS_DEVICE void update(const UpdateParams& p) {
  // Steps alternate between two pairs of q and k, so that staging them takes only one barrier.
  alignas(16) __shared__ float staged[2][2][kHeadDim];
  __shared__ float partials[2][kBlockThreads];
  __shared__ int repeats;
  if (threadIdx.x == 0) repeats = 0;
  __syncthreads();
  const Place at = find_place<Tile>(p);
  TokenReader reader(p, at);
  bfloat16* output = p.output.data + at.row * p.output.row_stride + at.head * p.output.head_stride +
                     at.column * p.output.column_stride;
  await_previous_kernel();

  const int32_t slot = p.indices.data ? p.indices.data[at.row * p.indices.stride] : 0;
  Token token = reader.next(p);
  const float a_log = p.a_log.data[at.head * p.a_log.head_stride];
  const bfloat16 dt_bias = p.dt_bias.data[at.head * p.dt_bias.head_stride];
  const bool owner = owns_slot(p, at, slot, &repeats);
  if (Dense && Tile::kWavesShareColumns) prefetch_head<Tile>(p, at, slot);
  const StoredColumn<Tile, Dense> stored(p, at, owner ? slot : 0);
  Quad state[Tile::kQuadsPerThread] = {};
  if (owner) {
    JITOPS_UNROLL
    for (int i = 0; i < Tile::kQuadsPerThread; ++i) state[i] = stored.read(i);
  }

  const float rate = expf(a_log);
  JITOPS_NO_UNROLL
  for (int64_t left = p.steps; left > 0; --left, output += p.output.step_stride) {
    auto& pair = staged[left & 1];
    const float *q = pair[0], *k = pair[1];
    if (at.wave < 2) stage_features(p, at, token, pair[at.wave]);
    const float decay = expf(-rate * softplus(p, to_float(token.a) + to_float(dt_bias)));
    const float strength = 1 / (1 + expf(-to_float(token.b_gate)));
    const float value = to_float(token.value);
    if (left > 1) token = reader.next(p);
    __syncthreads();

    const float correction = strength * (value - decay * column_dot<Tile>(at, state, k, partials[0]));
    JITOPS_UNROLL
    for (int i = 0; i < Tile::kQuadsPerThread; ++i) {
      const Quad key = facing<Tile>(at, k, i);
      JITOPS_UNROLL
      for (int j = 0; j < kQuad; ++j) state[i][j] = state[i][j] * decay + key[j] * correction;
    }
    const float result = p.scale * column_dot<Tile>(at, state, q, partials[1]);
    if (at.first_quad == 0) *output = from_float<bfloat16>(result);
  }
  if (owner) {
    JITOPS_UNROLL
    for (int i = 0; i < Tile::kQuadsPerThread; ++i) stored.write(i, state[i]);
  }
}

}  // namespace

#define KERNEL(name, ...) \
  extern "C" __global__ void __launch_bounds__(kBlockThreads) name(UpdateParams p) { __VA_ARGS__(p); }

KERNEL(update_narrow, update<Narrow, true>)
KERNEL(update_wide, update<Wide, true>)
KERNEL(update_strided, update<Narrow, false>)
