// CUDA's warp functions for HIP and the cpu archs. A 32-bit mask names the lanes of a warp of 32, and a wave
// of 64 holds two such warps. A 64-bit mask names the lanes of a whole wave, as it does in HIP.
#pragma once

#include <stdint.h>

#if defined(JITOPS_CPU)
#include <jitops/cuda/meeting.h>
#endif

namespace jitops::detail::warp {

// Each of these takes, or gives, lanes of the whole wave.
#if defined(JITOPS_CPU)
inline int lane_in_wave() { return simt::running.lane; }
template <class = void>
uint32_t read_word(uint64_t lanes, uint32_t word, int source) {
  return simt::meet(lanes, word, source).received;
}
template <class = void>
uint64_t votes(uint64_t lanes, bool predicate) {
  return simt::meet(lanes, predicate, 0).nonzero;
}
template <class = void>
void synchronise(uint64_t lanes) {
  simt::meet(lanes, 0, 0);
}
template <class = void>
uint64_t active_lanes(int line) {
  return simt::lanes_at(line);
}
#else
// A wave's lanes move together, so none needs to be awaited.
__device__ inline int lane_in_wave() { return __lane_id(); }
__device__ inline uint32_t read_word(uint64_t, uint32_t word, int source) {
  return __builtin_amdgcn_ds_bpermute(4 * source, word);
}
__device__ inline uint64_t votes(uint64_t lanes, bool predicate) { return __ballot(predicate) & lanes; }
__device__ inline void synchronise(uint64_t) {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "wavefront");
  __builtin_amdgcn_wave_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "wavefront");
}
__device__ inline uint64_t active_lanes(int) { return __ballot(true); }
#endif

// A kernel that takes warpSize for 64 and its masks for a whole warp's would be silently wrong. A source that
// makes both assumptions, in either order, defines this function twice. The BuildError explains it.
template <int Lanes>
struct Assume {
  friend void a_warp_has_either_32_or_64_lanes() {}
  static constexpr int kLanes = Lanes;
};

// The lanes of a mask, in the caller's warp.
template <class Mask>
struct Group {
  static constexpr int kWidth = Assume<8 * sizeof(Mask)>::kLanes;

  __device__ explicit Group(Mask mask)
      : lane(lane_in_wave() % kWidth), first(lane_in_wave() - lane), lanes(uint64_t(mask) << first) {}

  __device__ Mask ballot(bool predicate) const { return Mask(votes(lanes, predicate) >> first); }

  template <class Type>
  __device__ Type read(Type value, int source) const {
    static_assert(sizeof(Type) <= 8, "a shuffle moves at most 8 bytes: shuffle each member apart");
    uint32_t words[2] = {};
    __builtin_memcpy(words, &value, sizeof value);
    words[0] = read_word(lanes, words[0], first + source);
    if (sizeof value > 4) words[1] = read_word(lanes, words[1], first + source);
    __builtin_memcpy(static_cast<void*>(&value), words, sizeof value);
    return value;
  }

  // The sources of the four shuffles, as PTX defines them, in segments of `width` lanes.
  __device__ int indexed(int index, int width) const { return start(width) + (index & (width - 1)); }
  __device__ int below(unsigned delta, int width) const {
    const int source = lane - int(delta % kWidth);
    return source >= start(width) ? source : lane;
  }
  __device__ int above(unsigned delta, int width) const { return within(lane + delta % kWidth, width); }
  __device__ int flipped(unsigned bits, int width) const { return within(lane ^ bits % kWidth, width); }

  // Calls `visit` with each member's lane and value.
  template <class Type, class Visit>
  __device__ void each(Type value, Visit visit) const {
    for (Mask rest = ballot(true); rest; rest &= rest - 1)
      visit(__builtin_ctzll(rest), read(value, __builtin_ctzll(rest)));
  }

  template <class Type>
  __device__ Mask match(Type value) const {
    Mask same = 0;
    uint64_t bits = 0;
    __builtin_memcpy(&bits, &value, sizeof value);
    each(bits, [&](int source, uint64_t other) { same |= Mask(other == bits) << source; });
    return same;
  }

  template <class Type, class Combine>
  __device__ Type reduce(Type value, Combine combine) const {
    Type result = value;
    each(value, [&](int source, Type other) { result = source == lane ? result : combine(result, other); });
    return result;
  }

  int lane, first;
  uint64_t lanes;

 private:
  __device__ int start(int width) const {
#if defined(JITOPS_CPU)
    if (width < 1 || width > kWidth || width & (width - 1))
      simt::fail("a shuffle's width must be a power of two, and at most the warp's size");
#endif
    return lane & -width;
  }
  __device__ int within(int source, int width) const { return source < start(width) + width ? source : lane; }
};

template <class Mask = unsigned>
__device__ Mask active_mask(int line = __builtin_LINE()) {
  return Mask(active_lanes(line) >> Group<Mask>(0).first);
}

}  // namespace jitops::detail::warp

// Given is spelt out, so that these are more special than HIP's templates, which refuse 32 bits. Mask is a
// parameter, so that nothing is assumed before a call.
#define JITOPS_DETAIL_SHUFFLE(name, source, Argument, Given, Unsigned)                             \
  template <class Type, class Mask = Unsigned>                                                     \
  __device__ Type name(Given mask, Type value, Argument argument, int width = 8 * sizeof(Given)) { \
    const jitops::detail::warp::Group<Mask> group(mask);                                           \
    return group.read(value, group.source(argument, width));                                       \
  }
#define JITOPS_DETAIL_REDUCE(name, Type, combined, Given, Unsigned)                                       \
  template <class Mask = Unsigned>                                                                        \
  __device__ Type name(Given mask, Type value) {                                                          \
    return jitops::detail::warp::Group<Mask>(mask).reduce(value,                                          \
                                                          [](Type a, Type b) { return Type(combined); }); \
  }
#define JITOPS_DETAIL_WARP_FUNCTIONS(Given, Unsigned)                                 \
  JITOPS_DETAIL_SHUFFLE(__shfl_sync, indexed, int, Given, Unsigned)                   \
  JITOPS_DETAIL_SHUFFLE(__shfl_up_sync, below, unsigned, Given, Unsigned)             \
  JITOPS_DETAIL_SHUFFLE(__shfl_down_sync, above, unsigned, Given, Unsigned)           \
  JITOPS_DETAIL_SHUFFLE(__shfl_xor_sync, flipped, int, Given, Unsigned)               \
  JITOPS_DETAIL_REDUCE(__reduce_add_sync, int, unsigned(a) + b, Given, Unsigned)      \
  JITOPS_DETAIL_REDUCE(__reduce_add_sync, unsigned, a + b, Given, Unsigned)           \
  JITOPS_DETAIL_REDUCE(__reduce_min_sync, int, b < a ? b : a, Given, Unsigned)        \
  JITOPS_DETAIL_REDUCE(__reduce_min_sync, unsigned, b < a ? b : a, Given, Unsigned)   \
  JITOPS_DETAIL_REDUCE(__reduce_max_sync, int, b > a ? b : a, Given, Unsigned)        \
  JITOPS_DETAIL_REDUCE(__reduce_max_sync, unsigned, b > a ? b : a, Given, Unsigned)   \
  JITOPS_DETAIL_REDUCE(__reduce_and_sync, unsigned, (a & b), Given, Unsigned)         \
  JITOPS_DETAIL_REDUCE(__reduce_or_sync, unsigned, a | b, Given, Unsigned)            \
  JITOPS_DETAIL_REDUCE(__reduce_xor_sync, unsigned, a ^ b, Given, Unsigned)           \
  template <class Mask = Unsigned>                                                    \
  __device__ Mask __ballot_sync(Given mask, int predicate) {                          \
    return jitops::detail::warp::Group<Mask>(mask).ballot(predicate);                 \
  }                                                                                   \
  template <class Mask = Unsigned>                                                    \
  __device__ int __any_sync(Given mask, int predicate) {                              \
    return jitops::detail::warp::Group<Mask>(mask).ballot(predicate) != 0;            \
  }                                                                                   \
  template <class Mask = Unsigned>                                                    \
  __device__ int __all_sync(Given mask, int predicate) {                              \
    return jitops::detail::warp::Group<Mask>(mask).ballot(!predicate) == 0;           \
  }                                                                                   \
  template <class Type, class Mask = Unsigned>                                        \
  __device__ Mask __match_any_sync(Given mask, Type value) {                          \
    return jitops::detail::warp::Group<Mask>(mask).match(value);                      \
  }                                                                                   \
  template <class Mask = Unsigned>                                                    \
  __device__ void __syncwarp(Given mask) {                                            \
    jitops::detail::warp::synchronise(jitops::detail::warp::Group<Mask>(mask).lanes); \
  }
JITOPS_DETAIL_WARP_FUNCTIONS(unsigned, unsigned)
#if defined(JITOPS_HIP) || JITOPS_WAVE_SIZE == 64
JITOPS_DETAIL_WARP_FUNCTIONS(int, unsigned)
#endif
#if defined(JITOPS_CPU) && JITOPS_WAVE_SIZE == 64
JITOPS_DETAIL_WARP_FUNCTIONS(unsigned long long, unsigned long long)
#endif
#undef JITOPS_DETAIL_WARP_FUNCTIONS
#undef JITOPS_DETAIL_REDUCE
#undef JITOPS_DETAIL_SHUFFLE

#if defined(JITOPS_CPU)
// Either warp of a wave may come alone, as on AMD's hardware.
template <class = void>
void __syncwarp() {
  jitops::detail::warp::synchronise(uint64_t(0xffffffff) << (jitops::detail::warp::lane_in_wave() & 32));
}
#elif HIP_VERSION_MAJOR < 7
template <class = void>
__device__ void __syncwarp() {
  jitops::detail::warp::synchronise(0);
}
#endif

// With 64 lanes these two speak of the whole wave, as in HIP, until <cuda_runtime.h> is included.
#if defined(JITOPS_CPU) && JITOPS_WAVE_SIZE == 32
inline constexpr int warpSize = 32;

template <class Mask = unsigned>
Mask __activemask(int line = __builtin_LINE()) {
  return jitops::detail::warp::active_mask<Mask>(line);
}
#elif defined(JITOPS_CPU) || defined(JITOPS_DETAIL_WATCHES_WAVE_SIZE)
namespace jitops::detail::warp {
template <int Lanes>
struct Size {
  __device__ __forceinline__ operator int() const noexcept { return Assume<Lanes>::kLanes; }
};
}  // namespace jitops::detail::warp
inline __device__ const jitops::detail::warp::Size<64> warpSize{};

template <class Mask = unsigned long long>
__device__ Mask __activemask(int line = __builtin_LINE()) {
#if defined(JITOPS_CPU)
  // gcc cannot be made to refuse only a result that is cut to 32 bits, so this refuses every call.
  static_assert(jitops::detail::warp::Assume<4 * sizeof(Mask)>::kLanes);
#endif
  return jitops::detail::warp::active_mask<Mask>(line);
}

#if defined(JITOPS_HIP)
// `unsigned mask = __activemask()` would lose the upper warp.
#define JITOPS_DETAIL_ALL_64_BITS(...)                                                      \
  _Pragma("clang diagnostic push") _Pragma("clang diagnostic error \"-Wshorten-64-to-32\"") \
      __VA_ARGS__ _Pragma("clang diagnostic pop")
#define __activemask JITOPS_DETAIL_ALL_64_BITS(__activemask)
#define __ballot_sync JITOPS_DETAIL_ALL_64_BITS(__ballot_sync)
#define __match_any_sync JITOPS_DETAIL_ALL_64_BITS(__match_any_sync)
#endif
#endif
