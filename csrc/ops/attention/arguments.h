// What the forward and the backward export share: checking a call, describing it, and its padding.
#pragma once

#include "checks.h"
#include "kind.h"
#include "padding.h"
#include "sequences.h"
#include "sinks.h"

namespace attention {

// Tensors are [B, S, H, D], or [total, H, D] if packed. Packed sequences start at their offsets, unless
// they have starts of their own.
struct Arguments {
  Tensor q, k, v;
  Optional<Tensor> query_offsets;
  Optional<Tensor> packed_key_offsets, batch_key_offsets;  // one argument, which has two names in Python
  Optional<Tensor> query_starts, key_starts;
  Optional<Tensor> bias, slopes, seed, sinks;
  float scale;
  int64_t left, right;  // -1 for no bound
  bool top_left;
  float soft_cap, dropout;
};

// A checked call.
class Call {
 public:
  explicit Call(const Arguments& arguments) : a_(arguments), packed_(arguments.q.ndim() == 3) {
    describe_sizes();
    describe_sequences();
    problem.q = rows<const Element>("q", a_.q, problem.queries, problem.heads, problem.head_qk);
    problem.k = rows<const Element>("k", a_.k, problem.keys, problem.key_heads, problem.head_qk);
    problem.v = rows<const Element>("v", a_.v, problem.keys, problem.key_heads, problem.head_v);
    problem.scale = checked_scale("softmax_scale", a_.scale);
    problem.left = window_side(a_.left, problem.queries.rows, problem.keys.rows);
    problem.right = window_side(a_.right, problem.queries.rows, problem.keys.rows);
    problem.top_left = a_.top_left;
    describe_extras();
  }

  Problem problem{};
  Extras extras{};

  bool is_empty() const { return !problem.batch || !problem.queries.rows || !problem.keys.rows; }

  // Checks a tensor with a row for each of the sequences' rows, and counts it toward Problem::aligned.
  template <class Type>
  Rows<Type> rows(const char* name, Tensor tensor, const Sequences& sequences, int heads, int width) {
    const int64_t sizes[] = {problem.batch, sequences.rows, heads, width};
    check_shape(name, tensor, {sizes + packed_, 4 - packed_});
    rows::check_dtype<Element>(name, tensor);
    if (tensor.numel()) {
      check_adjacent_features(name, tensor);
      problem.aligned &= rows::is_vectorised(tensor, 16 / sizeof(Element));
    }
    return {const_cast<Type*>(tensor.data<Element>()), stride_of(tensor, -4), stride_of(tensor, -3),
            stride_of(tensor, -2)};
  }

  // The same for [B, H, S], or [H, total] if packed.
  template <class Type>
  Rows<Type> row_values(const char* name, Tensor tensor) const {
    const int64_t sizes[] = {problem.batch, problem.heads, problem.queries.rows};
    check_shape(name, tensor, {sizes + packed_, 3 - packed_});
    rows::check_dtype<float>(name, tensor);
    return {const_cast<Type*>(tensor.data<float>()), stride_of(tensor, -3), stride_of(tensor, -1),
            stride_of(tensor, -2)};
  }

  Scores<float> grad_bias(MutTensor tensor) const {
    JITOPS_CHECK(a_.bias, "dbias is given, but bias is not");
    const int64_t sizes[] = {problem.batch, problem.heads, packed_ ? a_.bias->size(2) : problem.queries.rows,
                             packed_ ? a_.bias->size(3) : problem.keys.rows};
    check_shape("dbias", tensor, {sizes, 4});
    rows::check_dtype<float>("dbias", tensor);
    return scores(tensor.data<float>(), tensor);
  }

  // `tensors` lists the outputs, then the inputs that Arguments lacks.
  template <int Count>
  void check_outputs(int outputs, const Named (&tensors)[Count]) const {
    const Named inputs[] = {{"q", a_.q}, {"k", a_.k}, {"v", a_.v}, {"bias", a_.bias}};
    for (int i = 0; i < outputs; ++i) {
      if (!tensors[i].tensor) continue;
      rows::check_writable(tensors[i].name, *tensors[i].tensor);
      for (int j = i + 1; j < Count + 4; ++j)
        if (const Named& other = j < Count ? tensors[j] : inputs[j - Count]; other.tensor)
          rows::check_apart(tensors[i].name, *tensors[i].tensor, other.name, *other.tensor);
    }
  }

  // The host cannot tell whether packed sequences fit their bias, so they are cut to fit on the device.
  void cut_to_bias(Problem& problem) const {
    if (!packed_ || !a_.bias) return;
    static jitops::Kernel<ShorteningParams> shorten("padding", "shorten_sequences");
    const int64_t offsets = problem.batch + 1;
    auto* first = static_cast<int32_t*>(jitops::workspace(2 * offsets * sizeof(int32_t)));
    shorten({2, 1}, {{problem.queries, problem.keys},
                     {extras.bias_queries, extras.bias_keys},
                     {first, first + offsets},
                     problem.batch});
    problem.queries.offsets = first, problem.keys.offsets = first + offsets;
  }

  // Gives zeros, and an LSE of -inf, to the rows that run() leaves out. In an empty call, that is all, and
  // those in a sequence get the LSE of their sink.
  template <int Count>
  void fill_padding(const Problem& problem, const PaddedTensor (&tensors)[Count],
                    uint32_t* counter = nullptr) const {
    static jitops::Kernel<PaddingParams> fill("padding", "fill_padding");
    PaddingParams p{{}, problem.batch, is_empty(), problem.aligned, counter, extras.sinks};
    int64_t count = 0, steps = 0;
    for (const PaddedTensor& tensor : tensors) {
      if (!p.everything && !tensor.sequences.offsets) continue;
      p.tensors[count++] = tensor;
      const int64_t own = rows::ceil_div(tensor.sequences.rows, kPaddingRows) * (packed_ ? 1 : problem.batch);
      steps = own > steps ? own : steps;
    }
    fill({{rows::smaller(steps, 4 * jitops::multiprocessors()), count}, kPaddingThreads, 0, true}, p);
  }

 private:
  template <class Type>
  static Scores<Type> scores(Type* data, Tensor tensor) {
    return {data, stride_of(tensor, -4), stride_of(tensor, -3), stride_of(tensor, -2), stride_of(tensor, -1)};
  }

  static int head_size(const char* name, Tensor tensor, int widest) {
    const int64_t size = tensor.size(-1);
    JITOPS_CHECK(size > 0 && size <= widest && size % 8 == 0, name, " has heads of size ", size,
                 ", but this variant takes positive multiples of 8 up to ", widest);
    return int(size);
  }

  void describe_sizes() {
    const Tensor q = a_.q, k = a_.k, v = a_.v;
    JITOPS_CHECK((packed_ || q.ndim() == 4) && k.ndim() == q.ndim() && v.ndim() == q.ndim(),
                 "q, k and v must all be [B, S, H, D] or all [total, H, D], but have shapes ", q.shape(),
                 ", ", k.shape(), " and ", v.shape());
    count_heads(q, "k", k, problem.heads, problem.key_heads);
    problem.head_qk = head_size("q", q, kHeadQK), problem.head_v = head_size("v", v, kHeadV);
    problem.aligned = true;
  }

  const int32_t* offsets(const char* name, Optional<Tensor> tensor) const {
    return checked_integers(name, tensor, problem.batch + 1);
  }

  void describe_sequences() {
    Sequences &queries = problem.queries, &keys = problem.keys;
    queries.rows = count_of("q", a_.q.size(-3), "rows"), keys.rows = count_of("k", a_.k.size(-3), "rows");
    if (packed_) {
      JITOPS_CHECK(!a_.batch_key_offsets, "packed sequences take cu_seqlens_k, not cu_seqlens_kv");
      JITOPS_CHECK(a_.query_offsets && a_.packed_key_offsets,
                   "packed sequences need cu_seqlens_q and cu_seqlens_k");
      JITOPS_CHECK(a_.query_offsets->numel(), "cu_seqlens_q is empty, but must have batch + 1 offsets");
    } else {
      JITOPS_CHECK(!a_.query_starts && !a_.key_starts, "only packed sequences have padded offsets");
      JITOPS_CHECK(!a_.packed_key_offsets, "a batch takes cu_seqlens_kv, not cu_seqlens_k");
    }
    problem.batch = count_of("q", packed_ ? a_.query_offsets->numel() - 1 : a_.q.size(0), "sequences");
    queries.offsets = offsets("cu_seqlens_q", a_.query_offsets);
    keys.offsets = packed_ ? offsets("cu_seqlens_k", a_.packed_key_offsets)
                           : offsets("cu_seqlens_kv", a_.batch_key_offsets);
    if (packed_) {
      queries.starts = a_.query_starts ? offsets("cu_seqlens_q_padded", a_.query_starts) : queries.offsets;
      keys.starts = a_.key_starts ? offsets("cu_seqlens_k_padded", a_.key_starts) : keys.offsets;
    }
    check_tiles(tile_count(queries.rows > keys.rows ? queries : keys, problem.batch, 64), problem.batch,
                problem.heads);
  }

  void describe_bias(Tensor bias) {
    const int64_t sizes[] = {problem.batch, problem.heads, problem.queries.rows, problem.keys.rows};
    bool fits = bias.ndim() == 4;
    for (int i = 0; fits && i < (packed_ ? 2 : 4); ++i) fits = bias.size(i) == sizes[i] || bias.size(i) == 1;
    JITOPS_CHECK(fits, "bias has shape ", bias.shape(), ", which does not broadcast to ",
                 packed_ ? "[B, H, max_seqlen_q, max_seqlen_k] with [B, H] = " : "[B, H, Sq, Sk] = ",
                 jitops::Shape{sizes, packed_ ? 2 : 4});
    extras.float_bias = bias.is<float>();
    JITOPS_CHECK_TYPE(extras.float_bias || bias.is<Element>(), "bias must be float32 or ",
                      jitops::dtype_of<Element>, ", not ", bias.dtype());
    extras.bias = scores(bias.raw_data(), bias);
    extras.bias_queries = packed_ ? rows::smaller(bias.size(2), kUnbounded) : problem.queries.rows;
    extras.bias_keys = packed_ ? rows::smaller(bias.size(3), kUnbounded) : problem.keys.rows;
  }

  void describe_extras() {
    extras.soft_cap = checked_soft_cap("logits_soft_cap", a_.soft_cap);
    JITOPS_CHECK(a_.dropout >= 0 && a_.dropout < 1, "dropout_p must be at least 0 and below 1, and is ",
                 a_.dropout);
    extras.dropout = a_.dropout;
    if (a_.bias) describe_bias(*a_.bias);
    extras.slopes = checked_slopes(a_.slopes, problem.batch, problem.heads);
    extras.sinks = checked_sinks("sink_ptr", a_.sinks, problem.heads);
    if (a_.dropout == 0) return;
    JITOPS_CHECK(a_.seed && a_.seed->numel() == 1, "dropout needs a dropout_seed of one element");
    rows::check_dtype<int64_t>("dropout_seed", *a_.seed);
    extras.seed = a_.seed->data<int64_t>();
  }

  const Arguments a_;
  const bool packed_;
};

}  // namespace attention
