// A parameter's name and default, for JITOPS_EXPORT.
#pragma once

#include <jitops/detail/wire.h>

namespace jitops {

namespace detail {
struct Nothing {};
}  // namespace detail

// "x" or arg("x") names a parameter. arg("x") = value also gives it a default: a number, a bool, text, a
// DType, numbers in braces, or {} for None or an empty list.
struct arg : JitopsParameter {
  arg(const char* name) : JitopsParameter{name, 0, {}, 0} {}

  arg& operator=(detail::Nothing) { return kind = JITOPS_KIND_NONE, *this; }

  template <class Type>
  arg& operator=(Type given) {
    set(given);
    return *this;
  }

  template <class Number, int Count>
  arg& operator=(Number (&&numbers)[Count]) {
    auto* items = new JitopsValue[Count];  // they last as long as the library
    for (int i = 0; i < Count; ++i) detail::Wire<Number>::write(numbers[i], items + i);
    kind = detail::Wire<List<Number>>::kind, value.given = items, count = Count;
    return *this;
  }

 private:
  void set(const char* text) { kind = JITOPS_KIND_TEXT, value.text = text; }
  void set(DType dtype) { kind = JITOPS_KIND_DTYPE, value.dtype = {dtype.code, dtype.bits, dtype.lanes}; }
  template <class Type>
  void set(Type given) {
    if constexpr (__is_empty(Type)) {  // std::nullopt
      kind = JITOPS_KIND_NONE;
    } else {
      kind = detail::Wire<Type>::kind;
      detail::Wire<Type>::write(given, &value);
    }
  }
  void set(decltype(nullptr)) { kind = JITOPS_KIND_NONE; }
};

namespace detail {

// An export's args, which last as long as the library.
template <int Count>
struct Named {
  template <class... Others>
  Named(const arg& first, const Others&... others)
      : parameters(new JitopsParameter[1 + sizeof...(Others)]{first, arg(others)...}) {
    static_assert(1 + sizeof...(Others) == Count, "name each of the export's parameters, or none");
  }
  const JitopsParameter* parameters;
};

}  // namespace detail
}  // namespace jitops
