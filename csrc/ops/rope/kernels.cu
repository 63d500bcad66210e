// RoPE, forward and backward. A block's x axis runs along a head, y over heads and z over tokens.
//
// While the data's loads are in flight, each token's threads put its rotations in shared memory, once for all
// of its heads. The barrier after that also parts every read of a head from every write, which makes
// rotate_style 2 safe in place.
#include "lanes.h"
#include "lookup.h"

namespace {

using namespace jitops;
using namespace rope;

constexpr Rounding kRounding = Rounding::ROUNDING;
constexpr int kWidest = kVectorWidth<Element>;
static_assert(sizeof(Rotation) == kRotationBytes);

// Shares the work among a token's threads, and returns this lane's rotations.
template <int Width>
JITOPS_DEVICE const Rotation* stage_rotations(const Params& p, int64_t row, bool has_row) {
  constexpr int kPitch = shared_rotations_per_lane(Width);
  Rotation* staged = dynamic_shared<Rotation>() + threadIdx.z * blockDim.x * kPitch;
  const uint32_t first_lane = blockIdx.z * blockDim.x;
  const int lanes_left = has_row ? int(p.features.rotating_lanes - first_lane) : 0;
  const uint32_t count =
      lanes_left <= 0 ? 0 : (lanes_left < int(blockDim.x) ? lanes_left : blockDim.x) * Width;
  JITOPS_NO_UNROLL
  for (uint32_t i = threadIdx.y * blockDim.x + threadIdx.x; i < count; i += blockDim.y * blockDim.x) {
    const uint32_t lane = i / Width, slot = i % Width;
    const uint32_t pair = pair_of<Width>(p.features, p.style, first_lane + lane, slot);
    staged[lane * kPitch + slot] = round_entries<Element, kRounding>(read_rotation(p, row, pair));
  }
  __syncthreads();
  return staged + threadIdx.x * kPitch;
}

struct Token {
  uint32_t step, batch;

  template <int Width, class Type>
  JITOPS_DEVICE Head<Width, Type> head(const Heads<Type>& x, const Heads<Type>& y, uint32_t x_heads,
                                       uint32_t index) const {
    auto in = [&](const Heads<Type>& heads, uint32_t head) {
      return heads.data + step * heads.step_stride + batch * heads.batch_stride + head * heads.head_stride;
    };
    Type *in_x = in(x, index), *in_y = in(y, index - x_heads);
    return {index < x_heads ? in_x : in_y, index < x_heads ? x.feature_stride : y.feature_stride};
  }
};

JITOPS_DEVICE uint32_t below(uint32_t index, uint32_t count) { return index < count ? index : count - 1; }

// Each thread takes one lane of `Count` heads. Spare threads, which the barrier needs, read the last of what
// they overrun and write nothing.
template <int Count, int Width>
JITOPS_DEVICE void rotate_heads(const Params& p) {
  const uint32_t token_index = p.first_token + blockIdx.x * blockDim.z + threadIdx.z;
  const uint32_t lane_index = blockIdx.z * blockDim.x + threadIdx.x;
  const bool spare = token_index >= p.tokens || lane_index >= p.features.lanes;
  const uint32_t flat = below(token_index, p.tokens), lane = below(lane_index, p.features.lanes);
  const Token token{flat / p.batch, flat % p.batch};
  auto head_index = [&](int i) { return (blockIdx.y * Count + i) * blockDim.y + threadIdx.y; };
  const bool from_interleaved = p.style == kInterleaved || (p.style == kInterleavedToHalves && !p.backward);
  const bool to_interleaved = p.style == kInterleaved || (p.style == kInterleavedToHalves && p.backward);

  const Columns from = columns_of<Width>(p.features, p.style, lane, from_interleaved);
  Head<Width, const Element> inputs[Count];
  JITOPS_UNROLL
  for (int i = 0; i < Count; ++i)
    inputs[i] = token.head<Width>(p.x.input, p.y.input, p.x_heads, below(head_index(i), p.heads));
  await_previous_kernel();
  Lane<Width> held[Count];
  JITOPS_UNROLL
  for (int i = 0; i < Count; ++i)
    held[i] = {load<Width>(inputs[i].at(from.first)), load<Width>(inputs[i].at(from.second))};

  const int64_t row = find_row(p.placement, token.step, token.batch);
  const bool has_row = uint64_t(row) < uint64_t(p.tables.rows);
  const Rotation* rotations = stage_rotations<Width>(p, row, has_row);

  Columns to = from;
  if (has_row && lane < p.features.rotating_lanes) {
    to = columns_of<Width>(p.features, p.style, lane, to_interleaved);
    JITOPS_UNROLL
    for (int i = 0; i < Count; ++i)
      held[i] = rotate_lane<kRounding>(held[i], rotations, from_interleaved, to_interleaved);
  }
  JITOPS_UNROLL
  for (int i = 0; i < Count; ++i) {
    if (spare || head_index(i) >= p.heads) break;
    const auto output = token.head<Width>(p.x.output, p.y.output, p.x_heads, head_index(i));
    store(output.at(to.first), held[i].first);
    store(output.at(to.second), held[i].second);
  }
}

}  // namespace

#define KERNEL(name, ...) \
  extern "C" __global__ void __launch_bounds__(kMaxThreads) name(Params p) { __VA_ARGS__(p); }

KERNEL(rope_1_head, rotate_heads<1, kWidest>)
KERNEL(rope_2_heads, rotate_heads<2, kWidest>)
KERNEL(rope_2_unaligned, rotate_heads<kStridedHeadsPerThread, 2>)
KERNEL(rope_strided, rotate_heads<kStridedHeadsPerThread, 1>)
