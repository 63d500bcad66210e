// Starts the paged kernels: one that decodes, one that prefills, and the merge of what they split.
#pragma once

#include <jitops/rows/host.h>

#include "../padding.h"
#include "plan.h"

namespace attention::paged {

// Of one sequence and one key head.
inline int64_t most_rows(const Params& p) {
  const int queries =
      p.queries.offsets ? jitops::rows::smaller(p.most_queries, p.queries.rows) : p.queries.rows;
  return int64_t(queries > 0 ? queries : 1) * (p.heads / p.key_heads);
}

class Launches {
 public:
  // A sequence of up to `decode_rows` rows decodes, since its time goes to reading keys. Any other prefills.
  Launches(const Params& p, int decode_rows) : p_(p), plan_{p} {
    const int group = p.heads / p.key_heads;
    JITOPS_CHECK(int64_t(p.queries.rows) * group < kRowLimit, "q has ", p.queries.rows, " rows and ", group,
                 " heads for each key head, but their product must be below 2^30");
    if (p.fills_padding && p.queries.offsets) fill_padding();
    plan_.group = Divisor::of(group), plan_.page = Divisor::of(p.pages.table ? p.pages.size : kUnbounded);
    plan_.chunk = Divisor::of(p.chunk ? p.chunk : 1);
    plan_.whole_chunks = p.aligned && has_whole_chunks(p.k, p.head_qk) && has_whole_chunks(p.v, p.head_v);
    plan_.reads_lengths = p.queries.offsets || p.keys.starts || p.keys.ends || p.keys.offsets || p.keys.tails;
    prefills_ = most_rows(p) > decode_rows;
    plan_.decode_rows = !prefills_                                       ? INT32_MAX
                        : !p.queries.offsets || has_few_long_sequences() ? 0
                                                                         : decode_rows;
  }

  // T is the kernel's tiling, and start(launch, plan) launches it.
  template <class T, class Start>
  void decode(Start&& start) {
    if (!p_.batch || !p_.queries.rows || !plan_.decode_rows) return;
    const int group = plan_.group.value;
    const int64_t usual_rows =
        prefills_ ? smaller(group, plan_.decode_rows) : smaller(most_rows(p_), mean_queries() * group);
    const int tile_columns = smaller(ceil_div(usual_rows, T::kRows), kMostTileColumns);
    plan_.tile_columns = Divisor::of(tile_columns);

    const int64_t columns = p_.key_heads * tile_columns;
    const int64_t tiles = smaller(p_.batch * ceil_div(most_rows(p_), T::kRows * tile_columns), 1 << 20);
    const bool splits = may_split(kShortCache);
    const int64_t useful = tiles * (splits ? p_.keys.capacity / T::kStep : 1);
    const int64_t fitting = T::kResident * jitops::multiprocessors() / columns,
                  shares = smaller(fitting ? fitting : 1, useful);
    provide(splits && shares > 1 ? 2 * columns * shares : 0, T::kRows, 0);
    start(jitops::Launch{{tile_columns, p_.key_heads, shares}, T::kThreads, T::kSharedBytes, true}, plan_);
    merge(smaller(usual_rows, T::kRows));
  }

  template <class T, class Start>
  void prefill(Start&& start) {
    static jitops::Kernel<Plan> list("list", "list");
    if (!p_.batch || !p_.queries.rows || !prefills_) return;
    const int blocks = T::kResident * jitops::multiprocessors();
    const int64_t rows = int64_t(p_.queries.rows) * plan_.group.value * (p_.queries.starts ? 1 : p_.batch);
    const int64_t tiles =
        (rows / T::kRows + smaller(p_.batch, rows / (plan_.decode_rows + 1))) * p_.key_heads;
    JITOPS_CHECK(tiles < 1 << 30, "attention cannot take ", tiles, " tiles in one call");
    // A tile is split if it has twice a block's share of all tiles' keys. Each has at least its own queries'.
    const double least_keys = plan_.reads_lengths ? mean_queries() - 1 : p_.keys.capacity;
    const double least_share = least_keys * (rows / T::kRows * p_.key_heads) / blocks;
    const bool splits = may_split(2 * kLeastPrefillPart - 1) && p_.keys.capacity >= 2 * least_share;
    const int capacity = tiles + splits * blocks,
              per_wave = smaller(ceil_div(tiles, p_.batch), JITOPS_WAVE_SIZE);
    plan_.list = {nullptr, nullptr, capacity, per_wave, blocks, T::kStep, Divisor::of(T::kRows)};
    provide(splits * blocks, T::kRows, capacity);

    list({smaller(capacity / per_wave + 1, 16 * jitops::multiprocessors()), JITOPS_WAVE_SIZE, 0, true},
         plan_);
    start(jitops::Launch{blocks, T::kThreads, T::kSharedBytes, true}, plan_);
    merge(smaller(most_rows(p_), T::kRows));
  }

 private:
  static constexpr int kMostTileColumns = 16;
  static int64_t smaller(int64_t a, int64_t b) { return jitops::rows::smaller(a, b); }
  static int64_t ceil_div(int64_t a, int64_t b) { return jitops::rows::ceil_div(a, b); }

  static bool has_whole_chunks(const Rows<const Stored>& cache, int width) {
    const uint64_t lengths = cache.batch_stride | cache.row_stride | cache.head_stride | width;
    return (reinterpret_cast<uintptr_t>(cache.data) | lengths * sizeof(Stored)) % 16 == 0;
  }

  int64_t mean_queries() const {
    return p_.queries.starts ? ceil_div(p_.queries.rows, p_.batch) : p_.queries.rows;
  }

  // The few that decode among them are then not worth a launch, unless each must take the same kernel always.
  bool has_few_long_sequences() const {
    return p_.splits != 1 && p_.batch && p_.batch <= 16 && mean_queries() * plan_.group.value >= 512;
  }

  // A captured call's lengths may grow, so only the cache's own size bounds them.
  bool may_split(int keys) const { return p_.splits != 1 && p_.keys.capacity > keys; }

  // One allocation serves all of a kernel's needs.
  void provide(int slots, int rows, int64_t listed) {
    Parts& parts = plan_.parts = {nullptr, nullptr, nullptr, slots, rows};
    plan_.p.splits = slots ? p_.splits : 1;
    auto lay_out = [&](char* memory) {
      int64_t used = 0;
      auto take = [&](auto*& pointer, int64_t bytes) {
        if (memory) pointer = reinterpret_cast<decltype(+pointer)>(memory + used);
        used += ceil_div(bytes, 256) * 256;
      };
      take(parts.records, slots * sizeof(Part)), take(parts.masses, sizeof(Mass) * slots * rows);
      take(parts.sums, sizeof(float) * slots * rows * kHeadV);
      take(plan_.list.pieces, listed * kListedBytes),
          take(plan_.list.counts, listed ? sizeof(List::Counts) : 0);
      return used;
    };
    lay_out(static_cast<char*>(jitops::workspace(lay_out(nullptr))));
  }

  // A part gets a block for each 1,024 of its usual sums, as far as the GPU holds them all at once.
  void merge(int64_t usual_rows) const {
    static jitops::Kernel<Plan> kernel("merge", "merge");
    const int64_t pairs = ceil_div(plan_.parts.slots, 2);
    if (!pairs) return;
    const int64_t blocks = smaller(ceil_div(usual_rows * kHeadV, 8 * kMergeThreads),
                                   ceil_div(8 * jitops::multiprocessors(), pairs));
    kernel({{blocks, pairs}, kMergeThreads, 0, true}, plan_);
  }

  void fill_padding() const {
    static jitops::Kernel<PaddingParams> fill("padding", "fill_padding");
    const int64_t steps = ceil_div(p_.queries.rows, kPaddingRows) * (p_.queries.starts ? 1 : p_.batch);
    const PaddedTensor tensor{p_.queries, p_.out, p_.lse, p_.heads, int(ceil_div(p_.head_v, 8) * 8)};
    fill({smaller(steps, 4 * jitops::multiprocessors()), kPaddingThreads, 0, true},
         {{tensor}, p_.batch, !p_.batch, true});
  }

  const Params& p_;
  Plan plan_;
  bool prefills_;
};

}  // namespace attention::paged
