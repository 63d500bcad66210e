// RoPE, forward and backward. A block's x axis runs along a head, y over heads and z over tokens.
//
// While the data's loads are in flight, each token's threads put its rotations in shared memory, once for all
// of its heads. The barrier after that also parts every read of a head from every write, which makes
// rotate_style 2 safe in place.
#include "lookup.h"

namespace {

using namespace jitops;
using namespace rope;

constexpr Rounding kRounding = Rounding::ROUNDING;
constexpr int kWidest = kVectorWidth<Element>;
static_assert(sizeof(Rotation) == kRotationBytes);

// Where a lane's two vectors of `Width` features start.
struct Columns {
  uint32_t first, second;
};

// Interleaved pairs that stay in place are also taken a vector from each half, since a wave's accesses are
// then contiguous. A vector of one feature holds no pair, so it cannot do that.
template <int Width>
JITOPS_DEVICE bool takes_from_each_half(Style style) {
  return style == kInterleaved && Width > 1;
}

template <int Width>
JITOPS_DEVICE Columns columns_of(const Params& p, uint32_t lane, bool interleaved) {
  const Features& f = p.features;
  if (lane >= f.rotating_lanes) {
    const uint32_t first = (lane - f.rotating_lanes) * Width;
    const uint32_t second = first + (f.lanes - f.rotating_lanes) * Width;
    return {f.first_copied + first, f.first_copied + (second < f.copied ? second : first)};
  }
  const bool consecutive = interleaved && !takes_from_each_half<Width>(p.style);
  const uint32_t first = f.first_rotated + lane * (consecutive ? 2 * Width : Width);
  return {first, first + (consecutive ? Width : f.pairs)};
}

// Which of the head's pairs is a lane's `slot`th.
template <int Width>
JITOPS_DEVICE uint32_t pair_of(const Params& p, uint32_t lane, uint32_t slot) {
  constexpr uint32_t kPerVector = (Width + 1) / 2;
  if (!takes_from_each_half<Width>(p.style)) return lane * Width + slot;
  return slot / kPerVector * (p.features.pairs / 2) + lane * kPerVector + slot % kPerVector;
}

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
    staged[lane * kPitch + slot] =
        round_entries<Element, kRounding>(read_rotation(p, row, pair_of<Width>(p, first_lane + lane, slot)));
  }
  __syncthreads();
  return staged + threadIdx.x * kPitch;
}

template <int Width>
struct Lane {
  Packed<Element, Width> first, second;
};

template <int Width>
JITOPS_DEVICE Lane<Width> rotate_lane(Lane<Width> lane, const Rotation* rotations, bool from_interleaved,
                                      bool to_interleaved) {
  const Vector<float, Width> halves[] = {to_float(lane.first), to_float(lane.second)};
  auto feature = [&](int i) { return halves[i / Width][i % Width]; };
  Pair pairs[Width];
  JITOPS_UNROLL
  for (int i = 0; i < Width; ++i) {
    const Pair pair{from_interleaved ? feature(2 * i) : feature(i),
                    from_interleaved ? feature(2 * i + 1) : feature(Width + i)};
    pairs[i] = rotate<Element, kRounding>(pair, rotations[i]);
  }
  auto member = [&](int pair, int which) { return which ? pairs[pair].second : pairs[pair].first; };
  Vector<float, Width> rotated[2];
  JITOPS_UNROLL
  for (int i = 0; i < 2 * Width; ++i)
    rotated[i / Width][i % Width] = to_interleaved ? member(i / 2, i % 2) : member(i % Width, i / Width);
  return {from_float<Element>(rotated[0]), from_float<Element>(rotated[1])};
}

// One head of one token, in whichever channel has it.
template <int Width, class Type>
struct Head {
  Type* data;
  int64_t feature_stride;

  JITOPS_DEVICE Type* at(uint32_t column) const {
    return data + (Width == 1 ? column * feature_stride : column);
  }
};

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

  const Columns from = columns_of<Width>(p, lane, from_interleaved);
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
    to = columns_of<Width>(p, lane, to_interleaved);
    JITOPS_UNROLL
    for (int i = 0; i < Count; ++i)
      held[i] = rotate_lane(held[i], rotations, from_interleaved, to_interleaved);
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
KERNEL(rope_strided, rotate_heads<kStridedHeadsPerThread, 1>)
