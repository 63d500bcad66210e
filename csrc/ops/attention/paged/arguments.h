// What the paged exports share: checking a call, describing it, and running it.
#pragma once

#include "../checks.h"
#include "../sequences.h"
#include "../sinks.h"
#include "copy_rows.h"
#include "params.h"

namespace attention::paged {

inline constexpr int kGroup = 8;  // the kernels take the rows of q and out in runs of this many elements

inline int64_t clamped(int64_t value, int64_t low, int64_t high) {
  return value < low ? low : value > high ? high : value;
}

// How many sequences these running totals describe.
inline int batch_of(const char* name, Tensor offsets) {
  JITOPS_CHECK(offsets.numel(), name, " is empty, but must have batch + 1 offsets");
  return count_of(name, offsets.numel() - 1, "sequences");
}

// A checked call. Construct it, describe its queries and then its keys, set the rest of `p`, and run it.
class Call {
 public:
  // q and out are [total, H, D] if packed, or else [B, S, H, D]. k and v are [blocks, page, Hk, D].
  Call(Tensor q, Named k, Named v, Named out, bool packed, int batch)
      : q_(q), k_(k), v_(v), out_(out), packed_(packed) {
    JITOPS_CHECK(q.ndim() == 4 - packed, "q must be ", packed ? "[total, H, D]" : "[B, S, H, D]",
                 ", but has shape ", q.shape());
    p.batch = batch;
    p.queries.rows = count_of("q", q.size(-3), "rows");
    describe_cache();
    const int64_t sizes[] = {batch, p.queries.rows, p.heads, p.head_v};
    check_shape(out.name, *out.tensor, {sizes + packed, 4 - packed});
    rows::check_dtype<Element>(out.name, *out.tensor);
    rows::check_writable(out.name, *out.tensor);
    for (const Named& input : {Named{"q", q}, k, v})
      rows::check_apart(out.name, *out.tensor, input.name, *input.tensor);
    JITOPS_CHECK_TYPE(q.is<Element>() || q.is<Stored>(), "q is ", q.dtype(), ", but must have the dtype of ",
                      out.name, " (", jitops::dtype_of<Element>, ") or of ", k.name, " (",
                      jitops::dtype_of<Stored>, ")");
  }

  Params p{};

  void pack_queries(const int32_t* offsets, const int32_t* starts = nullptr) {
    p.queries.offsets = offsets, p.queries.starts = starts ? starts : offsets;
  }

  // The table has a row for each sequence, unless there are entries to pick rows by.
  void look_up_in(const char* name, Tensor table, const int32_t* entries = nullptr) {
    JITOPS_CHECK(table.ndim() == 2 && (entries || table.size(0) >= p.batch), name, " has shape ",
                 table.shape(), ", but must be [sequences, pages] with a row for each of ", p.batch,
                 " sequences");
    rows::check_dtype<int32_t>(name, table);
    if (table.size(0) && table.size(1) > 1) check_adjacent_features(name, table);
    look_up_in(table.data<int32_t>(), stride_of(table, 0), count_of(name, table.size(0), "rows"),
               table.size(1));
    p.pages.entries = entries;
  }

  void look_up_in(const int32_t* table, int64_t stride, int entry_count, int64_t width) {
    p.pages.table = table, p.pages.stride = stride, p.pages.entry_count = entry_count;
    p.keys.capacity = int(rows::smaller(rows::smaller(width, kUnbounded) * page_size(), kUnbounded - 1));
  }

  // A block holds a whole sequence.
  void take_blocks(const int32_t* entries) {
    JITOPS_CHECK(entries || p.pages.block_count >= p.batch, k_.name, " has shape ", k_.tensor->shape(),
                 ", but must have an entry for each of ", p.batch, " sequences");
    p.pages.entries = entries, p.pages.entry_count = p.pages.block_count;
    p.keys.capacity = int(page_size());
  }

  void set_window(int64_t left, int64_t right) {
    p.left = window_side(left, p.queries.rows, p.keys.capacity);
    p.right = window_side(right, p.queries.rows, p.keys.capacity);
  }

  void set_splits(const char* name, int64_t splits) {
    JITOPS_CHECK(splits >= 0, name, " must be 0 or more, not ", splits);
    p.splits = int(rows::smaller(splits, kUnbounded));
  }

  Rows<const float> descale(const char* name, Optional<Tensor> tensor) const {
    if (!tensor) return {};
    rows::check_dtype<float>(name, *tensor);
    bool is_one_number = tensor->numel() > 0;
    for (int dim = -tensor->ndim(); dim < 0; ++dim) is_one_number &= !stride_of(*tensor, dim);
    const int64_t sizes[] = {p.batch, p.key_heads};
    const jitops::Shape each{sizes, 2};
    JITOPS_CHECK(is_one_number || tensor->shape() == each, name, " has shape ", tensor->shape(),
                 ", but must have one element or the shape ", each);
    return {tensor->data<float>(), stride_of(*tensor, -2), 0, stride_of(*tensor, -1)};
  }

  void set_descales(Optional<Tensor> q, Optional<Tensor> k, Optional<Tensor> v) {
    p.descales = {descale("q_descale", q), descale("k_descale", k), descale("v_descale", v)};
  }

  // Servers pass their layer's scales whatever the dtypes are, to functions that apply them to fp8 alone.
  void keep_descales_of_fp8() {
    if (q_.is<Element>()) p.descales.q = {};
    if (!kIsQuantised) p.descales.k = p.descales.v = {};
  }

  // [B, H, S], or [H, total] if packed. With `heads_last`, those two dimensions swap.
  void set_lse(const char* name, Optional<MutTensor> lse, bool heads_last = false) {
    if (!lse) return;
    const int row_dim = -1 - heads_last, head_dim = -2 + heads_last;
    int64_t sizes[3] = {p.batch};
    sizes[3 + row_dim] = p.queries.rows, sizes[3 + head_dim] = p.heads;
    check_shape(name, *lse, {sizes + packed_, 3 - packed_});
    rows::check_dtype<float>(name, *lse);
    rows::check_writable(name, *lse);
    rows::check_apart(name, *lse, out_.name, *out_.tensor);
    p.lse = {lse->data<float>(), stride_of(*lse, -3), stride_of(*lse, row_dim), stride_of(*lse, head_dim)};
  }

  // The maximum is the caller's, and may be anything.
  void run(int64_t most_queries) {
    check_tiles(tile_count(p.queries, p.batch, 64), p.batch, p.heads);
    p.most_queries = int(rows::smaller(clamped(most_queries, 1, kUnbounded), p.queries.rows));
    const Tensor out = *out_.tensor;
    if (!out.numel()) return;
    const StridedBytes q_rows = grouped(q_), out_rows = grouped(out);
    if (q_.is<Element>())
      p.q = rows_of<const Element>(q_rows);
    else
      p.coded_q = rows_of<const Stored>(q_rows);
    p.out = rows_of<Element>(out_rows);
    paged::run(p);
    if (out_rows.data != out.raw_data()) copy(bytes_of(out), out_rows, out);
  }

 private:
  int64_t page_size() const { return k_.tensor->size(1); }

  static StridedBytes bytes_of(Tensor tensor) {
    StridedBytes bytes{static_cast<char*>(const_cast<void*>(tensor.raw_data())), {}, int(tensor.size(-1))};
    for (int i = 0; i < 4; ++i) bytes.strides[i] = stride_of(tensor, i - 4) * tensor.dtype().bytes();
    return bytes;
  }

  template <class Type>
  static Rows<Type> rows_of(const StridedBytes& bytes) {
    constexpr int64_t kSize = sizeof(Type);
    return {reinterpret_cast<Type*>(bytes.data), bytes.strides[0] / kSize, bytes.strides[1] / kSize,
            bytes.strides[2] / kSize};
  }

  static void copy(const StridedBytes& to, const StridedBytes& from, Tensor like) {
    static jitops::Kernel<CopyParams> copy_rows("copy_rows", "copy_rows");
    const int64_t count = like.numel() / like.size(-1);
    const int64_t blocks = rows::ceil_div(count, kCopyThreads / kCopyRowThreads);
    copy_rows({rows::smaller(blocks, 8 * jitops::multiprocessors()), kCopyThreads},
              {to, from, count, int(like.size(-3)), int(like.size(-2)), like.dtype().bytes()});
  }

  // The tensor itself if its rows are whole, aligned groups, or else a copy that is padded to those. An
  // output is copied too, since the kernels may leave some of its rows alone.
  static StridedBytes grouped(Tensor tensor) {
    if (rows::is_vectorised(tensor, kGroup)) return bytes_of(tensor);
    StridedBytes padded{nullptr, {}, int(rows::ceil_div(tensor.size(-1), kGroup) * kGroup)};
    int64_t bytes = padded.strides[3] = tensor.dtype().bytes();
    bytes *= padded.width;
    for (int dim = -2; dim >= -tensor.ndim(); --dim)
      padded.strides[4 + dim] = tensor.size(dim) > 1 ? bytes : 0, bytes *= tensor.size(dim);
    padded.data = static_cast<char*>(jitops::workspace(bytes));
    copy(padded, bytes_of(tensor), tensor);
    return padded;
  }

  Rows<const Stored> cache_rows(const Named& cache, int widest) {
    const Tensor tensor = *cache.tensor;
    JITOPS_CHECK(tensor.size(3) > 0 && tensor.size(3) <= widest, cache.name, " has heads of size ",
                 tensor.size(3), ", but must have from 1 to ", widest);
    rows::check_dtype<Stored>(cache.name, tensor);
    if (tensor.numel()) {
      if (tensor.size(3) > 1) check_adjacent_features(cache.name, tensor);
      p.aligned &= rows::is_vectorised(tensor, kGroup);
    }
    return rows_of<const Stored>(bytes_of(tensor));
  }

  void describe_cache() {
    const Tensor k = *k_.tensor, v = *v_.tensor;
    for (const Named& cache : {k_, v_})
      JITOPS_CHECK(cache.tensor->ndim() == 4, cache.name, " must be [blocks, page, Hk, D], but has shape ",
                   cache.tensor->shape());
    count_heads(q_, k_.name, k, p.heads, p.key_heads);
    check_shape(k_.name, k, rows::shape_of({k.size(0), k.size(1), k.size(2), q_.size(-1)}));
    check_shape(v_.name, v, rows::shape_of({k.size(0), k.size(1), k.size(2), v.size(3)}));
    p.aligned = true;
    p.k = cache_rows(k_, kHeadQK), p.head_qk = int(k.size(3));
    p.v = kIsLatent ? p.k : cache_rows(v_, kHeadV), p.head_v = kIsLatent ? kHeadV : int(v.size(3));
    p.pages.block_count = count_of(k_.name, k.size(0), "blocks", INT32_MAX);
    p.pages.size = count_of(k_.name, k.size(1), "rows in a block");
    p.pages.size += !p.pages.size;  // the capacity is then 0, and nothing divides by 0
    p.keys.unit = 1;
  }

  const Tensor q_;
  const Named k_, v_, out_;
  const bool packed_;
};

}  // namespace attention::paged
