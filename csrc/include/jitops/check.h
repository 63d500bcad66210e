// JITOPS_CHECK, and the failures that become Python exceptions.
#pragma once

#include <jitops/dtype.h>
#include <stdio.h>

// Raises ValueError unless `condition` holds. The message is the other arguments joined: text, numbers,
// dtypes and shapes.
#define JITOPS_CHECK(condition, ...) JITOPS_DETAIL_REQUIRE(JITOPS_VALUE_ERROR, condition, __VA_ARGS__)
// The same, raising TypeError.
#define JITOPS_CHECK_TYPE(condition, ...) JITOPS_DETAIL_REQUIRE(JITOPS_TYPE_ERROR, condition, __VA_ARGS__)
// The same, but where a table chose this library, its next row takes the call. Decline before any launch.
#define JITOPS_DECLINE_UNLESS(condition, ...) JITOPS_DETAIL_REQUIRE(JITOPS_DECLINED, condition, __VA_ARGS__)

#define JITOPS_DETAIL_REQUIRE(status, condition, ...)                                   \
  do {                                                                                  \
    if (__builtin_expect(!(condition), 0)) ::jitops::detail::fail(status, __VA_ARGS__); \
  } while (0)

// Error paths stay out of line and unoptimised, which shortens both the call and its compilation.
#define JITOPS_DETAIL_COLD __attribute__((cold, noinline))

namespace jitops {

struct Shape {
  const int64_t* sizes;
  int ndim;

  bool operator==(Shape other) const {
    if (ndim != other.ndim) return false;
    for (int i = 0; i < ndim; ++i)
      if (sizes[i] != other.sizes[i]) return false;
    return true;
  }
  bool operator!=(Shape other) const { return !(*this == other); }
};

namespace detail {

// Among a check's pieces, these have the launcher put the argument's name before the message.
inline JitopsCulprit blame(const JitopsTensor* tensor) { return {tensor, 0}; }
inline JitopsCulprit blame(int position) { return {nullptr, position}; }

struct Failure {
  int status;
  char message[sizeof(JitopsCall::message)];
  JitopsCulprit culprit = {};

  void add(JitopsCulprit blamed) { culprit = blamed; }
  JITOPS_DETAIL_COLD void add(const char* text) {
    size_t used = __builtin_strlen(message);
    snprintf(message + used, sizeof message - used, "%s", text);
  }
  JITOPS_DETAIL_COLD void add(long double number) {
    char digits[48];
    bool whole = number > -9e18L && number < 9e18L && number == static_cast<long long>(number);
    snprintf(digits, sizeof digits, whole ? "%.0Lf" : "%Lg", number);
    add(digits);
  }
  JITOPS_DETAIL_COLD void add(Shape shape) {
    add("[");
    for (int i = 0; i < shape.ndim; ++i) add(i ? ", " : ""), add(shape.sizes[i]);
    add("]");
  }
  JITOPS_DETAIL_COLD void add(DType dtype) {
    const char* const families[] = {"int", "uint", "float", "handle", "bfloat", "complex"};
    const char* const fp8[] = {"e3m4",     "e4m3", "e4m3b11fnuz", "e4m3fn",
                               "e4m3fnuz", "e5m2", "e5m2fnuz",    "e8m0fnu"};
    if (dtype.code == DType::kBool) return add("bool");
    if (dtype.code < DType::kBool) return add(families[dtype.code]), add(dtype.bits);
    if (dtype.code <= DType::kE8m0fnu) return add("float8_"), add(fp8[dtype.code - DType::kBool - 1]);
    add("DLPack type "), add(dtype.code);
  }
  template <class String>
  auto add(const String& text) -> decltype(void(text.c_str())) {
    add(text.c_str());
  }
  template <class View>
  auto add(View text) -> decltype(text.remove_prefix(0)) {
    size_t used = __builtin_strlen(message);
    snprintf(message + used, sizeof message - used, "%.*s", int(text.size()), text.data());
  }
};

template <class... Pieces>
[[noreturn]] JITOPS_DETAIL_COLD void fail(int status, Pieces... pieces) {
  Failure failure{status, ""};
  (failure.add(pieces), ...);
  throw failure;
}

}  // namespace detail
}  // namespace jitops
