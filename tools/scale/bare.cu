#include "kernel.h"

extern "C" int scale(void* out, const void* x, float factor, int64_t count, void* stream) {
  launch_scale(out, x, factor, count, stream);
  return GPU_RUNTIME(GetLastError)();
}
