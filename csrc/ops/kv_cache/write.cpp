// The exports that write a cache: by each token's slot, or after each sequence's length.
#include <string_view>

#include "arguments.h"

namespace {

using namespace kv_cache;
using jitops::MutTensor;
using rope::kBshd;
using rope::kThd;

#if defined(JITOPS_GFX) && (JITOPS_GFX >> 4) == 0x94
constexpr Storage kDeviceFp8 = Storage::float8_e4m3fnuz;
#else
constexpr Storage kDeviceFp8 = Storage::float8_e4m3fn;
#endif

void set_slots(ByToken& by_token, Tensor slot_mapping) {
  const rope::Indices slots = rope::describe_per_sequence("slot_mapping", slot_mapping);
  by_token.slots = {slots.data, slots.batch_stride, 0, slots.is_int64};
  by_token.slot_count = rows::smaller(slot_mapping.size(0), rope::kMaxCount);
}

void reshape_and_cache_flash(Tensor key, Tensor value, MutTensor key_cache, MutTensor value_cache,
                             Tensor slot_mapping, std::string_view kv_cache_dtype, Optional<Tensor> k_scale,
                             Optional<Tensor> v_scale) {
  const bool quantises = kv_cache_dtype == "fp8" || kv_cache_dtype == "fp8_e4m3";
  JITOPS_CHECK(quantises || kv_cache_dtype == "auto",
               "kv_cache_dtype must be 'auto', 'fp8' or 'fp8_e4m3', not '", kv_cache_dtype, "'");
  auto view = [&](Named cache) {
    const bool is_bytes = cache->is<uint8_t>();
    const Storage storage = is_bytes ? kDeviceFp8 : storage_of(cache.name, cache.tensor);
    JITOPS_CHECK_TYPE(is_fp8(storage) == quantises, cache.name, " is ", cache->dtype(),
                      ", but kv_cache_dtype is '", kv_cache_dtype, "'");
    return view_cache(cache, Layout::kTokenMajor, storage);
  };
  const CacheView keys = view({"key_cache", key_cache}), values = view({"value_cache", value_cache});
  auto scale = [&](const char* name, Optional<Tensor> given) {
    return quantises ? describe_scale(name, given, keys.heads) : Scale{};
  };

  Writer writer;
  set_pages(writer.params, keys, values);
  set_slots(writer.params.by_token, slot_mapping);
  Source({"key", key}, kThd).into(keys, scale("k_scale", k_scale)).add_to(writer);
  Source({"value", value}, kThd).into(values, scale("v_scale", v_scale)).add_to(writer);
  check_same_tokens({"value", value}, {"key", key});
  writer.launch();
}
JITOPS_EXPORT(reshape_and_cache_flash);

void rope_and_cache(Tensor q, Tensor k, Tensor v, MutTensor key_cache, MutTensor value_cache,
                    Tensor slot_mapping, Tensor pos, Tensor cos, Tensor sin, Optional<Tensor> k_scale,
                    Optional<Tensor> v_scale, bool is_neox, bool flash_layout, Optional<Tensor> offs,
                    MutTensor q_out, MutTensor k_out, Optional<MutTensor> zeros_out, bool upcast_operand,
                    bool writes_all_keys) {
  const Layout value_layout = value_cache.ndim() == 5 ? Layout::kTokenRuns : Layout::kFeatureMajor;
  const CacheView keys =
      view_cache({"key_cache", key_cache}, flash_layout ? Layout::kTokenMajor : Layout::kFeatureRuns);
  const CacheView values =
      view_cache({"value_cache", value_cache}, flash_layout ? Layout::kTokenMajor : value_layout);
  rope::check_data("q", q, kThd);

  Writer writer;
  Params& p = writer.params;
  set_pages(p, keys, values);
  set_slots(p.by_token, slot_mapping);
  p.by_token.positions = rope::describe_per_token("pos", pos, q, rope::Axes(kThd));
  p.by_token.offsets = rope::describe_per_token("offs", offs, q, rope::Axes(kThd));
  p.tables = rope::describe_tables(cos, sin, true);
  p.tables.column_per_pair = cos.size(-1) != q.size(-1);
  const int64_t rotary_width = cos.size(-1) * (p.tables.column_per_pair ? 2 : 1);
  JITOPS_CHECK(rotary_width <= q.size(-1), "cos must be as wide as a head, ", q.size(-1),
               ", or at most half that, but has shape ", cos.shape());
  p.style = is_neox ? rope::kHalves : rope::kInterleaved;
  p.rounds_each_step = !upcast_operand && cos.is<Element>();

  Source({"q", q}, kThd, rotary_width).into({"q_out", q_out}).add_to(writer);
  JITOPS_CHECK(k.ndim() != 3 || k.size(-1) == q.size(-1), "k has shape ", k.shape(), ", but q has ",
               q.shape());
  Source rotated_keys({"k", k}, kThd, rotary_width);
  rotated_keys.channel.only_if_cached = !writes_all_keys;
  rotated_keys.into({"k_out", k_out})
      .into(keys, describe_scale("k_scale", k_scale, keys.heads))
      .add_to(writer);
  Source({"v", v}, kThd).into(values, describe_scale("v_scale", v_scale, keys.heads)).add_to(writer);
  check_same_tokens({"k", k}, {"q", q});
  check_same_tokens({"v", v}, {"q", q});
  rows::check_apart("k_out", k_out, "q_out", q_out);
  if (zeros_out) {
    rows::check_apart("zeros_out", *zeros_out, "q", q);
    rows::check_apart("zeros_out", *zeros_out, "q_out", q_out);
    Source zeros({"q", q}, kThd);
    zeros.channel.input.data = nullptr;
    zeros.into({"zeros_out", *zeros_out}).add_to(writer);
  }
  writer.launch();
}
JITOPS_EXPORT(rope_and_cache);

rope::Indices per_sequence(const char* name, Optional<Tensor> indices, int64_t count) {
  if (!indices) return {};
  JITOPS_CHECK(indices->shape() == rows::shape_of({count}), name, " must have shape [", count, "], not ",
               indices->shape());
  return rope::describe_per_sequence(name, *indices);
}

// `count` is that of the sequences.
Source sequences_of(Named input, const char* bounds_name, Optional<Tensor> bounds, int64_t count,
                    int64_t rotary_width) {
  Source source(input, bounds ? kThd : kBshd, rotary_width);
  source.channel.cu_seqlens = per_sequence(bounds_name, bounds, count + 1);
  JITOPS_CHECK(bounds ? count > 0 || !source.channel.tokens : input->size(0) == count, input.name,
               " has shape ", input->shape(), ", but there are ", count, " sequences");
  return source;
}

void append_kv(Optional<MutTensor> q_out, Tensor q, MutTensor k_cache, MutTensor v_cache, Optional<Tensor> k,
               Optional<Tensor> v, Optional<Tensor> rotary_cos, Optional<Tensor> rotary_sin,
               Optional<Tensor> cache_seqlens, int64_t common_length, Optional<Tensor> cache_batch_idx,
               Optional<Tensor> block_table, Optional<Tensor> cu_seqlens_q, Optional<Tensor> cu_seqlens_k_new,
               Optional<Tensor> rotary_seqlens, bool rotary_interleaved, bool queries_advance,
               Optional<Tensor> k_descale, Optional<Tensor> v_descale) {
  const CacheView keys = view_cache({"k_cache", k_cache}), values = view_cache({"v_cache", v_cache});
  rope::check_data("q", q, cu_seqlens_q ? kThd : kBshd);
  const int64_t count = cu_seqlens_q ? cu_seqlens_q->numel() - 1 : q.size(0);
  JITOPS_CHECK(count >= 0 && count <= rope::kMaxCount,
               "cu_seqlens_q must have an entry more than there are sequences");
  JITOPS_CHECK(common_length >= 0, "cache_seqlens must not be negative, and is ", common_length);

  Writer writer;
  Params& p = writer.params;
  BySequence& sequences = p.by_sequence;
  p.appends = true, sequences.count = count, sequences.length = common_length;
  sequences.lengths = per_sequence("cache_seqlens", cache_seqlens, count);
  sequences.rotary_lengths = per_sequence("rotary_seqlens", rotary_seqlens, count);
  sequences.cache_rows = per_sequence("cache_batch_idx", cache_batch_idx, count);
  if (block_table) {
    JITOPS_CHECK(block_table->ndim() == 2, "block_table must be [sequences, pages], but has shape ",
                 block_table->shape());
    sequences.table = {block_table->raw_data(), block_table->stride(1), block_table->stride(0),
                       rope::is_int64("block_table", *block_table)};
    sequences.table_rows = rows::smaller(block_table->size(0), UINT32_MAX),
    sequences.table_width = block_table->size(1);
  }
  const Named rows_of_cache = block_table ? Named{"block_table", *block_table} : keys.named;
  JITOPS_CHECK(cache_batch_idx || rows_of_cache->size(0) >= count, rows_of_cache.name, " has shape ",
               rows_of_cache->shape(), ", but there are ", count, " sequences");

  int64_t rotary_width = 0;
  if (q_out) {
    p.tables = rope::describe_tables(*rotary_cos, *rotary_sin, true, "rotary_cos", "rotary_sin");
    p.style = rotary_interleaved ? rope::kInterleaved : rope::kHalves;
    rotary_width = 2 * rotary_cos->size(-1);
    JITOPS_CHECK(rotary_width <= q.size(-1), "rotary_cos has shape ", rotary_cos->shape(),
                 ", but a head has only ", q.size(-1) / 2, " pairs");
    Source queries = sequences_of({"q", q}, "cu_seqlens_q", cu_seqlens_q, count, rotary_width);
    queries.channel.advances = queries_advance;
    queries.into({"the rotated q", *q_out}).add_to(writer);
  }
  if (k) {
    set_pages(p, keys, values);
    // The kernel takes a null table for none, and one without entries has no room.
    if (block_table && !block_table->numel()) p.blocks = 0;
    auto add = [&](Named input, int64_t rotated, const CacheView& view, const char* scale_name,
                   Optional<Tensor> scale) {
      sequences_of(input, "cu_seqlens_k_new", cu_seqlens_k_new, count, rotated)
          .into(view,
                is_fp8(view.cache.storage) ? describe_scale(scale_name, scale, view.heads, count) : Scale{})
          .add_to(writer);
    };
    add({"k", *k}, rotary_width, keys, "k_descale", k_descale);
    add({"v", *v}, 0, values, "v_descale", v_descale);
    check_same_tokens({"v", *v}, {"k", *k});
  }
  writer.launch();
}
JITOPS_EXPORT(append_kv);

}  // namespace
