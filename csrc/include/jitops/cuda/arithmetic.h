// CUDA's maths, integer and conversion intrinsics, for the cpu archs. The fast forms are <math.h>'s here.
#pragma once

#include <math.h>
#include <stdint.h>

namespace jitops::simt {

template <class To, class From>
To same_bits(From from) {
  To to;
  __builtin_memcpy(&to, &from, sizeof to);
  return to;
}

// As PTX's cvt: it saturates, and a NaN becomes 0, or only the top bit if either type has 64 bits.
template <class Integer, class Real>
Integer to_integer(Real whole) {
  constexpr Integer kTop = Integer(1ull << (8 * sizeof(Integer) - 1));
  constexpr Integer kLeast = kTop < 0 ? kTop : 0, kMost = Integer(~kLeast);
  if (whole != whole) return sizeof(Integer) == 8 || sizeof(Real) == 8 ? kTop : 0;
  return whole <= Real(kLeast) ? kLeast : whole >= Real(kMost) ? kMost : Integer(whole);
}

template <class Bits>
Bits reversed(Bits bits) {
  Bits result = 0;
  for (unsigned i = 0; i < 8 * sizeof bits; ++i) result = result << 1 | (bits >> i & 1);
  return result;
}

inline constexpr double kPi = 3.14159265358979323846;

// Reduced first, so that whole numbers give exactly 0.
template <class Real>
Real sine_of_half_turns(Real x) {
  Real rest = remainder(x, 2);
  return sin(kPi * (fabs(rest) > 0.5 ? copysign(1, rest) - rest : rest));
}

template <class Type>
inline constexpr bool kIsClass = __is_class(Type);

// Declares `type` for a built-in number.
template <class Type, bool = kIsClass<Type>, class = decltype(Type() * Type())>
struct Number {};
template <class Type>
struct Number<Type, false> {
  using type = Type;
};

}  // namespace jitops::simt

// Of floats, these ignore a NaN. Two types make them less special than std::min, which thus wins.
template <class Left, class Right>
constexpr auto min(Left a, Right b) -> typename jitops::simt::Number<decltype(a + b)>::type {
  decltype(a + b) x = a, y = b;
  return y < x || x != x ? y : x;
}
template <class Left, class Right>
constexpr auto max(Left a, Right b) -> typename jitops::simt::Number<decltype(a + b)>::type {
  decltype(a + b) x = a, y = b;
  return y > x || x != x ? y : x;
}

// glibc declares these names and defines none of them, so a template would never be chosen.
extern "C" {
inline float __expf(float x) noexcept { return expf(x); }
inline float __exp10f(float x) noexcept { return exp10f(x); }
inline float __logf(float x) noexcept { return logf(x); }
inline float __log2f(float x) noexcept { return log2f(x); }
inline float __log10f(float x) noexcept { return log10f(x); }
inline float __sinf(float x) noexcept { return sinf(x); }
inline float __cosf(float x) noexcept { return cosf(x); }
inline float __tanf(float x) noexcept { return tanf(x); }
inline float __powf(float x, float y) noexcept { return powf(x, y); }
inline void __sincosf(float x, float* sine, float* cosine) noexcept { sincosf(x, sine, cosine); }
}

// clang-format off
#define JITOPS_DETAIL_LAZY template <class = void>

JITOPS_DETAIL_LAZY float rsqrtf(float x) { return 1 / sqrt(double(x)); }
JITOPS_DETAIL_LAZY float rsqrt(float x) { return rsqrtf(x); }
JITOPS_DETAIL_LAZY double rsqrt(double x) { return 1 / sqrt(x); }
JITOPS_DETAIL_LAZY float rcbrtf(float x) { return 1 / cbrt(double(x)); }
JITOPS_DETAIL_LAZY float normcdff(float x) { return erfc(-x / sqrt(2.0)) / 2; }
JITOPS_DETAIL_LAZY float sinpif(float x) { return jitops::simt::sine_of_half_turns<double>(x); }
JITOPS_DETAIL_LAZY float cospif(float x) { return jitops::simt::sine_of_half_turns(0.5 - fabs(remainderf(x, 2))); }
JITOPS_DETAIL_LAZY void sincospif(float x, float* sine, float* cosine) { *sine = sinpif(x), *cosine = cospif(x); }
JITOPS_DETAIL_LAZY float fdividef(float a, float b) { return a / b; }
JITOPS_DETAIL_LAZY float __fdividef(float a, float b) { return a / b; }
JITOPS_DETAIL_LAZY float __saturatef(float x) { return x > 1 ? 1 : x > 0 ? x : 0; }
JITOPS_DETAIL_LAZY float __frsqrt_rn(float x) { return rsqrtf(x); }
JITOPS_DETAIL_LAZY float __fmaf_rn(float a, float b, float c) { return fmaf(a, b, c); }
JITOPS_DETAIL_LAZY double __fma_rn(double a, double b, double c) { return fma(a, b, c); }

#define JITOPS_DETAIL_REAL(Real, letter)                                               \
  JITOPS_DETAIL_LAZY Real __##letter##add_rn(Real a, Real b) { return a + b; }         \
  JITOPS_DETAIL_LAZY Real __##letter##sub_rn(Real a, Real b) { return a - b; }         \
  JITOPS_DETAIL_LAZY Real __##letter##mul_rn(Real a, Real b) { return a * b; }         \
  JITOPS_DETAIL_LAZY Real __##letter##div_rn(Real a, Real b) { return a / b; }         \
  JITOPS_DETAIL_LAZY Real __##letter##rcp_rn(Real x) { return 1 / x; }                 \
  JITOPS_DETAIL_LAZY Real __##letter##sqrt_rn(Real x) { return sqrt(x); }
JITOPS_DETAIL_REAL(float, f)
JITOPS_DETAIL_REAL(double, d)
#undef JITOPS_DETAIL_REAL

// The four roundings of From, which is `Real` or converts to it exactly. narrow_float.h uses this too.
#define JITOPS_DETAIL_TO_INTEGER(name, Integer, From, Real)                                                    \
  JITOPS_DETAIL_LAZY Integer name##_rn(From x) { return jitops::simt::to_integer<Integer, Real>(rint(Real(x))); }  \
  JITOPS_DETAIL_LAZY Integer name##_rz(From x) { return jitops::simt::to_integer<Integer, Real>(Real(x)); }        \
  JITOPS_DETAIL_LAZY Integer name##_ru(From x) { return jitops::simt::to_integer<Integer, Real>(ceil(Real(x))); }  \
  JITOPS_DETAIL_LAZY Integer name##_rd(From x) { return jitops::simt::to_integer<Integer, Real>(floor(Real(x))); }
#define JITOPS_DETAIL_INTEGER(name, Integer)                                \
  JITOPS_DETAIL_TO_INTEGER(__float2##name, Integer, float, float)           \
  JITOPS_DETAIL_TO_INTEGER(__double2##name, Integer, double, double)        \
  JITOPS_DETAIL_LAZY float __##name##2float_rn(Integer x) { return x; }     \
  JITOPS_DETAIL_LAZY double __##name##2double_rn(Integer x) { return x; }
JITOPS_DETAIL_INTEGER(int, int)
JITOPS_DETAIL_INTEGER(uint, unsigned)
JITOPS_DETAIL_INTEGER(ll, long long)
JITOPS_DETAIL_INTEGER(ull, unsigned long long)
#undef JITOPS_DETAIL_INTEGER
JITOPS_DETAIL_LAZY float __double2float_rn(double x) { return x; }

JITOPS_DETAIL_LAZY int __float_as_int(float x) { return jitops::simt::same_bits<int>(x); }
JITOPS_DETAIL_LAZY unsigned __float_as_uint(float x) { return jitops::simt::same_bits<unsigned>(x); }
JITOPS_DETAIL_LAZY float __int_as_float(int x) { return jitops::simt::same_bits<float>(x); }
JITOPS_DETAIL_LAZY float __uint_as_float(unsigned x) { return jitops::simt::same_bits<float>(x); }
JITOPS_DETAIL_LAZY long long __double_as_longlong(double x) { return jitops::simt::same_bits<long long>(x); }
JITOPS_DETAIL_LAZY double __longlong_as_double(long long x) { return jitops::simt::same_bits<double>(x); }
JITOPS_DETAIL_LAZY int __double2hiint(double x) { return __double_as_longlong(x) >> 32; }
JITOPS_DETAIL_LAZY int __double2loint(double x) { return __double_as_longlong(x); }
JITOPS_DETAIL_LAZY double __hiloint2double(int high, int low) { return __longlong_as_double(uint64_t(high) << 32 | unsigned(low)); }

JITOPS_DETAIL_LAZY int __popc(unsigned x) { return __builtin_popcount(x); }
JITOPS_DETAIL_LAZY int __popcll(unsigned long long x) { return __builtin_popcountll(x); }
JITOPS_DETAIL_LAZY int __clz(int x) { return x ? __builtin_clz(x) : 32; }
JITOPS_DETAIL_LAZY int __clzll(long long x) { return x ? __builtin_clzll(x) : 64; }
JITOPS_DETAIL_LAZY int __ffs(int x) { return __builtin_ffs(x); }
JITOPS_DETAIL_LAZY int __ffsll(long long x) { return __builtin_ffsll(x); }
JITOPS_DETAIL_LAZY unsigned __brev(unsigned x) { return jitops::simt::reversed(x); }
JITOPS_DETAIL_LAZY unsigned long long __brevll(unsigned long long x) { return jitops::simt::reversed(x); }
JITOPS_DETAIL_LAZY int __mulhi(int a, int b) { return int64_t(a) * b >> 32; }
JITOPS_DETAIL_LAZY unsigned __umulhi(unsigned a, unsigned b) { return uint64_t(a) * b >> 32; }
JITOPS_DETAIL_LAZY long long __mul64hi(long long a, long long b) { return __int128_t(a) * b >> 64; }
JITOPS_DETAIL_LAZY unsigned long long __umul64hi(unsigned long long a, unsigned long long b) { return __uint128_t(a) * b >> 64; }
JITOPS_DETAIL_LAZY int __mul24(int a, int b) { return int64_t(int(unsigned(a) << 8) >> 8) * (int(unsigned(b) << 8) >> 8); }
JITOPS_DETAIL_LAZY unsigned __umul24(unsigned a, unsigned b) { return (a & 0xffffff) * (b & 0xffffff); }
JITOPS_DETAIL_LAZY unsigned __sad(int a, int b, unsigned c) { return c + (a < b ? unsigned(b) - a : unsigned(a) - b); }
JITOPS_DETAIL_LAZY unsigned __usad(unsigned a, unsigned b, unsigned c) { return c + (a < b ? b - a : a - b); }
// clang-format on

template <class = void>
unsigned __funnelshift_l(unsigned low, unsigned high, unsigned shift) {
  return (uint64_t(high) << 32 | low) << shift % 32 >> 32;
}
template <class = void>
unsigned __funnelshift_r(unsigned low, unsigned high, unsigned shift) {
  return (uint64_t(high) << 32 | low) >> shift % 32;
}
template <class = void>
unsigned __byte_perm(unsigned low, unsigned high, unsigned selector) {
  unsigned result = 0;
  for (int i = 0; i < 4; ++i)
    result |= ((uint64_t(high) << 32 | low) >> (selector >> 4 * i & 7) * 8 & 0xff) << 8 * i;
  return result;
}
