// The host's side of storage.h.
#pragma once

#include <jitops/rows/host.h>
#include "storage.h"

namespace kv_cache {

inline Storage storage_of(const char* name, jitops::Tensor tensor) {
  if (tensor.is<Element>()) return Storage::element;
  if (tensor.is<jitops::float8_e4m3fn>()) return Storage::float8_e4m3fn;
  if (tensor.is<jitops::float8_e4m3fnuz>()) return Storage::float8_e4m3fnuz;
  if (tensor.is<jitops::bfloat16>()) return Storage::bfloat16;
  if (tensor.is<jitops::float16>()) return Storage::float16;
  JITOPS_CHECK_TYPE(tensor.is<float>(), name,
                    " must be bfloat16, float16, float32, float8_e4m3fn or float8_e4m3fnuz, not ",
                    tensor.dtype());
  return Storage::float32;
}

inline jitops::rows::Access access_to(jitops::Tensor tensor, Storage storage) {
  using namespace jitops::rows;
  return worse(access_of({tensor}, kWidest), has_vectors(storage) ? kVectors : kPairs);
}

// The elements of one access.
inline int width_of(jitops::rows::Access access) {
  return access == jitops::rows::kVectors ? kWidest : access == jitops::rows::kPairs ? 2 : 1;
}

}  // namespace kv_cache
