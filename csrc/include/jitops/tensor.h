// The tensors that an export receives: views that are valid until it returns.
#pragma once

#include <jitops/check.h>

namespace jitops {

// A tensor that the op only reads.
class Tensor {
 public:
  explicit Tensor(const JitopsTensor* view) : view_(view) {}

  int ndim() const { return view_->ndim; }
  Shape shape() const { return {view_->shape, view_->ndim}; }
  DType dtype() const { return {view_->dtype.code, view_->dtype.bits, view_->dtype.lanes}; }
  // A negative `dim` counts from the end. Strides are in elements.
  int64_t size(int dim) const { return view_->shape[axis(dim)]; }
  int64_t stride(int dim) const { return view_->strides[axis(dim)]; }

  int64_t numel() const {
    int64_t count = 1;
    for (int i = 0; i < ndim(); ++i) count *= view_->shape[i];
    return count;
  }

  bool is_contiguous() const {
    int64_t expected = 1;
    for (int i = ndim() - 1; i >= 0; --i) {
      if (view_->shape[i] != 1 && view_->strides[i] != expected) return numel() == 0;
      expected *= view_->shape[i];
    }
    return true;
  }

  template <class Type>
  bool is() const {
    return dtype() == dtype_of<Type>;
  }

  // Raises TypeError unless the elements are of type Type.
  template <class Type>
  const Type* data() const {
    JITOPS_CHECK_TYPE(is<Type>(), detail::blame(view_), "expected a ", dtype_of<Type>, " tensor, got ",
                      dtype());
    return static_cast<const Type*>(view_->data);
  }
  const void* raw_data() const { return view_->data; }
  const JitopsTensor* abi() const { return view_; }

 private:
  int axis(int dim) const {
    JITOPS_CHECK(-ndim() <= dim && dim < ndim(), detail::blame(view_), "a tensor of shape ", shape(),
                 " has no dimension ", dim);
    return dim < 0 ? dim + ndim() : dim;
  }

  const JitopsTensor* view_;
};

// A tensor that the op writes.
class MutTensor : public Tensor {
 public:
  using Tensor::Tensor;

  template <class Type>
  Type* data() const {
    return const_cast<Type*>(Tensor::data<Type>());
  }
  void* raw_data() const { return const_cast<void*>(Tensor::raw_data()); }
};

// These two are always in the host's memory. Beside tensors on a GPU they are pinned, so that both the host
// and a kernel can use their data().
class HostTensor : public Tensor {
 public:
  using Tensor::Tensor;
};
class MutHostTensor : public MutTensor {
 public:
  using MutTensor::MutTensor;
};

// An argument or None. std::optional works too, but <optional> is slower to compile.
template <class Type>
class Optional {
 public:
  using value_type = Type;

  Optional() : value_(placeholder()), present_(false) {}
  Optional(Type value) : value_(value), present_(true) {}
  explicit Optional(JitopsCulprit absent) : Optional() { position_ = uint8_t(absent.position); }

  explicit operator bool() const { return present_; }
  bool has_value() const { return present_; }
  const Type& operator*() const {
    JITOPS_CHECK(present_, detail::blame(position_),
                 kIsTensor ? "an optional tensor" : "an optional argument",
                 " that the op needs here is None");
    return value_;
  }
  const Type* operator->() const { return &**this; }
  const Type& value() const { return **this; }
  Type value_or(Type otherwise) const { return present_ ? value_ : otherwise; }

 private:
  static constexpr bool kIsTensor = __is_base_of(Tensor, Type);

  static Type placeholder() {
    if constexpr (kIsTensor)
      return Type(nullptr);
    else
      return Type{};
  }

  Type value_;
  bool present_;
  uint8_t position_ = 0;
};

}  // namespace jitops
