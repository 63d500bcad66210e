// Several elements moved as one access of up to 16 bytes.
#pragma once

#include <jitops/device.h>

namespace jitops {

// How many elements fill the widest access.
template <class Type>
inline constexpr int kVectorWidth = 16 / sizeof(Type);

// Values to compute with, a register each.
template <class Type, int Width>
struct Vector {
  Type elements[Width];

  JITOPS_DEVICE Type& operator[](int i) { return elements[i]; }
  JITOPS_DEVICE const Type& operator[](int i) const { return elements[i]; }
};

namespace detail {

template <int Bytes>
struct Word {
  using type = uint32_t;
};
template <>
struct Word<2> {
  using type = uint16_t;
};
template <>
struct Word<1> {
  using type = uint8_t;
};

}  // namespace detail

// Elements of up to 4 bytes as they lie in memory; Width is a power of two. They are kept as whole words,
// or the compiler would unpack each load as it arrives, and stall before it issues the next.
template <class Type, int Width = kVectorWidth<Type>>
struct alignas(sizeof(Type) * Width < 16 ? sizeof(Type) * Width : 16) Packed {
  using Word = typename detail::Word<sizeof(Type) * Width>::type;
  using Bits = typename detail::Word<sizeof(Type)>::type;
  static constexpr int kPerWord = sizeof(Word) / sizeof(Type);

  Word words[Width / kPerWord];

  JITOPS_DEVICE Type operator[](int i) const {
    return bit_cast<Type>(Bits(words[i / kPerWord] >> (i % kPerWord * 8 * sizeof(Type))));
  }
};

// `address` must be aligned as Packed<Type, Width> is.
template <int Width, class Type>
JITOPS_DEVICE Packed<Type, Width> load(const Type* address) {
  return *reinterpret_cast<const Packed<Type, Width>*>(address);
}

template <class Type, int Width>
JITOPS_DEVICE void store(Type* address, Packed<Type, Width> packed) {
  *reinterpret_cast<Packed<Type, Width>*>(address) = packed;
}

}  // namespace jitops
