// What the kernel is told that moves q and out to and from the rows that the paged kernels need.
#pragma once

#include <stdint.h>

namespace attention::paged {

inline constexpr int kCopyThreads = 256, kCopyRowThreads = 32;

// [batch, row, head, feature], with strides in bytes.
struct StridedBytes {
  char* data;
  int64_t strides[4];
  int width;
};

// Features that `from` lacks become zeros.
struct CopyParams {
  StridedBytes to, from;
  int64_t count;  // of heads, in all rows of all batch entries
  int rows, heads;
  int element_bytes;  // 1 or 2
};

}  // namespace attention::paged
