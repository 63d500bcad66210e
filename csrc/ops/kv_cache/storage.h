// A result whose type is known only at run time, which spares a library for each. For host and device code.
#pragma once

#include <jitops/dtype.h>

namespace kv_cache {

using Element = jitops::DTYPE;

inline constexpr int kWidest = 16 / sizeof(Element);

// The vectorised kernels write the first three.
enum class Storage : uint8_t { element, float8_e4m3fn, float8_e4m3fnuz, bfloat16, float16, float32 };

inline bool is_fp8(Storage storage) {
  return storage == Storage::float8_e4m3fn || storage == Storage::float8_e4m3fnuz;
}

inline bool has_vectors(Storage storage) { return storage == Storage::element || is_fp8(storage); }

}  // namespace kv_cache
