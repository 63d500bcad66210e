// A narrow load or store of global memory at `first + offset`, which is made only if `offset < end`.
// Given an `if`, compilers await one load before they issue the next, and nvcc works out each address anew.
#pragma once

#include <jitops/vector.h>

#define JITOPS_DETAIL_GUARDED(instruction) \
  "{ .reg .pred p; .reg .b64 a; setp.lt.s32 p, %2, %3; mad.wide.s32 a, %2, %4, %1; @p " instruction "; }"

namespace jitops::detail {

// Gives zeros for what lies past the end. It may read from `anywhere` instead.
template <int Width, class Type>
JITOPS_DEVICE Packed<Type, Width> load_before(const Type* first, int offset, int end, const Type* anywhere) {
  using Loaded = Packed<Type, Width>;
#if defined(JITOPS_CUDA)
#define JITOPS_DETAIL_LOAD(type, constraint, bits)                                                   \
  asm volatile(JITOPS_DETAIL_GUARDED("ld.global." type " %0, [a]")                                   \
               : constraint(bits)                                                                    \
               : "l"(__cvta_generic_to_global(first)), "r"(offset), "r"(end), "n"(int(sizeof(Type))) \
               : "memory")
  if constexpr (sizeof(Loaded) == 8) {
    uint64_t bits = 0;
    JITOPS_DETAIL_LOAD("b64", "+l", bits);
    return bit_cast<Loaded>(bits);
  } else {
    uint32_t bits = 0;
    if constexpr (sizeof(Loaded) == 4) JITOPS_DETAIL_LOAD("b32", "+r", bits);
    if constexpr (sizeof(Loaded) == 2) JITOPS_DETAIL_LOAD("u16", "+r", bits);
    if constexpr (sizeof(Loaded) == 1) JITOPS_DETAIL_LOAD("u8", "+r", bits);
    return {{typename Loaded::Word(bits)}};
  }
#undef JITOPS_DETAIL_LOAD
#else
  const Loaded loaded = load<Width>(offset < end ? first + offset : anywhere);
  return offset < end ? loaded : Loaded{};
#endif
}

template <int Width, class Type>
JITOPS_DEVICE void store_before(Type* first, int offset, int end, Packed<Type, Width> packed) {
#if defined(JITOPS_CUDA)
#define JITOPS_DETAIL_STORE(type, constraint, bits)                                             \
  asm volatile(JITOPS_DETAIL_GUARDED("st.global." type " [a], %0")                              \
               :                                                                                \
               : constraint(bits), "l"(__cvta_generic_to_global(first)), "r"(offset), "r"(end), \
                 "n"(int(sizeof(Type)))                                                         \
               : "memory")
  if constexpr (sizeof packed == 8) JITOPS_DETAIL_STORE("b64", "l", bit_cast<uint64_t>(packed));
  if constexpr (sizeof packed == 4) JITOPS_DETAIL_STORE("b32", "r", packed.words[0]);
  if constexpr (sizeof packed == 2) JITOPS_DETAIL_STORE("b16", "h", packed.words[0]);
  if constexpr (sizeof packed == 1) JITOPS_DETAIL_STORE("b8", "h", uint16_t(packed.words[0]));
#undef JITOPS_DETAIL_STORE
#else
  if (offset < end) store(first + offset, packed);
#endif
}

}  // namespace jitops::detail

#undef JITOPS_DETAIL_GUARDED
