// All that an op's host code needs: tensors, checks, the current stream and JITOPS_EXPORT.
#pragma once

#include <jitops/tensor.h>

#include <exception>

// Makes a function callable from Python under its own name.
#define JITOPS_EXPORT(function) JITOPS_EXPORT_AS(function, function)
// Exports a qualified name or a template's instance as `name`.
#define JITOPS_EXPORT_AS(name, ...) \
  static const ::jitops::detail::Registration<&__VA_ARGS__> jitops_export_##name(#name)

struct CUstream_st;
struct ihipStream_t;

// Not a static of the function below: it would be as visible, and all libraries of a process would share it.
inline JitopsLibrary jitops_this_library{JITOPS_ABI_VERSION, nullptr};

extern "C" inline __attribute__((used, visibility("default"))) JitopsLibrary* jitops_library() {
  return &jitops_this_library;
}

namespace jitops {

#if defined(JITOPS_CUDA)
using Stream = CUstream_st*;  // cudaStream_t
#elif defined(JITOPS_HIP)
using Stream = ihipStream_t*;  // hipStream_t
#else
using Stream = void*;
#endif

namespace detail {

inline JitopsCall*& current_call() {
  static thread_local JitopsCall* call;
  return call;
}

inline void raise_unless_ok(int status) { JITOPS_DETAIL_REQUIRE(status, !status, current_call()->message); }

}  // namespace detail

// These describe the running call, and hold on the thread that made it. Its device is already current.
inline Stream stream() { return static_cast<Stream>(detail::current_call()->stream); }
inline int device() { return detail::current_call()->device; }
inline int multiprocessors() { return detail::current_call()->multiprocessors; }

// Scratch memory on the call's device, from the caller's allocator, aligned to 256 bytes and not cleared. It
// lasts until the call's work on its stream is done. For 0 bytes it is null.
inline void* workspace(int64_t bytes) {
  JITOPS_CHECK(bytes >> 62 == 0, "cannot take a workspace of ", bytes, " bytes");
  JitopsCall* call = detail::current_call();
  void* memory;
  detail::raise_unless_ok(call->host->workspace(call, bytes, &memory));
  return memory;
}

namespace detail {

// How a C++ type crosses the ABI.
template <class Type>
struct Wire {
  static_assert(sizeof(Type*) == 0,
                "an export takes Tensor, MutTensor, an Optional of either, integers, "
                "floats and bool, and returns void or one scalar");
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
  static Type read(JitopsValue value) { return Type(value.tensor); }
};
template <>
struct Wire<Tensor> : TensorWire<Tensor, JITOPS_KIND_TENSOR> {};
template <>
struct Wire<MutTensor> : TensorWire<MutTensor, JITOPS_KIND_MUT_TENSOR> {};

template <class Maybe, class Type, char Kind>
struct OptionalWire {
  static constexpr char kind = Kind;
  static Maybe read(JitopsValue value) { return value.tensor ? Maybe(Type(value.tensor)) : Maybe(); }
};
template <template <class> class Maybe>
struct Wire<Maybe<Tensor>> : OptionalWire<Maybe<Tensor>, Tensor, JITOPS_KIND_OPTIONAL_TENSOR> {};
template <template <class> class Maybe>
struct Wire<Maybe<MutTensor>> : OptionalWire<Maybe<MutTensor>, MutTensor, JITOPS_KIND_OPTIONAL_MUT_TENSOR> {};

template <class Type, char Kind = JITOPS_KIND_INT>
struct IntegerWire {
  static constexpr char kind = Kind;
  static constexpr bool is_signed = Type(-1) < Type(1);
  static Type read(JitopsValue value) {
    JITOPS_CHECK(int64_t(Type(value.integer)) == value.integer && (is_signed || value.integer >= 0),
                 value.integer, " does not fit a parameter of type ", dtype_of<Type>);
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
  static Type read(JitopsValue value) { return Type(value.real); }
  static void write(Type result, JitopsValue* value) { value->real = result; }
};
template <>
struct Wire<float> : FloatWire<float> {};
template <>
struct Wire<double> : FloatWire<double> {};

// std::make_index_sequence, without <utility>.
template <int... Index>
struct Indices {};
template <int Count, int... Index>
struct CountTo : CountTo<Count - 1, Count - 1, Index...> {};
template <int... Index>
struct CountTo<0, Index...> : Indices<Index...> {};

JITOPS_DETAIL_COLD inline int report_exception(JitopsCall* call) {
  const char* message = "an unknown C++ exception";
  int status = JITOPS_ERROR;
  // The exception outlives these handlers: the caller is still handling it.
  try {
    throw;
  } catch (const Failure& failure) {
    message = failure.message, status = failure.status;
  } catch (const std::exception& exception) {
    message = exception.what();
  } catch (...) {
  }
  snprintf(call->message, sizeof call->message, "%s", message);
  return status;
}

template <class Result, class... Parameters>
struct Signature {
  static_assert(sizeof...(Parameters) <= JITOPS_MAX_ARGUMENTS,
                "an export takes at most 64 arguments: pack the others into a tensor");
  static constexpr char kinds[] = {Wire<Result>::kind, Wire<Parameters>::kind..., 0};
  using Positions = CountTo<sizeof...(Parameters)>;

  template <auto Function, int... Index>
  static void apply(const JitopsValue* arguments, JitopsValue* result, Indices<Index...>) {
    if constexpr (Wire<Result>::kind == JITOPS_KIND_NONE)
      Function(Wire<Parameters>::read(arguments[Index])...);
    else
      Wire<Result>::write(Function(Wire<Parameters>::read(arguments[Index])...), result);
  }
};
template <class Result, class... Parameters>
Signature<Result, Parameters...> signature_of(Result (*)(Parameters...));

template <auto Function>
class Registration {
 public:
  explicit Registration(const char* name)
      : entry_{name, Described::kinds, invoke, jitops_library()->exports} {
    jitops_library()->exports = &entry_;
  }

 private:
  using Described = decltype(signature_of(Function));

  static int invoke(JitopsCall* call, const JitopsValue* arguments, JitopsValue* result) {
    current_call() = call;
    try {
      Described::template apply<Function>(arguments, result, typename Described::Positions{});
      return JITOPS_OK;
    } catch (...) {
      return report_exception(call);
    }
  }

  JitopsExport entry_;
};

}  // namespace detail
}  // namespace jitops
