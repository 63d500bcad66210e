// The types that the functions of an exported library take and return. All such libraries share them.
#ifndef JITOPS_CXX_TYPES_1_H_
#define JITOPS_CXX_TYPES_1_H_

#include <cstdio>
#include <cstdlib>
#include <initializer_list>
#include <optional>
#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "interface.h"

namespace jitops::cxx {
inline namespace v1 {

struct DType : JitopsDType {
  constexpr DType(uint8_t code, uint8_t bits, uint16_t lanes = 1) : JitopsDType{code, bits, lanes} {}
  // From a DLDataType.
  template <class Other, class = decltype(Other::lanes)>
  constexpr DType(const Other& other) : DType(other.code, other.bits, other.lanes) {}
};

// Named as in torch.
inline constexpr DType int8{0, 8}, int16{0, 16}, int32{0, 32}, int64{0, 64}, uint8{1, 8}, boolean{6, 8};
inline constexpr DType float16{2, 16}, float32{2, 32}, float64{2, 64}, bfloat16{4, 16};
inline constexpr DType float8_e4m3fn{10, 8}, float8_e4m3fnuz{11, 8}, float8_e5m2{12, 8};
inline constexpr DType float8_e5m2fnuz{13, 8}, float8_e8m0fnu{14, 8};

// As DLDevice.
struct Device {
  int32_t type, id;

  static constexpr Device cpu() { return {1, 0}; }
  static constexpr Device cuda(int id = 0) { return {2, id}; }
  static constexpr Device rocm(int id = 0) { return {10, id}; }
};

// Describes memory that someone else owns. Strides are in elements, and with none it is contiguous.
struct Tensor {
  void* data;
  DType dtype;
  Device device;
  std::vector<int64_t> shape;
  std::vector<int64_t> strides = {};
};

// A tensor as an argument. It is laid out as a DLTensor, and points to the shape and strides of its source.
struct View : JitopsTensor {
  View(const void* data, DType dtype, Device device, int ndim, const int64_t* shape,
       const int64_t* strides = nullptr)
      : JitopsTensor{const_cast<void*>(data), device.type, device.id, ndim, dtype, shape, strides, 0} {}

  View(const Tensor& tensor)
      : View(tensor.data, tensor.dtype, tensor.device, int(tensor.shape.size()), tensor.shape.data(),
             tensor.strides.empty() ? nullptr : tensor.strides.data()) {
    if (strides && tensor.strides.size() != tensor.shape.size()) ndim = -1;  // which a call refuses
  }

  // From a DLTensor.
  template <class Other, class = decltype(Other::device.device_type)>
  View(const Other& other)
      : View(other.data, other.dtype, {other.device.device_type, other.device.device_id}, other.ndim,
             other.shape, other.strides) {
    byte_offset = other.byte_offset;
  }
};
using MutView = View;  // the function writes it

// A list as an argument: items in braces, a vector, or a pointer and a count.
template <class Item>
struct List : JitopsSpan {
  List() : List(nullptr, 0) {}
  explicit List(const Item* items, size_t count) : JitopsSpan{items, int64_t(count)} {}
  List(std::initializer_list<Item> items) : List(items.begin(), items.size()) {}
  List(const std::vector<Item>& items) : List(items.data(), items.size()) {}
};

// Where a call runs, and where it takes memory from. Each allocator is passed `user`.
struct Context : JitopsCxxContext {
  // `workspace` gives scratch memory, aligned to 256 bytes, that lasts until the call's work on the stream
  // is done. Without it, a call that needs some allocates it and waits for the device.
  // `results` gives the memory of the tensors that a function allocates, and the caller frees it.
  Context(void* stream = nullptr, JitopsCxxAllocator workspace = nullptr, void* user = nullptr,
          JitopsCxxAllocator results = nullptr)
      : JitopsCxxContext{stream, workspace, user, results} {}
};

// Each but the first is named for the exception that Python raises.
enum class Status {
  ok = JITOPS_OK,
  value_error = JITOPS_VALUE_ERROR,
  type_error = JITOPS_TYPE_ERROR,
  launch_error = JITOPS_LAUNCH_ERROR,
  error = JITOPS_ERROR,
  memory_error = JITOPS_MEMORY_ERROR,
  not_built_error = JITOPS_CXX_NOT_BUILT,
};

class Error : public std::runtime_error {
 public:
  Error(Status status, const std::string& message) : std::runtime_error(message), status_(status) {}
  Status status() const { return status_; }

 private:
  Status status_;
};

template <class Value>
class Result;

// What the functions in `nothrow` return.
template <>
class [[nodiscard]] Result<void> {
 public:
  Result() = default;
  Result(Status status, const char* message) : status_(status), message_(message) {}

  bool ok() const { return status_ == Status::ok; }
  Status status() const { return status_; }
  const std::string& message() const { return message_; }

  // Throws Error unless it is ok. A program without exceptions prints the message and aborts.
  void value() const {
    if (ok()) return;
#if defined(__cpp_exceptions)
    throw Error(status_, message_);
#else
    std::fprintf(stderr, "%s\n", message_.c_str());
    std::abort();
#endif
  }

 private:
  Status status_ = Status::ok;
  std::string message_;
};

template <class Value>
class [[nodiscard]] Result : public Result<void> {
 public:
  Result(Status status, const char* message) : Result<void>(status, message) {}
  explicit Result(Value value) : value_(std::move(value)) {}

  Value value() const { return Result<void>::value(), *value_; }

 private:
  std::optional<Value> value_;
};

namespace detail {

// An argument on its way. `value` may point into it, so it must last until the call returns.
struct Argument {
  JitopsValue value, given;
  JitopsSpan text;

  template <class Type>
  explicit Argument(const Type& argument) {
    value = pack(argument);
  }
  explicit Argument(const std::optional<View>& view) { value.tensor = view ? &*view : nullptr; }
  template <class Type>
  explicit Argument(const std::optional<Type>& argument) {
    value.given = argument ? &(given = pack(*argument)) : nullptr;
  }

 private:
  template <class Type>
  static JitopsValue with(Type JitopsValue::* field, Type content) {
    JitopsValue packed;
    packed.*field = content;
    return packed;
  }
  JitopsValue pack(bool truth) { return pack(int64_t(truth)); }
  JitopsValue pack(int64_t integer) { return with(&JitopsValue::integer, integer); }
  JitopsValue pack(double real) { return with(&JitopsValue::real, real); }
  JitopsValue pack(const JitopsDType& dtype) { return with(&JitopsValue::dtype, dtype); }
  JitopsValue pack(const JitopsTensor& view) { return with(&JitopsValue::tensor, &view); }
  JitopsValue pack(const JitopsSpan& list) { return with(&JitopsValue::span, &list); }
  JitopsValue pack(std::string_view view) { return pack(text = {view.data(), int64_t(view.size())}); }
};

inline Result<void> unpack(const JitopsCxxAnswer&, void*) { return {}; }
inline Result<bool> unpack(const JitopsCxxAnswer& answer, bool*) {
  return Result<bool>(answer.value.integer);
}
inline Result<int64_t> unpack(const JitopsCxxAnswer& answer, int64_t*) {
  return Result<int64_t>(answer.value.integer);
}
inline Result<double> unpack(const JitopsCxxAnswer& answer, double*) {
  return Result<double>(answer.value.real);
}
inline Result<Tensor> unpack(const JitopsCxxAnswer& answer, Tensor*) {
  const JitopsTensor& made = answer.tensor;
  std::vector<int64_t> shape(answer.shape, answer.shape + made.ndim);
  return Result<Tensor>(Tensor{made.data, made.dtype, {made.device_type, made.device_id}, std::move(shape)});
}

template <class Value>
Result<Value> call(JitopsCxxFunction* function, const Context& context,
                   std::initializer_list<JitopsValue> arguments) {
  JitopsCxxAnswer answer;
  if (int status = function(&context, arguments.begin(), &answer)) return {Status(status), answer.message};
  return unpack(answer, static_cast<Value*>(nullptr));
}

}  // namespace detail
}  // namespace v1
}  // namespace jitops::cxx

#endif  // JITOPS_CXX_TYPES_1_H_
