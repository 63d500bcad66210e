// The device's side of storage.h.
#pragma once

#include <jitops/gpu.h>
#include "storage.h"

namespace kv_cache {

// Stores values * factor, `offset` elements into `data`. More than two values need has_vectors(storage).
template <int Width>
JITOPS_DEVICE void store_scaled(Storage storage, void* data, int64_t offset,
                                jitops::Vector<float, Width> values, float factor) {
  JITOPS_UNROLL
  for (int i = 0; i < Width; ++i) values[i] *= factor;
  auto store_as = [&](auto type) {
    using Type = decltype(type);
    jitops::store(static_cast<Type*>(data) + offset, jitops::from_float<Type>(values));
  };
  if (storage == Storage::float8_e4m3fn) return store_as(jitops::float8_e4m3fn());
  if (storage == Storage::float8_e4m3fnuz) return store_as(jitops::float8_e4m3fnuz());
  if constexpr (Width <= 2) {
    if (storage == Storage::bfloat16) return store_as(jitops::bfloat16());
    if (storage == Storage::float16) return store_as(jitops::float16());
    if (storage == Storage::float32) return store_as(float());
  }
  store_as(Element());
}

}  // namespace kv_cache
