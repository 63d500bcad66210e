// The epilogue's tensors, checked. Python has already explained the shapes; these checks keep memory safe.
#pragma once

#include "mxfp8/dense.h"
#include "params.h"

namespace proj_rope {

using jitops::bfloat16;
using jitops::MutTensor;
using jitops::Tensor;

template <class Element>
Element* aligned(const char* name, Tensor tensor, rows::Sizes sizes) {
  Element* data = mxfp8::dense<Element>(name, tensor, rows::shape_of(sizes));
  JITOPS_CHECK(mxfp8::is_aligned(data) || !tensor.numel(), name, " must start at a multiple of 16 bytes");
  return data;
}

// Null for an empty tensor, which stands for one that is not wanted.
template <class Element>
Element* intermediate(const char* name, MutTensor tensor, int64_t tokens, int64_t heads) {
  return tensor.numel() ? aligned<Element>(name, tensor, {tokens, heads, kHeadDim}) : nullptr;
}

inline Epilogue epilogue_of(MutTensor row_codes, MutTensor row_scales, MutTensor column_codes,
                            MutTensor column_scales, MutTensor post_rope, Tensor cos, Tensor sin) {
  const int64_t tokens = row_codes.size(0), heads = row_codes.size(1);
  JITOPS_CHECK(tokens % kTokenMultiple == 0, "T must be a multiple of ", kTokenMultiple, ", and is ", tokens);
  JITOPS_CHECK(tokens <= INT32_MAX / 2 && heads * kHeadDim <= INT32_MAX / 2,
               "T and H * 192 must each be below 2^30");
  return {aligned<mxfp8::Code>("out_fp8_row", row_codes, {tokens, heads, kHeadDim}),
          aligned<mxfp8::Code>("out_fp8_col", column_codes, {tokens, heads, kHeadDim}),
          aligned<uint8_t>("out_scales_row", row_scales, {tokens, heads, kHeadDim / mxfp8::kBlock}),
          aligned<uint8_t>("out_scales_col", column_scales, {tokens / mxfp8::kBlock, heads, kHeadDim}),
          intermediate<float>("post_rope", post_rope, tokens, heads),
          aligned<bfloat16>("cos", cos, {tokens, kRotated}),
          aligned<bfloat16>("sin", sin, {tokens, kRotated}),
          uint32_t(tokens),
          uint32_t(heads)};
}

}  // namespace proj_rope
