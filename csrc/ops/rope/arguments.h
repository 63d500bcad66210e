// Checks rope's arguments, and describes them as its kernels take them.
#pragma once

#include <jitops/rows/host.h>
#include "params.h"

namespace rows = jitops::rows;

namespace rope {

using jitops::Optional;
using jitops::Tensor;

// Numbered as in jitops/families/rope/reference.py.
enum Format { kSbhd, kBshd, kThd };

// The kernels count tokens and features in 32 bits. Offsets have 64.
inline constexpr int64_t kMaxCount = INT32_MAX;

// Where a format keeps its steps and its batch. thd is one batch entry.
struct Axes {
  int step, batch;

  explicit Axes(int format) : step(format == kBshd), batch(format == kThd ? -1 : format == kSbhd) {}

  int token_dims() const { return batch < 0 ? 1 : 2; }
  int64_t batch_size(Tensor tensor) const { return batch < 0 ? 1 : tensor.size(batch); }
  int64_t batch_stride(Tensor tensor) const { return batch < 0 ? 0 : tensor.stride(batch); }
  jitops::Shape tokens(Tensor tensor) const { return {tensor.shape().sizes, token_dims()}; }
};

inline void check_data(const char* name, Tensor data, int format) {
  const char* const shapes[] = {"[s, b, h, d]", "[b, s, h, d]", "[t, h, d]"};
  JITOPS_CHECK(data.ndim() == Axes(format).token_dims() + 2, name, " must be ", shapes[format],
               ", but has shape ", data.shape());
  rows::check_dtype<Element>(name, data);
}

template <class Type>
Heads<Type> describe_heads(Tensor data, Axes axes) {
  return {static_cast<Type*>(const_cast<void*>(data.raw_data())), data.stride(axes.step),
          axes.batch_stride(data), data.stride(-2), data.stride(-1)};
}

inline Tables describe_tables(Tensor cos, Optional<Tensor> sin, bool column_per_pair,
                              const char* cos_name = "cos", const char* sin_name = "sin") {
  const char* name = sin ? cos_name : "freqs";
  JITOPS_CHECK(cos.ndim() == 2 || (cos.ndim() == 4 && cos.size(1) == 1 && cos.size(2) == 1), name,
               " must be [rows, 1, 1, width] or [rows, width], but has shape ", cos.shape());
  JITOPS_CHECK_TYPE(cos.is<float>() || cos.is<jitops::bfloat16>() || cos.is<jitops::float16>(), name,
                    " must be bfloat16, float16 or float32, not ", cos.dtype());
  if (sin) {
    JITOPS_CHECK(sin->shape() == cos.shape(), sin_name, " has shape ", sin->shape(), ", but ", name, " has ",
                 cos.shape());
    JITOPS_CHECK_TYPE(sin->dtype() == cos.dtype(), sin_name, " is ", sin->dtype(), ", but ", name, " is ",
                      cos.dtype());
  }
  auto describe = [](Tensor table) { return Table{table.raw_data(), table.stride(0), table.stride(-1)}; };
  const TableType type = cos.is<float>()              ? TableType::float32
                         : cos.is<jitops::bfloat16>() ? TableType::bfloat16
                                                      : TableType::float16;
  return {describe(cos), describe(sin ? *sin : cos), cos.size(0), type, !sin, column_per_pair};
}

inline bool is_int64(const char* name, Tensor indices) {
  JITOPS_CHECK_TYPE(indices.is<int64_t>() || indices.is<int32_t>(), name, " must be int32 or int64, not ",
                    indices.dtype());
  return indices.is<int64_t>();
}

inline Indices describe_per_token(const char* name, Optional<Tensor> indices, Tensor input, Axes axes) {
  if (!indices) return {};
  JITOPS_CHECK(indices->shape() == axes.tokens(input), name, " has shape ", indices->shape(),
               ", but the input's tokens are ", axes.tokens(input));
  return {indices->raw_data(), indices->stride(axes.step), axes.batch_stride(*indices),
          is_int64(name, *indices)};
}

inline Indices describe_per_sequence(const char* name, Tensor indices) {
  JITOPS_CHECK(indices.ndim() == 1, name, " must have one dimension, but has shape ", indices.shape());
  return {indices.raw_data(), 0, indices.stride(0), is_int64(name, indices)};
}

// The arguments that choose each token's row of the tables.
struct RowChoice {
  Optional<Tensor> positions, offsets, cu_seqlens, start_positions;
  int cp_size = 1, cp_rank = 0;
};

inline Placement describe_placement(const RowChoice& choice, Tensor input, Axes axes, int64_t table_rows) {
  const int64_t steps = input.size(axes.step), cp_size = choice.cp_size;
  JITOPS_CHECK(cp_size >= 1, "cp_size must be positive, not ", cp_size);
  JITOPS_CHECK(0 <= choice.cp_rank && choice.cp_rank < cp_size, "cp_rank must be from 0 to ", cp_size - 1,
               ", not ", choice.cp_rank);
  JITOPS_CHECK(cp_size == 1 || choice.cu_seqlens || steps % 2 == 0,
               "context parallelism needs an even sequence length, not ", steps);
  JITOPS_CHECK(choice.positions || choice.cu_seqlens || table_rows >= steps * cp_size, "the tables have ",
               table_rows, " rows, but the sequence has ", steps * cp_size, " positions");
  Placement placement{describe_per_token("positions", choice.positions, input, axes),
                      describe_per_token("offsets", choice.offsets, input, axes)};
  int64_t sequences = axes.batch_size(input);
  if (choice.cu_seqlens) {
    placement.cu_seqlens = describe_per_sequence("cu_seqlens", *choice.cu_seqlens);
    sequences = choice.cu_seqlens->size(0) - 1;
    JITOPS_CHECK(sequences >= (steps > 0) && sequences <= kMaxCount,
                 "cu_seqlens must have an entry more than there are sequences, but has ", sequences + 1);
  }
  if (choice.start_positions) {
    placement.offsets = describe_per_sequence("start_positions", *choice.start_positions);
    JITOPS_CHECK(choice.start_positions->size(0) == sequences, "start_positions has ",
                 choice.start_positions->size(0), " entries, but there are ", sequences, " sequences");
  }
  placement.steps = steps, placement.sequences = sequences;
  placement.cp_size = cp_size, placement.cp_rank = choice.cp_rank;
  return placement;
}

// The lanes depend on the kernel, and are left at zero. In place, nothing needs copying.
inline Features describe_features(int64_t head_size, int64_t rotary_width, bool nope_first, bool in_place) {
  JITOPS_CHECK(rotary_width <= head_size, "the tables rotate ", rotary_width, " features, but a head has ",
               head_size);
  JITOPS_CHECK(rotary_width % 2 == 0, "the tables must rotate an even number of features, not ",
               rotary_width);
  JITOPS_CHECK(head_size <= kMaxCount, "a head may have at most ", kMaxCount, " features, not ", head_size);
  const uint32_t rotated = rotary_width, rest = head_size - rotary_width;
  return {0, 0, nope_first ? rest : 0, rotated / 2, nope_first ? 0 : rotated, in_place ? 0 : rest};
}

// What is left of the tensors' access, given where the rotated features' second half starts.
inline rows::Access access_to_halves(rows::Access access, const Features& features, int width) {
  return rows::worse(access, features.pairs % width == 0 ? rows::kVectors
                             : features.pairs % 2 == 0   ? rows::kPairs
                                                         : rows::kElements);
}

inline void count_lanes(Features& features, int width) {
  features.rotating_lanes = features.pairs / width;
  features.lanes = features.rotating_lanes + rows::ceil_div(features.copied, 2 * width);
}

}  // namespace rope
