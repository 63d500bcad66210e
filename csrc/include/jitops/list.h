// A list or tuple that an export receives. It is valid until the export returns.
#pragma once

#include <jitops/check.h>

namespace jitops {

namespace detail {
template <class Type, class = void>
struct Wire;
}

// Of integers, floats, Tensor or MutTensor. std::vector works too, but <vector> is slower to compile.
template <class Type>
class List {
 public:
  using value_type = Type;

  struct Iterator {
    const JitopsValue* item;
    int position;

    Type operator*() const { return detail::Wire<Type>::read(*item, position); }
    Iterator& operator++() { return ++item, *this; }
    bool operator==(Iterator other) const { return item == other.item; }
    bool operator!=(Iterator other) const { return item != other.item; }
  };

  List() = default;
  List(JitopsSpan span, int position)
      : items_(static_cast<const JitopsValue*>(span.data)), size_(span.size), position_(position) {}

  int64_t size() const { return size_; }
  bool empty() const { return !size_; }
  Iterator begin() const { return {items_, position_}; }
  Iterator end() const { return {items_ + size_, position_}; }
  Type operator[](int64_t index) const {
    JITOPS_CHECK(0 <= index && index < size_, detail::blame(position_), "a list of ", size_, " has no item ",
                 index);
    return *Iterator{items_ + index, position_};
  }

 private:
  const JitopsValue* items_ = nullptr;
  int64_t size_ = 0;
  int position_ = 0;
};

}  // namespace jitops
