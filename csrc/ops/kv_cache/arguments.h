// Checks the tensors of a write to a cache, and describes them as the kernel takes them.
#pragma once

#include "launch.h"

namespace kv_cache {

using jitops::Optional;
using jitops::Tensor;

struct Named {
  const char* name;
  Tensor tensor;

  const Tensor* operator->() const { return &tensor; }
};

enum class Layout {
  kTokenMajor,    // [blocks, page, Hk, D]
  kFeatureRuns,   // [blocks, Hk, D / x, page, x]
  kFeatureMajor,  // [blocks, Hk, D, page]
  kTokenRuns,     // [blocks, Hk, page / x, D, x]
};

// The best access to a token's heads as one row. Eight heads of 99, for one, make whole vectors.
inline rows::Access access_to_all_heads(Tensor tensor, Storage storage = Storage::element) {
  if (tensor.stride(-2) != tensor.size(-1)) return rows::kStrided;
  JitopsTensor joined = *tensor.abi();
  int64_t shape[4], strides[4];
  for (int i = 0; i < joined.ndim; ++i) shape[i] = tensor.size(i), strides[i] = tensor.stride(i);
  const int last = --joined.ndim - 1;
  shape[last] *= tensor.size(-1), strides[last] = tensor.stride(-1);
  joined.shape = shape, joined.strides = strides;
  return access_to(Tensor(&joined), storage);
}

struct CacheView {
  Named named;
  Cache cache;
  int64_t blocks, page_size, heads, head_size;
  rows::Access access, joined_access;
};

inline CacheView view_cache(Named cache, Layout layout, Storage storage) {
  const char* const shapes[] = {"[blocks, page, heads, head_size]", "[blocks, heads, head_size / x, page, x]",
                                "[blocks, heads, head_size, page]",
                                "[blocks, heads, page / x, head_size, x]"};
  const bool has_runs = layout == Layout::kFeatureRuns || layout == Layout::kTokenRuns;
  JITOPS_CHECK(cache->ndim() == 4 + has_runs, cache.name, " must be ", shapes[int(layout)],
               ", but has shape ", cache->shape());
  const int64_t run = has_runs ? cache->size(4) : 1;
  JITOPS_CHECK(run > 0 && !(run & (run - 1)), cache.name, "'s last dimension must be a power of two, not ",
               run);
  rows::check_writable(cache.name, cache.tensor);

  const int head_dim = layout == Layout::kTokenMajor ? 2 : 1;
  const int row_dim = layout == Layout::kTokenMajor ? 1 : layout == Layout::kTokenRuns ? 2 : 3;
  const int feature_dim = 6 - head_dim - row_dim;
  auto axis = [&](int dim) {
    const bool is_cut = has_runs && dim == 2;
    return Axis{cache->stride(dim), is_cut ? cache->stride(4) : 0,
                is_cut ? uint32_t(__builtin_ctzll(run)) : 0};
  };
  const Axis row = axis(row_dim), feature = axis(feature_dim);
  const int64_t blocks = cache->size(0), page_size = cache->size(row_dim) << row.shift;
  JITOPS_CHECK(blocks <= UINT32_MAX && page_size <= UINT32_MAX && uint64_t(blocks) * page_size <= UINT32_MAX,
               cache.name, " may hold fewer than 2^32 tokens, but has shape ", cache->shape());
  const bool features_come_last = layout == Layout::kTokenMajor || layout == Layout::kFeatureRuns;
  const rows::Access access = features_come_last ? access_to(cache.tensor, storage) : rows::kStrided;
  const bool may_join = layout == Layout::kTokenMajor && access != rows::kVectors;
  void* data = cache->numel() ? const_cast<void*>(cache->raw_data()) : nullptr;
  return {cache,
          {data, cache->stride(0), cache->stride(head_dim), row, feature, {}, storage},
          blocks,
          page_size,
          cache->size(head_dim),
          cache->size(feature_dim) << feature.shift,
          access,
          may_join ? access_to_all_heads(cache.tensor, storage) : rows::kStrided};
}

inline CacheView view_cache(Named cache, Layout layout = Layout::kTokenMajor) {
  return view_cache(cache, layout, storage_of(cache.name, cache.tensor));
}

inline void set_pages(Params& p, const CacheView& keys, const CacheView& values) {
  JITOPS_CHECK(
      values.blocks == keys.blocks && values.page_size == keys.page_size && values.heads == keys.heads,
      values.named.name, " has shape ", values.named->shape(), ", which does not go with ", keys.named.name,
      "'s ", keys.named->shape());
  rows::check_apart(values.named.name, values.named.tensor, keys.named.name, keys.named.tensor);
  p.blocks = keys.blocks, p.page_size = keys.page_size;
}

// One value, one for each head, or with `sequences` one for each head of each.
inline Scale describe_scale(const char* name, Optional<Tensor> scale, int64_t heads, int64_t sequences = -1) {
  if (!scale) return {};
  rows::check_dtype<float>(name, *scale);
  const float* data = scale->data<float>();
  if (scale->numel() == 1) return {data, 0, 0};
  const bool fits = sequences < 0 ? scale->shape() == rows::shape_of({heads})
                                  : scale->shape() == rows::shape_of({sequences, heads});
  JITOPS_CHECK(fits, name, " must hold one value, or one for each ", sequences < 0 ? "" : "sequence and ",
               "key head, but has shape ", scale->shape());
  return {data, sequences < 0 ? 0 : scale->stride(0), scale->stride(-1)};
}

inline void check_same_tokens(Named tensor, Named other) {
  const rope::Axes axes(tensor->ndim() == 3 ? rope::kThd : rope::kBshd);
  JITOPS_CHECK(axes.tokens(tensor.tensor) == axes.tokens(other.tensor), tensor.name, " has shape ",
               tensor->shape(), ", but ", other.name, " has ", other->shape());
}

// Builds a channel from its input, which is [tokens, heads, head_size], or [batch, steps, ...] in kBshd.
class Source {
 public:
  Channel channel{};

  Source(Named input, rope::Format format, int64_t rotary_width = 0) : input_(input), axes_(format) {
    rope::check_data(input.name, input.tensor, format);
    const int64_t steps = input->size(axes_.step), tokens = steps * axes_.batch_size(input.tensor);
    JITOPS_CHECK(tokens <= rope::kMaxCount && input->size(-2) <= rope::kMaxCount, input.name,
                 " may have at most ", rope::kMaxCount, " tokens or heads, but has shape ", input->shape());
    channel.input = rope::describe_heads<const Element>(input.tensor, axes_);
    channel.features = rope::describe_features(input->size(-1), rotary_width, false, false);
    channel.heads = input->size(-2), channel.steps = steps, channel.tokens = tokens;
    channel.advances = true;
    access_ = rows::access_of({input.tensor}, kWidest);
  }

  Source& into(Named output) {
    JITOPS_CHECK(output->shape() == input_->shape(), output.name, " has shape ", output->shape(), ", but ",
                 input_.name, " has ", input_->shape());
    rows::check_dtype<Element>(output.name, output.tensor);
    rows::check_writable(output.name, output.tensor);
    rows::check_same_or_apart(output.name, output.tensor, input_.name, input_.tensor);
    channel.output = rope::describe_heads<Element>(output.tensor, axes_);
    access_ = rows::worse(access_, rows::access_of({output.tensor}, kWidest));
    return *this;
  }

  Source& into(const CacheView& view, Scale scale) {
    JITOPS_CHECK(view.heads == input_->size(-2) && view.head_size == input_->size(-1), input_.name,
                 " has shape ", input_->shape(), ", but ", view.named.name, " holds ", view.heads,
                 " heads of ", view.head_size);
    channel.cache = view.cache, channel.cache.scale = scale;
    access_ = rows::worse(access_, view.access);
    joined_access_ = scale.head_stride ? rows::kStrided : view.joined_access;
    return *this;
  }

  // Heads that are only copied to a cache go as one, if that allows a wider access.
  void add_to(Writer& writer) const {
    const int64_t width = input_->size(-2) * input_->size(-1);
    if (joined_access_ <= access_ || channel.features.pairs || channel.output.data || width > kWidestJoined)
      return writer.add(channel, access_);
    const rows::Access access = rows::worse(joined_access_, access_to_all_heads(input_.tensor));
    if (access <= access_) return writer.add(channel, access_);
    Channel joined = channel;
    joined.heads = 1, joined.features = rope::describe_features(width, 0, false, false);
    writer.add(joined, access);
  }

 private:
  static constexpr int64_t kWidestJoined = 1 << 20;  // which a grid has room for

  Named input_;
  rope::Axes axes_;
  rows::Access access_, joined_access_ = rows::kStrided;
};

}  // namespace kv_cache
