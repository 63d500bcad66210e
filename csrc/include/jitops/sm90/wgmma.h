// The wgmma instruction for each width, behind multiply.h. Inline assembly must spell out every register.
#pragma once

#include <jitops/sm90/tiles.h>

namespace jitops::sm90::detail {

// clang-format off
#define JITOPS_NAMES_32 \
  "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15"
#define JITOPS_NAMES_64 JITOPS_NAMES_32 \
  ",%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31"
#define JITOPS_NAMES_96 JITOPS_NAMES_64 \
  ",%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47"
#define JITOPS_NAMES_128 JITOPS_NAMES_96 \
  ",%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"
#define JITOPS_NAMES_192 JITOPS_NAMES_128 \
  ",%64,%65,%66,%67,%68,%69,%70,%71,%72,%73,%74,%75,%76,%77,%78,%79" \
  ",%80,%81,%82,%83,%84,%85,%86,%87,%88,%89,%90,%91,%92,%93,%94,%95"
#define JITOPS_NAMES_256 JITOPS_NAMES_192 \
  ",%96,%97,%98,%99,%100,%101,%102,%103,%104,%105,%106,%107,%108,%109,%110,%111" \
  ",%112,%113,%114,%115,%116,%117,%118,%119,%120,%121,%122,%123,%124,%125,%126,%127"
#define JITOPS_EIGHT(i) \
  "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3]), \
  "+f"(d[i + 4]), "+f"(d[i + 5]), "+f"(d[i + 6]), "+f"(d[i + 7])
#define JITOPS_SUMS_32 JITOPS_EIGHT(0), JITOPS_EIGHT(8)
#define JITOPS_SUMS_64 JITOPS_SUMS_32, JITOPS_EIGHT(16), JITOPS_EIGHT(24)
#define JITOPS_SUMS_96 JITOPS_SUMS_64, JITOPS_EIGHT(32), JITOPS_EIGHT(40)
#define JITOPS_SUMS_128 JITOPS_SUMS_96, JITOPS_EIGHT(48), JITOPS_EIGHT(56)
#define JITOPS_SUMS_192 JITOPS_SUMS_128, JITOPS_EIGHT(64), JITOPS_EIGHT(72), JITOPS_EIGHT(80), JITOPS_EIGHT(88)
#define JITOPS_SUMS_256 JITOPS_SUMS_192, JITOPS_EIGHT(96), JITOPS_EIGHT(104), JITOPS_EIGHT(112), JITOPS_EIGHT(120)

// The operands after the sums are numbered `keep`, `b`, `b_across`, and then A's.
#define JITOPS_WGMMA(N, type, keep, a, b, flags, ...)                                                     \
  asm volatile("{.reg .pred p; setp.ne.b32 p, %" #keep ", 0; wgmma.mma_async.sync.aligned.m64n" #N        \
               "k16.f32." type "." type " {" JITOPS_NAMES_##N "}, " a ", %" #b ", p, 1, 1, " flags ";}"   \
               : JITOPS_SUMS_##N : "r"(int(accumulate)), "l"(right), "n"(int(RightAcross)), __VA_ARGS__)
#define JITOPS_EITHER_TYPE(N, ...)                                                                        \
  if constexpr (dtype_of<Element> == dtype_of<bfloat16>)                                                  \
    JITOPS_WGMMA(N, "bf16", __VA_ARGS__);                                                                 \
  else                                                                                                    \
    JITOPS_WGMMA(N, "f16", __VA_ARGS__)
#define JITOPS_WIDTH(N, keep, b, b_across, a0, a1, a2, a3)                                                \
  template <class Element, bool LeftAcross, bool RightAcross>                                             \
  JITOPS_DEVICE void wgmma(Fragment<N>& d, uint64_t left, uint64_t right, bool accumulate) {              \
    JITOPS_EITHER_TYPE(N, keep, "%" #a0, b, "%" #a1 ", %" #b_across, "l"(left), "n"(int(LeftAcross)));    \
  }                                                                                                       \
  template <class Element, bool RightAcross>                                                              \
  JITOPS_DEVICE void wgmma(Fragment<N>& d, const uint32_t* left, uint64_t right, bool accumulate) {       \
    JITOPS_EITHER_TYPE(N, keep, "{%" #a0 ",%" #a1 ",%" #a2 ",%" #a3 "}", b, "%" #b_across,                \
                       "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]));                           \
  }

JITOPS_WIDTH(32, 16, 17, 18, 19, 20, 21, 22)
JITOPS_WIDTH(64, 32, 33, 34, 35, 36, 37, 38)
JITOPS_WIDTH(96, 48, 49, 50, 51, 52, 53, 54)
JITOPS_WIDTH(128, 64, 65, 66, 67, 68, 69, 70)
JITOPS_WIDTH(192, 96, 97, 98, 99, 100, 101, 102)
JITOPS_WIDTH(256, 128, 129, 130, 131, 132, 133, 134)

#undef JITOPS_NAMES_32
#undef JITOPS_NAMES_64
#undef JITOPS_NAMES_96
#undef JITOPS_NAMES_128
#undef JITOPS_NAMES_192
#undef JITOPS_NAMES_256
#undef JITOPS_EIGHT
#undef JITOPS_SUMS_32
#undef JITOPS_SUMS_64
#undef JITOPS_SUMS_96
#undef JITOPS_SUMS_128
#undef JITOPS_SUMS_192
#undef JITOPS_SUMS_256
#undef JITOPS_WGMMA
#undef JITOPS_EITHER_TYPE
#undef JITOPS_WIDTH
// clang-format on

}  // namespace jitops::sm90::detail
