// How each C++ type crosses the ABI. The standard library's types are known by their members, so that none
// of its headers need be compiled. A `position` counts parameters from 1, and is only for errors.
#pragma once

#include <jitops/list.h>
#include <jitops/tensor.h>

namespace jitops::detail {

template <class Type, class>
struct Wire {
  static_assert(
      sizeof(Type*) == 0,
      "an export takes Tensor, MutTensor, HostTensor, MutHostTensor, integers, floats, bool, DType, "
      "std::string_view, a List of numbers or tensors, and an Optional of any of those. "
      "It returns void, one number or one tensor");
};
template <class Type>
struct Wire<const Type&> : Wire<Type> {};
template <>
struct Wire<void> {
  static constexpr char kind = JITOPS_KIND_NONE;
};

template <class Type, char Kind>
struct TensorWire {
  static constexpr char kind = Kind;
  static Type read(JitopsValue value, int) { return Type(value.tensor); }
  static void write(Tensor result, JitopsValue* value) { value->tensor = result.abi(); }
};
template <>
struct Wire<Tensor> : TensorWire<Tensor, JITOPS_KIND_TENSOR> {};
template <>
struct Wire<MutTensor> : TensorWire<MutTensor, JITOPS_KIND_MUT_TENSOR> {};
template <>
struct Wire<HostTensor> : TensorWire<HostTensor, JITOPS_KIND_HOST_TENSOR> {};
template <>
struct Wire<MutHostTensor> : TensorWire<MutHostTensor, JITOPS_KIND_MUT_HOST_TENSOR> {};

template <class Type, char Kind = JITOPS_KIND_INT>
struct IntegerWire {
  static constexpr char kind = Kind;
  static constexpr bool is_signed = Type(-1) < Type(1);
  static Type read(JitopsValue value, int position) {
    JITOPS_CHECK(int64_t(Type(value.integer)) == value.integer && (is_signed || value.integer >= 0),
                 blame(position), value.integer, " does not fit a parameter of type ", dtype_of<Type>);
    return Type(value.integer);
  }
  static void write(Type result, JitopsValue* value) {
    value->integer = int64_t(result);
    JITOPS_CHECK(is_signed || value->integer >= 0, "the result does not fit int64");
  }
};
template <>
struct Wire<bool> : IntegerWire<bool, JITOPS_KIND_BOOL> {};
template <>
struct Wire<int> : IntegerWire<int> {};
template <>
struct Wire<long> : IntegerWire<long> {};
template <>
struct Wire<long long> : IntegerWire<long long> {};
template <>
struct Wire<unsigned> : IntegerWire<unsigned> {};
template <>
struct Wire<unsigned long> : IntegerWire<unsigned long> {};

template <class Type>
struct FloatWire {
  static constexpr char kind = JITOPS_KIND_FLOAT;
  static Type read(JitopsValue value, int) { return Type(value.real); }
  static void write(Type result, JitopsValue* value) { value->real = result; }
};
template <>
struct Wire<float> : FloatWire<float> {};
template <>
struct Wire<double> : FloatWire<double> {};

template <>
struct Wire<DType> {
  static constexpr char kind = JITOPS_KIND_DTYPE;
  static DType read(JitopsValue value, int) {
    return {value.dtype.code, value.dtype.bits, value.dtype.lanes};
  }
};

// std::string_view and std::string.
template <class Text>
struct Wire<Text, decltype(void(Text::npos))> {
  static constexpr char kind = JITOPS_KIND_TEXT;
  static Text read(JitopsValue value, int) {
    return Text(static_cast<const char*>(value.span->data), value.span->size);
  }
};

template <class Type>
struct Wire<List<Type>> {
  static constexpr char item = Wire<Type>::kind;
  static constexpr char kind = item == JITOPS_KIND_INT          ? JITOPS_KIND_INTS
                               : item == JITOPS_KIND_FLOAT      ? JITOPS_KIND_FLOATS
                               : item == JITOPS_KIND_TENSOR     ? JITOPS_KIND_TENSORS
                               : item == JITOPS_KIND_MUT_TENSOR ? JITOPS_KIND_MUT_TENSORS
                                                                : 0;
  static_assert(kind != 0, "a list holds integers, floats, Tensor or MutTensor");
  static List<Type> read(JitopsValue value, int position) { return {*value.span, position}; }
};

// std::vector.
template <class Vector>
struct Wire<Vector, decltype(Vector().emplace_back(Vector().back()), void())> {
  using Items = Wire<List<typename Vector::value_type>>;
  static constexpr char kind = Items::kind;
  static Vector read(JitopsValue value, int position) {
    Vector items;
    items.reserve(value.span->size);
    for (auto item : Items::read(value, position)) items.push_back(item);
    return items;
  }
};

template <class Maybe>
Maybe absent(Maybe*, int) {
  return Maybe();
}
template <class Type>
Optional<Type> absent(Optional<Type>*, int position) {
  return Optional<Type>(blame(position));
}

// Optional and std::optional.
template <class Maybe>
struct Wire<Maybe, decltype(void(&Maybe::has_value))> {
  using Given = Wire<typename Maybe::value_type>;
  static constexpr char kind = Given::kind == JITOPS_KIND_TENSOR ? char(JITOPS_KIND_OPTIONAL_TENSOR)
                               : Given::kind == JITOPS_KIND_MUT_TENSOR
                                   ? char(JITOPS_KIND_OPTIONAL_MUT_TENSOR)
                                   : char(Given::kind | JITOPS_KIND_OR_NONE);
  static Maybe read(JitopsValue value, int position) {
    if constexpr ((kind & JITOPS_KIND_OR_NONE) != 0) {
      if (value.given) return Maybe(Given::read(*value.given, position));
    } else {
      if (value.tensor) return Maybe(Given::read(value, position));
    }
    return absent(static_cast<Maybe*>(nullptr), position);
  }
};

}  // namespace jitops::detail
