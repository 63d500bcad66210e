// Element types, for host and device code.
#pragma once

#include <jitops/abi.h>

// Declared, not included: the vendors' headers cost more to compile than most kernels.
struct __half;
struct __nv_bfloat16;
struct __hip_bfloat16;

namespace jitops {

// Storage only, named as in torch. <jitops/gpu.h> converts them to and from float.
struct float16 {
  uint16_t bits;
};
struct bfloat16 {
  uint16_t bits;
};
struct float8_e4m3fn {
  uint8_t bits;
};
struct float8_e4m3fnuz {
  uint8_t bits;
};
struct float8_e5m2 {
  uint8_t bits;
};
struct float8_e8m0fnu {
  uint8_t bits;
};
using float32 = float;
using float64 = double;
using int8 = int8_t;
using int16 = int16_t;
using int32 = int32_t;
using int64 = int64_t;
using uint8 = uint8_t;

struct DType {
  // DLPack's DLDataTypeCode.
  enum Code : uint8_t {
    kInt = 0,
    kUInt = 1,
    kFloat = 2,
    kBfloat = 4,
    kComplex = 5,
    kBool = 6,
    kE4m3fn = 10,
    kE4m3fnuz = 11,
    kE5m2 = 12,
    kE5m2fnuz = 13,
    kE8m0fnu = 14,
  };
  uint8_t code;
  uint8_t bits;
  uint16_t lanes = 1;

  constexpr int bytes() const { return (bits * lanes + 7) / 8; }
  constexpr bool operator==(DType other) const {
    return code == other.code && bits == other.bits && lanes == other.lanes;
  }
  constexpr bool operator!=(DType other) const { return !(*this == other); }
};

// Specialise this to use a type of your own with Tensor::data<Type>().
template <class Type>
struct DTypeOf;
template <class Type>
struct DTypeOf<const Type> : DTypeOf<Type> {};

#define JITOPS_DTYPE(Type, code, bits)               \
  template <>                                        \
  struct DTypeOf<Type> {                             \
    static constexpr DType value{DType::code, bits}; \
  }
JITOPS_DTYPE(bool, kBool, 8);
JITOPS_DTYPE(int8_t, kInt, 8);
JITOPS_DTYPE(int16_t, kInt, 16);
JITOPS_DTYPE(int32_t, kInt, 32);
JITOPS_DTYPE(long, kInt, 64);
JITOPS_DTYPE(long long, kInt, 64);
JITOPS_DTYPE(uint8_t, kUInt, 8);
JITOPS_DTYPE(uint16_t, kUInt, 16);
JITOPS_DTYPE(uint32_t, kUInt, 32);
JITOPS_DTYPE(unsigned long, kUInt, 64);
JITOPS_DTYPE(unsigned long long, kUInt, 64);
JITOPS_DTYPE(float, kFloat, 32);
JITOPS_DTYPE(double, kFloat, 64);
JITOPS_DTYPE(float16, kFloat, 16);
JITOPS_DTYPE(::__half, kFloat, 16);
JITOPS_DTYPE(bfloat16, kBfloat, 16);
JITOPS_DTYPE(::__nv_bfloat16, kBfloat, 16);
JITOPS_DTYPE(::__hip_bfloat16, kBfloat, 16);
JITOPS_DTYPE(float8_e4m3fn, kE4m3fn, 8);
JITOPS_DTYPE(float8_e4m3fnuz, kE4m3fnuz, 8);
JITOPS_DTYPE(float8_e5m2, kE5m2, 8);
JITOPS_DTYPE(float8_e8m0fnu, kE8m0fnu, 8);
#undef JITOPS_DTYPE

template <class Type>
inline constexpr DType dtype_of = DTypeOf<Type>::value;

}  // namespace jitops
