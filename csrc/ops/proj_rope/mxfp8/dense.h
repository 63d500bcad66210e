// The check that stands between a raw export's caller and kernels that know no strides.
#pragma once

#include <jitops/rows/host.h>

namespace rows = jitops::rows;

namespace mxfp8 {

template <class Element>
Element* dense(const char* name, jitops::Tensor tensor, jitops::Shape shape) {
  rows::check_dtype<Element>(name, tensor);
  JITOPS_CHECK(tensor.shape() == shape, name, " has shape ", tensor.shape(), ", but must have ", shape);
  JITOPS_CHECK(tensor.is_contiguous(), name, " must be contiguous");
  return const_cast<Element*>(tensor.data<Element>());
}

inline bool is_aligned(const void* address) { return reinterpret_cast<uintptr_t>(address) % 16 == 0; }

}  // namespace mxfp8
