// Conversions between float and the storage types. Narrowing rounds to nearest even; int8 and e4m3 saturate.
// e5m2 overflows to infinity and e8m0 to NaN, as in torch.
#pragma once

#include <jitops/detail/minifloat.h>
#include <jitops/vector.h>

// sm_89 has the fp8 conversions only from PTX 8.1, which came with CUDA 12.1.
#define JITOPS_DETAIL_PTX_FP8 \
  (JITOPS_SM >= 90 || (JITOPS_SM == 89 && __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1201))

namespace jitops {

JITOPS_DEVICE float to_float(float x) { return x; }
JITOPS_DEVICE float to_float(int8 x) { return x; }
JITOPS_DEVICE float to_float(bfloat16 x) { return bit_cast<float>(uint32_t(x.bits) << 16); }

JITOPS_DEVICE float to_float(float16 x) {
#if defined(JITOPS_CUDA)
  float wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(x.bits));
  return wide;
#elif defined(JITOPS_HIP)
  return bit_cast<_Float16>(x);
#else
  uint32_t code = x.bits & 0x7fff;
  float magnitude = code > 0x7c00 ? NAN : code == 0x7c00 ? INFINITY : detail::Minifloat<10, 15>::decode(code);
  return x.bits >> 15 ? -magnitude : magnitude;
#endif
}

JITOPS_DEVICE float to_float(float8_e4m3fn x) {
#if defined(__gfx950__)
  return __builtin_amdgcn_cvt_f32_fp8(x.bits, 0);
#else
  float magnitude = (x.bits & 0x7f) == 0x7f ? NAN : detail::Minifloat<3, 7>::decode(x.bits & 0x7f);
  return x.bits >> 7 ? -magnitude : magnitude;
#endif
}

JITOPS_DEVICE float to_float(float8_e4m3fnuz x) {
#if defined(__gfx942__)
  return __builtin_amdgcn_cvt_f32_fp8(x.bits, 0);
#else
  float magnitude = x.bits == 0x80 ? NAN : detail::Minifloat<3, 8>::decode(x.bits & 0x7f);
  return x.bits >> 7 ? -magnitude : magnitude;
#endif
}

// It is the upper half of a float16.
JITOPS_DEVICE float to_float(float8_e5m2 x) { return to_float(float16{uint16_t(x.bits << 8)}); }

// It is a float's exponent, but code 0 is the subnormal 2^-127 and code 255 a NaN.
JITOPS_DEVICE float to_float(float8_e8m0fnu x) {
  return bit_cast<float>(uint32_t(x.bits) << 23 | (x.bits == 0 || x.bits == 0xff ? 1u << 22 : 0));
}

namespace detail {

template <class Type, int Width>
JITOPS_DEVICE float widen(Packed<Type, Width> narrow, int i) {
  return to_float(narrow[i]);
}

// One instruction for either half of a word.
template <int Width>
JITOPS_DEVICE float widen(Packed<bfloat16, Width> narrow, int i) {
  uint32_t word = narrow.words[i / 2];
  return bit_cast<float>(i % 2 ? word & 0xffff0000 : word << 16);
}

#if JITOPS_DETAIL_PTX_FP8
// Neighbours share the conversion.
template <int Width>
JITOPS_DEVICE float widen(Packed<float8_e4m3fn, Width> narrow, int i) {
  Packed<float16, 2> pair;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;"
      : "=r"(pair.words[0])
      : "h"(uint16_t(narrow.words[i / 4] >> i % 4 / 2 * 16)));
  return to_float(pair[i % 2]);
}
#endif

template <class Type>
JITOPS_DEVICE Packed<Type, 2> pack(Type a, Type b) {
  return bit_cast<Packed<Type, 2>>(Vector<Type, 2>{a, b});
}

// Narrows two floats at once, as the hardware's instructions do.
template <class Type>
JITOPS_DEVICE Packed<Type, 2> narrow_pair(float a, float b);

template <>
JITOPS_DEVICE Packed<float, 2> narrow_pair(float a, float b) {
  return pack(a, b);
}

template <>
JITOPS_DEVICE Packed<bfloat16, 2> narrow_pair(float a, float b) {
#if JITOPS_SM >= 80
  uint32_t pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(b), "f"(a));
  return bit_cast<Packed<bfloat16, 2>>(pair);
#elif defined(__gfx950__)
  using Wide = float __attribute__((ext_vector_type(2)));
  using Narrow = __bf16 __attribute__((ext_vector_type(2)));
  return bit_cast<Packed<bfloat16, 2>>(__builtin_convertvector(Wide{a, b}, Narrow));
#else
  auto narrow = [](float x) {
    uint32_t bits = bit_cast<uint32_t>(x);
    return bfloat16{uint16_t(x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16)};
  };
  return pack(narrow(a), narrow(b));
#endif
}

template <>
JITOPS_DEVICE Packed<float16, 2> narrow_pair(float a, float b) {
#if JITOPS_SM >= 80
  uint32_t pair;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(b), "f"(a));
  return bit_cast<Packed<float16, 2>>(pair);
#elif defined(JITOPS_HIP)
  return pack(bit_cast<float16>(_Float16(a)), bit_cast<float16>(_Float16(b)));
#else
  auto narrow = [](float x) {
    uint32_t code = x != x ? 0x7fff : Minifloat<10, 15>::encode(fminf(fabsf(x), 65536));
    return float16{uint16_t(code | (bit_cast<uint32_t>(x) >> 31 << 15))};
  };
  return pack(narrow(a), narrow(b));
#endif
}

// Keeps a NaN, which fminf and fmaxf would replace.
JITOPS_DEVICE float saturate(float x, float limit) { return fabsf(x) > limit ? copysignf(limit, x) : x; }

#if defined(__gfx942__) || defined(__gfx950__)
// The instruction gives the arch's own fp8: e4m3fnuz on gfx942, e4m3fn on gfx950.
template <class Type>
JITOPS_DEVICE Packed<Type, 2> native_fp8_pair(float a, float b, float limit) {
  uint16_t pair = __builtin_amdgcn_cvt_pk_fp8_f32(saturate(a, limit), saturate(b, limit), 0, false);
  return bit_cast<Packed<Type, 2>>(pair);
}
#endif

template <>
JITOPS_DEVICE Packed<float8_e4m3fn, 2> narrow_pair(float a, float b) {
#if JITOPS_DETAIL_PTX_FP8
  uint16_t pair;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(b), "f"(a));
  return bit_cast<Packed<float8_e4m3fn, 2>>(pair);
#elif defined(__gfx950__)
  return native_fp8_pair<float8_e4m3fn>(a, b, 448);
#elif defined(__gfx942__)
  // A magnitude has the code that half of it has in e4m3fnuz, and a NaN that of 240.
  auto halved = [](float x) { return x != x ? 240 : fminf(fabsf(x), 448) / 2; };
  const uint32_t signs = (bit_cast<uint32_t>(a) >> 24 & 0x80) | (bit_cast<uint32_t>(b) >> 16 & 0x8000);
  return {{uint16_t(__builtin_amdgcn_cvt_pk_fp8_f32(halved(a), halved(b), 0, false) | signs)}};
#else
  auto narrow = [](float x) {
    uint32_t code = x != x ? 0x7f : Minifloat<3, 7>::encode(fminf(fabsf(x), 448));
    return float8_e4m3fn{uint8_t(code | (bit_cast<uint32_t>(x) >> 31 << 7))};
  };
  return pack(narrow(a), narrow(b));
#endif
}

template <>
JITOPS_DEVICE Packed<float8_e4m3fnuz, 2> narrow_pair(float a, float b) {
#if defined(__gfx942__)
  return native_fp8_pair<float8_e4m3fnuz>(a, b, 240);
#else
  auto narrow = [](float x) {
    uint32_t code = Minifloat<3, 8>::encode(fminf(fabsf(x), 240));
    // 0x80 is this format's NaN, so a zero has no sign.
    return float8_e4m3fnuz{uint8_t(x != x ? 0x80 : code && x < 0 ? code | 0x80 : code)};
  };
  return pack(narrow(a), narrow(b));
#endif
}

// In software everywhere: NVIDIA's instruction can only saturate.
template <>
JITOPS_DEVICE Packed<float8_e5m2, 2> narrow_pair(float a, float b) {
  auto narrow = [](float x) {
    uint32_t code = x != x ? 0x7f : Minifloat<2, 15>::encode(fminf(fabsf(x), 65536));
    return float8_e5m2{uint8_t(code | (bit_cast<uint32_t>(x) >> 31 << 7))};
  };
  return pack(narrow(a), narrow(b));
}

// As in torch, the sign is dropped and a tie goes up, except that 2^-127 itself stays.
template <>
JITOPS_DEVICE Packed<float8_e8m0fnu, 2> narrow_pair(float a, float b) {
  auto narrow = [](float x) {
    constexpr uint32_t kHalf = 1u << 22;
    uint32_t bits = bit_cast<uint32_t>(x) & 0x7fffffff;
    return float8_e8m0fnu{uint8_t(bits >> 23 == 0xff ? 0xff : bits == kHalf ? 0 : (bits + kHalf) >> 23)};
  };
  return pack(narrow(a), narrow(b));
}

// A NaN becomes 0.
template <>
JITOPS_DEVICE Packed<int8, 2> narrow_pair(float a, float b) {
  auto narrow = [](float x) {
#if defined(JITOPS_CUDA)
    int code;
    asm("cvt.rni.sat.s8.f32 %0, %1;" : "=r"(code) : "f"(x));
    return int8(code);
#else
    return int8(x != x ? 0 : rintf(fminf(fmaxf(x, -128), 127)));
#endif
  };
  return pack(narrow(a), narrow(b));
}

}  // namespace detail

template <class Type>
JITOPS_DEVICE Type from_float(float x) {
  return detail::narrow_pair<Type>(x, 0)[0];
}

template <class Type, int Width>
JITOPS_DEVICE Vector<float, Width> to_float(Packed<Type, Width> narrow) {
  Vector<float, Width> wide;
  JITOPS_UNROLL
  for (int i = 0; i < Width; ++i) wide[i] = detail::widen(narrow, i);
  return wide;
}

template <class Type, int Width>
JITOPS_DEVICE Packed<Type, Width> from_float(Vector<float, Width> wide) {
  if constexpr (Width == 1) {
    return bit_cast<Packed<Type, 1>>(from_float<Type>(wide[0]));
  } else {
    Vector<Packed<Type, 2>, Width / 2> pairs;
    JITOPS_UNROLL
    for (int i = 0; i < Width / 2; ++i) pairs[i] = detail::narrow_pair<Type>(wide[2 * i], wide[2 * i + 1]);
    return bit_cast<Packed<Type, Width>>(pairs);
  }
}

// The nearest value that Type can hold, of a float or a vector of floats.
template <class Type, class Wide>
JITOPS_DEVICE Wide round_to(Wide wide) {
  return to_float(from_float<Type>(wide));
}

}  // namespace jitops
