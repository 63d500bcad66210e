// What __half and __nv_bfloat16 share on the cpu archs. Each operation is done wider, and rounded once.
#pragma once

#include <jitops/convert.h>
#include <jitops/cuda/cpu.h>

namespace jitops::simt {

// The float next to value + rest that has an odd last bit, unless one is exact. Rounding that to fewer bits
// gives what rounding the exact number would.
inline float round_to_odd(double value, double rest = 0) {
  const float nearest = value;
  const double error = value - nearest + rest;
  if (!(error < 0 || error > 0) || bit_cast<uint32_t>(nearest) & 1) return nearest;
  return nextafterf(nearest, error < 0 ? -INFINITY : INFINITY);
}

// For factors whose product a double holds exactly.
inline float multiply_add_to_odd(double a, double b, double c) {
  const double product = a * b, sum = product + c, of_c = sum - product;
  return round_to_odd(sum, (product - (sum - of_c)) + (c - of_c));
}

// clang-format off
// A name for one value, its name for a pair, and its result.
#define JITOPS_DETAIL_NARROW_UNARY(X)                                                              \
  X(__hneg, __hneg2, -x)       X(__habs, __habs2, fabs(x))     X(hrcp, h2rcp, 1 / x)               \
  X(hsqrt, h2sqrt, sqrt(x))    X(hrsqrt, h2rsqrt, 1 / sqrt(x))                                     \
  X(hexp, h2exp, exp(x))       X(hexp2, h2exp2, exp2(x))       X(hexp10, h2exp10, exp10(x))        \
  X(hlog, h2log, log(x))       X(hlog2, h2log2, log2(x))       X(hlog10, h2log10, log10(x))        \
  X(hsin, h2sin, sin(x))       X(hcos, h2cos, cos(x))          X(htanh, h2tanh, tanh(x))           \
  X(hceil, h2ceil, ceil(x))    X(hfloor, h2floor, floor(x))                                        \
  X(hrint, h2rint, rint(x))    X(htrunc, h2trunc, trunc(x))
#define JITOPS_DETAIL_NARROW_BINARY(X)                                                             \
  X(__hadd, __hadd2, x + y)    X(__hadd_rn, __hadd2_rn, x + y)                                     \
  X(__hsub, __hsub2, x - y)    X(__hsub_rn, __hsub2_rn, x - y)                                     \
  X(__hmul, __hmul2, x * y)    X(__hmul_rn, __hmul2_rn, x * y)                                     \
  X(__hdiv, __h2div, x / y)                                                                        \
  X(__hmax, __hmax2, y > x || x != x || (x == y && !signbit(y)) ? y : x)                           \
  X(__hmin, __hmin2, y < x || x != x || (x == y && signbit(y)) ? y : x)
// The same, with the name that tests both of a pair.
#define JITOPS_DETAIL_NARROW_TESTS(X)                                                              \
  X(__heq, __heq2, __hbeq2, x == y)    X(__hne, __hne2, __hbne2, x < y || x > y)                   \
  X(__hlt, __hlt2, __hblt2, x < y)     X(__hle, __hle2, __hble2, x <= y)                           \
  X(__hgt, __hgt2, __hbgt2, x > y)     X(__hge, __hge2, __hbge2, x >= y)
// clang-format on

// As friends, functions are compiled only if called, and yet convert their other arguments.
template <class Self>
struct NarrowOperators {
  friend Self operator+(Self a) { return a; }
  friend Self& operator+=(Self& a, Self b) { return a = a + b; }
  friend Self& operator-=(Self& a, Self b) { return a = a - b; }
  friend Self& operator*=(Self& a, Self b) { return a = a * b; }
  friend Self& operator/=(Self& a, Self b) { return a = a / b; }
};

template <class Self, class Storage>
struct Narrow : NarrowOperators<Self> {
  Narrow() = default;
  template <class Type, class = typename Number<Type>::type>
  Narrow(Type number) : stored_(from_float<Storage>(round_to_odd(number))) {}
  operator float() const { return to_float(stored_); }

  // `direction` is -1 for down, 0 for towards zero and 1 for up.
  static Self directed(float x, int direction) {
    const Self nearest = x;
    const bool grew = fabsf(nearest) > fabsf(x), shrank = fabsf(nearest) < fabsf(x);
    const bool outwards = direction == (x < 0 ? -1 : 1);
    return same_bits<Self>(uint16_t(same_bits<uint16_t>(nearest) + (outwards ? shrank : -grew)));
  }

#define JITOPS_DETAIL_ONE(name, pair, result) \
  friend Self name(Self a) {                  \
    const double x = a;                       \
    return result;                            \
  }
  JITOPS_DETAIL_NARROW_UNARY(JITOPS_DETAIL_ONE)
#undef JITOPS_DETAIL_ONE
#define JITOPS_DETAIL_ONE(name, pair, result) \
  friend Self name(Self a, Self b) {          \
    const float x = a, y = b;                 \
    return result;                            \
  }
  JITOPS_DETAIL_NARROW_BINARY(JITOPS_DETAIL_ONE)
#undef JITOPS_DETAIL_ONE
#define JITOPS_DETAIL_ONE(name, pair, both, result) \
  friend bool name(Self a, Self b) {                \
    const float x = a, y = b;                       \
    return result;                                  \
  }
  JITOPS_DETAIL_NARROW_TESTS(JITOPS_DETAIL_ONE)
#undef JITOPS_DETAIL_ONE

  friend Self __hfma(Self a, Self b, Self c) { return multiply_add_to_odd(a, b, c); }
  friend bool __hisnan(Self a) { return isnan(float(a)); }
  friend int __hisinf(Self a) { return !isinf(float(a)) ? 0 : float(a) < 0 ? -1 : 1; }

  friend Self& operator++(Self& a) { return a += 1; }
  friend Self& operator--(Self& a) { return a -= 1; }
  friend Self operator++(Self& a, int) {
    const Self old = a;
    return ++a, old;
  }
  friend Self operator--(Self& a, int) {
    const Self old = a;
    return --a, old;
  }
  friend Self operator-(Self a) { return __hneg(a); }
  friend Self operator+(Self a, Self b) { return __hadd(a, b); }
  friend Self operator-(Self a, Self b) { return __hsub(a, b); }
  friend Self operator*(Self a, Self b) { return __hmul(a, b); }
  friend Self operator/(Self a, Self b) { return __hdiv(a, b); }
  friend bool operator==(Self a, Self b) { return __heq(a, b); }
  friend bool operator!=(Self a, Self b) { return !__heq(a, b); }
  friend bool operator<(Self a, Self b) { return __hlt(a, b); }
  friend bool operator<=(Self a, Self b) { return __hle(a, b); }
  friend bool operator>(Self a, Self b) { return __hgt(a, b); }
  friend bool operator>=(Self a, Self b) { return __hge(a, b); }

 private:
  Storage stored_;
};

template <class Self, class One>
struct alignas(4) NarrowPair : NarrowOperators<Self> {
  NarrowPair() = default;
  NarrowPair(One x, One y) : x(x), y(y) {}

#define JITOPS_DETAIL_PAIR(one, name, result) \
  friend Self name(Self a) { return {one(a.x), one(a.y)}; }
  JITOPS_DETAIL_NARROW_UNARY(JITOPS_DETAIL_PAIR)
#undef JITOPS_DETAIL_PAIR
#define JITOPS_DETAIL_PAIR(one, name, result) \
  friend Self name(Self a, Self b) { return {one(a.x, b.x), one(a.y, b.y)}; }
  JITOPS_DETAIL_NARROW_BINARY(JITOPS_DETAIL_PAIR)
#undef JITOPS_DETAIL_PAIR
#define JITOPS_DETAIL_PAIR(one, name, both, result)                           \
  friend Self name(Self a, Self b) { return {one(a.x, b.x), one(a.y, b.y)}; } \
  friend bool both(Self a, Self b) { return one(a.x, b.x) && one(a.y, b.y); }
  JITOPS_DETAIL_NARROW_TESTS(JITOPS_DETAIL_PAIR)
#undef JITOPS_DETAIL_PAIR

  friend Self __hfma2(Self a, Self b, Self c) { return {__hfma(a.x, b.x, c.x), __hfma(a.y, b.y, c.y)}; }
  friend float __low2float(Self a) { return a.x; }
  friend float __high2float(Self a) { return a.y; }
  friend Self __lowhigh2highlow(Self a) { return {a.y, a.x}; }

  friend Self operator-(Self a) { return __hneg2(a); }
  friend Self operator+(Self a, Self b) { return __hadd2(a, b); }
  friend Self operator-(Self a, Self b) { return __hsub2(a, b); }
  friend Self operator*(Self a, Self b) { return __hmul2(a, b); }
  friend Self operator/(Self a, Self b) { return __h2div(a, b); }
  friend bool operator==(Self a, Self b) { return __hbeq2(a, b); }
  friend bool operator!=(Self a, Self b) { return a.x != b.x && a.y != b.y; }

  One x, y;
};

#undef JITOPS_DETAIL_NARROW_UNARY
#undef JITOPS_DETAIL_NARROW_BINARY
#undef JITOPS_DETAIL_NARROW_TESTS

}  // namespace jitops::simt

// The types One and Pair, and the functions that have `name`, which is half or bfloat16, in theirs.
// clang-format off
#define JITOPS_DETAIL_NARROW_FLOAT(name, One, Pair, Storage)                                             \
  struct One : jitops::simt::Narrow<One, Storage> { using Narrow::Narrow; };                             \
  struct Pair : jitops::simt::NarrowPair<Pair, One> { using NarrowPair::NarrowPair; };                   \
  JITOPS_DETAIL_LAZY float __##name##2float(One a) { return a; }                                         \
  JITOPS_DETAIL_LAZY One __float2##name(float x) { return x; }                                           \
  JITOPS_DETAIL_LAZY One __float2##name##_rn(float x) { return x; }                                      \
  JITOPS_DETAIL_LAZY One __float2##name##_rd(float x) { return One::directed(x, -1); }                   \
  JITOPS_DETAIL_LAZY One __float2##name##_rz(float x) { return One::directed(x, 0); }                    \
  JITOPS_DETAIL_LAZY One __float2##name##_ru(float x) { return One::directed(x, 1); }                    \
  JITOPS_DETAIL_LAZY One __double2##name(double x) { return x; }                                         \
  JITOPS_DETAIL_LAZY One __int2##name##_rn(int x) { return x; }                                          \
  JITOPS_DETAIL_LAZY One __uint2##name##_rn(unsigned x) { return x; }                                    \
  JITOPS_DETAIL_TO_INTEGER(__##name##2int, int, One, float)                                              \
  JITOPS_DETAIL_LAZY short __##name##_as_short(One a) { return jitops::bit_cast<short>(a); }             \
  JITOPS_DETAIL_LAZY uint16_t __##name##_as_ushort(One a) { return jitops::bit_cast<uint16_t>(a); }      \
  JITOPS_DETAIL_LAZY One __short_as_##name(short bits) { return jitops::bit_cast<One>(bits); }           \
  JITOPS_DETAIL_LAZY One __ushort_as_##name(uint16_t bits) { return jitops::bit_cast<One>(bits); }       \
  JITOPS_DETAIL_LAZY Pair make_##name##2(One x, One y) { return {x, y}; }                                \
  JITOPS_DETAIL_LAZY Pair __halves2##name##2(One x, One y) { return {x, y}; }                            \
  JITOPS_DETAIL_LAZY Pair __##name##2##name##2(One a) { return {a, a}; }                                 \
  JITOPS_DETAIL_LAZY Pair __float2##name##2_rn(float x) { return {x, x}; }                               \
  JITOPS_DETAIL_LAZY Pair __floats2##name##2_rn(float x, float y) { return {x, y}; }                     \
  JITOPS_DETAIL_LAZY Pair __float22##name##2_rn(float2 a) { return {a.x, a.y}; }                         \
  JITOPS_DETAIL_LAZY float2 __##name##22float2(Pair a) { return {a.x, a.y}; }                            \
  JITOPS_DETAIL_LAZY One __low2##name(Pair a) { return a.x; }                                            \
  JITOPS_DETAIL_LAZY One __high2##name(Pair a) { return a.y; }                                           \
  JITOPS_DETAIL_LAZY Pair __low2##name##2(Pair a) { return {a.x, a.x}; }                                 \
  JITOPS_DETAIL_LAZY Pair __high2##name##2(Pair a) { return {a.y, a.y}; }                                \
  JITOPS_DETAIL_LAZY Pair __lows2##name##2(Pair a, Pair b) { return {a.x, b.x}; }                        \
  JITOPS_DETAIL_LAZY Pair __highs2##name##2(Pair a, Pair b) { return {a.y, b.y}; }                       \
  inline One atomicAdd(One* address, One value) { return atomicAdd<One, One>(address, value); }
// clang-format on
