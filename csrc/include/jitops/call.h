// What an export may ask of the running call. All of it holds on the thread that made the call.
#pragma once

#include <jitops/tensor.h>

#include <initializer_list>

struct CUstream_st;
struct ihipStream_t;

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

// The call's device is already current.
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

// A contiguous tensor of the caller's kind on the call's device, not cleared. The export may return it.
inline MutTensor new_tensor(Shape shape, DType dtype) {
  for (int i = 0; i < shape.ndim; ++i)
    JITOPS_CHECK(shape.sizes[i] >= 0, "cannot allocate a tensor of shape ", shape);
  JitopsCall* call = detail::current_call();
  const JitopsTensor* view;
  detail::raise_unless_ok(
      call->host->allocate(call, shape.sizes, shape.ndim, {dtype.code, dtype.bits, dtype.lanes}, &view));
  return MutTensor(view);
}
inline MutTensor new_tensor(std::initializer_list<int64_t> sizes, DType dtype) {
  return new_tensor(Shape{sizes.begin(), int(sizes.size())}, dtype);
}

// Waits for the work on the call's stream, then copies from the device. Python's other threads run meanwhile.
template <class Type>
void read_back(Type* to, const Type* from, int64_t count) {
  JITOPS_CHECK(count >= 0, "cannot read back ", count, " values");
  JitopsCall* call = detail::current_call();
  detail::raise_unless_ok(call->host->read_back(call, to, from, count * sizeof(Type)));
}
template <class Type>
Type read_back(const Type* from) {
  Type value;
  read_back(&value, from, 1);
  return value;
}

// Only waits.
inline void await_stream() {
  JitopsCall* call = detail::current_call();
  detail::raise_unless_ok(call->host->read_back(call, nullptr, nullptr, 0));
}

}  // namespace jitops
