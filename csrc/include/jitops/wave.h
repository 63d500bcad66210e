// Shuffles and reductions. Every lane of a wave must take part in each.
#pragma once

#include <jitops/vector.h>

namespace jitops {

inline constexpr int kWaveSize = JITOPS_WAVE_SIZE;

JITOPS_DEVICE int lane() {
  return (threadIdx.x + blockDim.x * (threadIdx.y + blockDim.y * threadIdx.z)) % kWaveSize;
}

// The `value` of lane `source`.
template <class Type>
JITOPS_DEVICE Type shuffle(Type value, int source) {
#if defined(JITOPS_CUDA)
  return __shfl_sync(~0u, value, source);
#elif defined(JITOPS_HIP)
  return __shfl(value, source, kWaveSize);
#else
  return simt::read_lane(value, source);
#endif
}

// The `value` of the lane whose number differs from this one's in the bits of `mask`.
template <class Type>
JITOPS_DEVICE Type shuffle_xor(Type value, int mask) {
#if defined(JITOPS_CUDA)
  return __shfl_xor_sync(~0u, value, mask);
#elif defined(JITOPS_HIP)
  return __shfl_xor(value, mask, kWaveSize);
#else
  return simt::read_lane(value, simt::running.lane ^ mask);
#endif
}

template <class Type, int Width>
JITOPS_DEVICE Vector<Type, Width> shuffle_xor(Vector<Type, Width> values, int mask) {
  JITOPS_UNROLL
  for (int i = 0; i < Width; ++i) values[i] = shuffle_xor(values[i], mask);
  return values;
}

struct Sum {
  template <class Type, int Width>
  JITOPS_DEVICE Vector<Type, Width> operator()(Vector<Type, Width> a, Vector<Type, Width> b) const {
    JITOPS_UNROLL
    for (int i = 0; i < Width; ++i) a[i] += b[i];
    return a;
  }
  template <class Type>
  JITOPS_DEVICE Type operator()(Type a, Type b) const {
    return a + b;
  }
};

// Of floats, ignores a NaN.
struct Max {
  JITOPS_DEVICE float operator()(float a, float b) const { return fmaxf(a, b); }
  template <class Type>
  JITOPS_DEVICE Type operator()(Type a, Type b) const {
    return a > b ? a : b;
  }
};

// Combines each aligned group of `lanes`, a power of two. Every lane gets its group's result.
template <class Type, class Combine>
JITOPS_DEVICE Type wave_reduce(Type value, Combine combine, int lanes = kWaveSize) {
  JITOPS_UNROLL
  for (int mask = kWaveSize / 2; mask; mask /= 2)
    if (mask < lanes) value = combine(value, shuffle_xor(value, mask));
  return value;
}

// Combines along x, apart for each y of a two-dimensional block, and gives every thread its result.
// blockDim.x is a multiple of the wave size or a smaller power of two, and the block is whole waves.
// Two calls with the same types share memory: put a __syncthreads() between them.
template <class Type, class Combine>
JITOPS_DEVICE Type block_reduce(Type value, Combine combine, Type identity = Type()) {
  if (blockDim.x <= kWaveSize) return wave_reduce(value, combine, blockDim.x);
  __shared__ Type partials[1024 / kWaveSize];
  unsigned waves = blockDim.x / kWaveSize, lane = threadIdx.x % kWaveSize;
  Type* mine = partials + threadIdx.y * waves;
  value = wave_reduce(value, combine);
  if (lane == 0) mine[threadIdx.x / kWaveSize] = value;
  __syncthreads();
  return wave_reduce(lane < waves ? mine[lane] : identity, combine);
}

namespace detail {

// Any of the values leaves their maximum as it is. Minus infinity does so too, and holds no register.
template <class Type>
JITOPS_DEVICE Type identity_of_max(Type value) {
  return value;
}
JITOPS_DEVICE float identity_of_max(float) { return bit_cast<float>(0xff800000u); }

}  // namespace detail

template <class Type>
JITOPS_DEVICE Type block_reduce(Type value, Max combine) {
  return block_reduce(value, combine, detail::identity_of_max(value));
}

}  // namespace jitops
