// CUDA's vector types, with its sizes and alignments, for the cpu archs.
#pragma once

// clang-format off
#define JITOPS_DETAIL_VECTORS(name, Type)                                                         \
  struct name##1 { Type x; };                                                                     \
  struct alignas(2 * sizeof(Type)) name##2 { Type x, y; };                                        \
  struct name##3 { Type x, y, z; };                                                               \
  struct alignas(sizeof(Type) < 4 ? 4 * sizeof(Type) : 16) name##4 { Type x, y, z, w; };          \
  template <class = void> name##1 make_##name##1(Type x) { return {x}; }                          \
  template <class = void> name##2 make_##name##2(Type x, Type y) { return {x, y}; }               \
  template <class = void> name##3 make_##name##3(Type x, Type y, Type z) { return {x, y, z}; }    \
  template <class = void> name##4 make_##name##4(Type x, Type y, Type z, Type w) { return {x, y, z, w}; }
// clang-format on
JITOPS_DETAIL_VECTORS(char, signed char)
JITOPS_DETAIL_VECTORS(uchar, unsigned char)
JITOPS_DETAIL_VECTORS(short, short)
JITOPS_DETAIL_VECTORS(ushort, unsigned short)
JITOPS_DETAIL_VECTORS(int, int)
JITOPS_DETAIL_VECTORS(uint, unsigned)
JITOPS_DETAIL_VECTORS(long, long)
JITOPS_DETAIL_VECTORS(ulong, unsigned long)
JITOPS_DETAIL_VECTORS(longlong, long long)
JITOPS_DETAIL_VECTORS(ulonglong, unsigned long long)
JITOPS_DETAIL_VECTORS(float, float)
JITOPS_DETAIL_VECTORS(double, double)
#undef JITOPS_DETAIL_VECTORS

struct dim3 {
  constexpr dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
  constexpr dim3(uint3 sizes) : x(sizes.x), y(sizes.y), z(sizes.z) {}
  constexpr operator uint3() const { return {x, y, z}; }

  unsigned x, y, z;
};
