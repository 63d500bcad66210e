// Checks of single arguments, which the dense and the paged exports share.
#pragma once

#include <jitops/rows/host.h>

#include "params.h"

namespace rows = jitops::rows;

namespace attention {

using jitops::MutTensor;
using jitops::Optional;
using jitops::Tensor;

// An argument, with the name that the user knows it by.
struct Named {
  const char* name;
  Optional<Tensor> tensor;
};

inline int64_t stride_of(Tensor tensor, int dim) {
  return dim >= -tensor.ndim() && tensor.size(dim) > 1 ? tensor.stride(dim) : 0;
}

inline void check_shape(const char* name, Tensor tensor, jitops::Shape expected) {
  JITOPS_CHECK(tensor.shape() == expected, name, " has shape ", tensor.shape(), ", but must have ", expected);
}

inline void check_adjacent_features(const char* name, Tensor tensor) {
  JITOPS_CHECK(tensor.stride(-1) == 1, name, " must have a last stride of 1, not ", tensor.stride(-1));
}

inline int count_of(const char* name, int64_t count, const char* what, int64_t limit = kUnbounded) {
  JITOPS_CHECK(count < limit, name, " has ", count, " ", what, ", but must have fewer than ", limit);
  return int(count);
}

// Heads are the last dimension but one.
inline void count_heads(Tensor q, const char* key_name, Tensor k, int& heads, int& key_heads) {
  constexpr int kHeadLimit = 1 << 16;
  heads = count_of("q", q.size(-2), "heads", kHeadLimit);
  key_heads = count_of(key_name, k.size(-2), "heads", kHeadLimit);
  JITOPS_CHECK(heads && key_heads && heads % key_heads == 0, "q's heads (", heads,
               ") must be a positive multiple of ", key_name, "'s (", key_heads, ")");
}

// The kernels number their tiles in an int.
inline void check_tiles(int64_t tiles_of_a_head, int batch, int heads) {
  JITOPS_CHECK(tiles_of_a_head < (1 << 30) / heads, batch, " sequences of ", heads,
               " heads are too many for one call: they make 2^30 or more tiles of 64 rows");
}

// Null if there are none.
inline const int32_t* checked_integers(const char* name, Optional<Tensor> tensor, int64_t size) {
  if (!tensor) return nullptr;
  check_shape(name, *tensor, {&size, 1});
  rows::check_dtype<int32_t>(name, *tensor);
  JITOPS_CHECK(tensor->is_contiguous(), name, " must be contiguous");
  return tensor->data<int32_t>();
}

inline float checked_scale(const char* name, float scale) {
  JITOPS_CHECK(__builtin_isfinite(scale), name, " must be finite, and is ", scale);
  return scale;
}

inline float checked_soft_cap(const char* name, float cap) {
  JITOPS_CHECK(cap == 0 || (cap > 0 && __builtin_isnormal(cap)), name,
               " must be 0, or positive and finite, and is ", cap);
  return cap;
}

// No sequence has more than that many queries or keys.
inline int window_side(int64_t side, int queries, int keys) {
  JITOPS_CHECK(side >= -1, "each side of window_size must be -1 or more, not ", side);
  return side < 0 || (side >= queries && side >= keys) ? kUnbounded : int(side);
}

inline Rows<const float> checked_slopes(Optional<Tensor> slopes, int batch, int heads) {
  if (!slopes) return {};
  const int64_t sizes[] = {batch, heads};
  const jitops::Shape each_sequence{sizes, 2}, shared{sizes + 1, 1};
  JITOPS_CHECK(slopes->shape() == shared || slopes->shape() == each_sequence, "alibi_slopes has shape ",
               slopes->shape(), ", but must have ", shared, " or ", each_sequence);
  rows::check_dtype<float>("alibi_slopes", *slopes);
  return {slopes->data<float>(), stride_of(*slopes, -2), 0, stride_of(*slopes, -1)};
}

}  // namespace attention
