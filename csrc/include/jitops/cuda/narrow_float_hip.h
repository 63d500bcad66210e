// What HIP lacks for both of the 16-bit floats. Its own atomic sum works only on some kinds of memory.
#pragma once

#if defined(__HIP__)
namespace jitops::detail {

// By swapping the aligned word that holds the value.
template <class Type>
__device__ Type add_by_swapping(Type* address, Type value) {
  const uintptr_t offset = reinterpret_cast<uintptr_t>(address) % 4;
  auto* word = reinterpret_cast<unsigned*>(reinterpret_cast<char*>(address) - offset);
  const unsigned shift = 8 * offset, mask = (sizeof(Type) == 2 ? 0xffff : ~0u) << shift;
  for (unsigned seen = *word;;) {
    unsigned bits = seen >> shift;
    Type old;
    __builtin_memcpy(static_cast<void*>(&old), &bits, sizeof old);
    const Type sum = old + value;
    __builtin_memcpy(&bits, &sum, sizeof sum);
    const unsigned found = atomicCAS(word, seen, (seen & ~mask) | (bits << shift & mask));
    if (found == seen) return old;
    seen = found;
  }
}

}  // namespace jitops::detail

#define JITOPS_DETAIL_NARROW_FLOAT(One, Pair)               \
  template <class = void>                                   \
  __device__ One atomicAdd(One* address, One value) {       \
    return jitops::detail::add_by_swapping(address, value); \
  }                                                         \
  template <class = void>                                   \
  __device__ Pair atomicAdd(Pair* address, Pair value) {    \
    return jitops::detail::add_by_swapping(address, value); \
  }                                                         \
  template <class = void>                                   \
  __device__ One htanh(One x) {                             \
    return tanhf(float(x));                                 \
  }                                                         \
  template <class = void>                                   \
  __device__ Pair h2tanh(Pair x) {                          \
    return {htanh(x.x), htanh(x.y)};                        \
  }
#endif
