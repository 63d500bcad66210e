// The host's side of target.h: checking the codes and scales, and placing each group's scale.
#pragma once

#include <jitops/rows/host.h>
#include "target.h"

namespace quant {

template <class Value>
const Value* one_value(const char* name, jitops::Optional<jitops::Tensor> tensor) {
  if (!tensor) return nullptr;
  rows::check_dtype<Value>(name, *tensor);
  JITOPS_CHECK(tensor->numel() == 1, name, " must hold one value, not have shape ", tensor->shape());
  return tensor->data<Value>();
}

class HostTarget {
 public:
  // A `group_size` of 0 means one scale for each row. `shuffled` scales are column-major, whatever their
  // shape.
  HostTarget(jitops::Tensor codes, const char* scales_name, jitops::Tensor scales, int64_t group_size,
             bool shuffled)
      : codes_(codes) {
    const int ndim = codes.ndim();
    JITOPS_CHECK(ndim >= 1 && ndim <= kMaxDims, "input must have 1 to ", kMaxDims, " dimensions, not ", ndim);
    JITOPS_CHECK(group_size >= 0, "group_size must not be negative, and is ", group_size);
    rows::check_dtype<Code>("out", codes);
    // Bytes stand in for e8m0 on a torch that lacks it.
    is_e8m0_ = scales.is<jitops::float8_e8m0fnu>() || scales.is<uint8_t>();
    JITOPS_CHECK_TYPE(is_e8m0_ || scales.is<float>(), scales_name, " must be float32 or float8_e8m0fnu, not ",
                      scales.dtype());
    JITOPS_CHECK(!(is_e8m0_ && shuffled && group_size == 32), "shuffle_scale cannot swizzle e8m0 ",
                 scales_name, " of groups of 32: per_group_quant_hip can");
    rows::check_writable("out", codes);
    rows::check_writable(scales_name, scales);
    rows::check_apart(scales_name, scales, "out", codes);

    const int64_t width = codes.size(-1);
    JITOPS_CHECK(width > 0, "rows of no elements have no scale");
    group_ = group_size && group_size < width ? group_size : width;
    const int64_t groups = rows::ceil_div(width, group_), row_count = codes.numel() / width;
    for (int i = 0; i < ndim; ++i) shape_[i] = i < ndim - 1 ? codes.size(i) : groups;
    const jitops::Shape expected{shape_, ndim};
    view_ = {const_cast<void*>(scales.raw_data()), 0,      0,       ndim,
             {jitops::DType::kFloat, 32, 1},       shape_, strides_};

    JITOPS_CHECK(scales.numel() == row_count * groups, scales_name, " must have shape ", expected, ", not ",
                 scales.shape());
    if (!scales.is_contiguous()) {
      JITOPS_CHECK(scales.shape() == expected && (!shuffled || groups == 1), scales_name,
                   " must be contiguous, or have shape ", expected, " and not be shuffled");
      for (int i = 0; i < ndim; ++i) strides_[i] = scales.stride(i);
      return;
    }
    row_step_ = shuffled ? 1 : groups;
    strides_[ndim - 1] = shuffled ? row_count : 1;
    for (int64_t i = ndim - 2, stride = row_step_; i >= 0; stride *= shape_[i--]) strides_[i] = stride;
  }
  HostTarget(const HostTarget&) = delete;

  void add_to(rows::Layout& layout) {
    codes_slot_ = layout.add(codes_);
    scales_slot_ = layout.add(jitops::Tensor(&view_));
  }

  Target in(const rows::Layout::Slab& slab) const {
    return {slab.view<Code>(codes_slot_), slab.view<float>(scales_slot_), group_, __builtin_ctzll(group_),
            is_e8m0_ ? static_cast<uint8_t*>(view_.data) : nullptr};
  }

  bool is_per_row() const { return group_ == codes_.size(-1); }

  // Whether write_groups serves it, with vectors of `width` elements.
  bool fits_a_wave(int width) const {
    return !(group_ & (group_ - 1)) && group_ >= width && group_ <= 32 * width;
  }

  // How far apart consecutive rows' scales are; 0 unless they are contiguous.
  int64_t row_step() const { return row_step_; }

  // How many lanes hold a group in such vectors, if they do.
  int64_t lanes(int width) const { return fits_a_wave(width) ? group_ / width : 1; }

  // A block with at least `threads` to a row, and room for a group of such vectors.
  jitops::Extent block_for(int64_t threads, int width) const {
    return rows::block_for(threads > lanes(width) ? threads : lanes(width));
  }

 private:
  static constexpr int kMaxDims = 16;

  jitops::Tensor codes_;
  JitopsTensor view_;  // the scales, with the codes' leading dimensions
  int64_t shape_[kMaxDims], strides_[kMaxDims];
  int64_t group_, row_step_ = 0;
  int codes_slot_, scales_slot_;
  bool is_e8m0_;
};

}  // namespace quant
