// Starts the paged kernels: one that decodes, one that prefills, and the merge of what they split.
#pragma once

#include <jitops/rows/host.h>

#include "../padding.h"
#include "plan.h"

namespace attention::paged {

// A kernel, and what its launch must know of its tiling.
struct Tiled {
  jitops::Kernel<Plan> kernel;
  int rows, step, threads, shared_bytes, resident;

  template <class T>
  static constexpr Tiled of(const char* name) {
    return {{name, name}, T::kRows, T::kStep, T::kThreads, T::kSharedBytes, T::kResident};
  }

  int64_t blocks_to_fill_a_gpu() const { return int64_t(resident) * jitops::multiprocessors(); }
  void operator()(int64_t blocks, const Plan& plan) {
    kernel({blocks, threads, uint32_t(shared_bytes), true}, plan);
  }
};

// Of one sequence and one key head.
inline int64_t most_rows(const Params& p) {
  const int queries =
      p.queries.offsets ? jitops::rows::smaller(p.most_queries, p.queries.rows) : p.queries.rows;
  return int64_t(queries > 0 ? queries : 1) * (p.heads / p.key_heads);
}

class Launches {
 public:
  Launches(const Params& p, Tiled& decode, Tiled* prefill) : p_(p), plan_{p} {
    const int group = p.heads / p.key_heads;
    JITOPS_CHECK(int64_t(p.queries.rows) * group < kRowLimit, "q has ", p.queries.rows, " rows and ", group,
                 " heads for each key head, but their product must be below 2^30");
    if (p.fills_padding && p.queries.offsets) fill_padding();
    if (!p.batch || !p.queries.rows) return;
    plan_.group = Divisor::of(group), plan_.page = Divisor::of(p.pages.table ? p.pages.size : kUnbounded);
    plan_.decode_rows = prefill ? kDecodeRows : INT32_MAX;
    const int64_t usual_rows =
        prefill ? smaller(group, kDecodeRows) : smaller(most_rows(p), mean_queries() * group);
    plan_.tile_columns = smaller(ceil_div(usual_rows, decode.rows), kMostTileColumns);

    const bool decodes = !prefill || p.queries.offsets || most_rows(p) <= kDecodeRows;
    const int64_t decode_blocks = decodes ? blocks_to_decode(decode) : p.key_heads * plan_.tile_columns;
    const int64_t prefill_blocks = prefill ? prefill->blocks_to_fill_a_gpu() : 0;
    Merge merge{};
    if (decodes && may_split(4 * decode.step) && decode_blocks > p.key_heads * plan_.tile_columns)
      merge.parts[0] = {{}, {}, {}, int(2 * decode_blocks), decode.rows};
    if (prefill && may_split(2 * kLeastPrefillPart - prefill->step))
      merge.parts[1] = {{}, {}, {}, int(prefill_blocks), prefill->rows};
    provide(merge, prefill);

    run(decode, decode_blocks, merge.parts[0]);
    if (prefill) run(*prefill, prefill_blocks, merge.parts[1]);
    run_merge(merge, usual_rows);
  }

 private:
  static constexpr int kMostTileColumns = 16;
  static int64_t smaller(int64_t a, int64_t b) { return jitops::rows::smaller(a, b); }
  static int64_t ceil_div(int64_t a, int64_t b) { return jitops::rows::ceil_div(a, b); }

  int64_t mean_queries() const {
    return p_.queries.starts ? ceil_div(p_.queries.rows, p_.batch) : p_.queries.rows;
  }

  // A captured call's lengths may grow, so only the cache's own size bounds them.
  bool may_split(int keys) const { return p_.splits != 1 && p_.keys.capacity > keys; }

  int64_t blocks_to_decode(const Tiled& decode) const {
    const int64_t columns = p_.key_heads * plan_.tile_columns;
    const int64_t tiles = p_.batch * ceil_div(most_rows(p_), decode.rows * plan_.tile_columns);
    const int64_t useful =
        smaller(tiles, 1 << 20) * (p_.splits == 1 ? 1 : p_.keys.capacity / (4 * decode.step) + 1);
    const int64_t shares = smaller(decode.blocks_to_fill_a_gpu() / columns, useful);
    return columns * (shares ? shares : 1);
  }

  // One allocation serves all needs.
  void provide(Merge& merge, bool counter) {
    auto lay_out = [&](char* memory) {
      int64_t used = 0;
      auto take = [&](auto*& pointer, int64_t count) {
        if (memory && count) pointer = reinterpret_cast<decltype(+pointer)>(memory + used);
        used += ceil_div(count * sizeof *pointer, 256) * 256;
      };
      take(plan_.claimed, counter);
      for (Parts& parts : merge.parts) {
        const int64_t rows = int64_t(parts.slots) * parts.rows;
        take(parts.records, parts.slots), take(parts.masses, rows), take(parts.sums, rows * kHeadV);
      }
      return used;
    };
    lay_out(static_cast<char*>(jitops::workspace(lay_out(nullptr))));
  }

  void run(Tiled& kernel, int64_t blocks, const Parts& parts) {
    plan_.parts = parts, plan_.p.splits = parts.slots ? p_.splits : 1;
    kernel(blocks, plan_);
  }

  void run_merge(Merge& merge, int64_t usual_rows) {
    static jitops::Kernel<Plan, Merge> kernel("merge", "merge");
    constexpr int kFloatsPerWave = 16 * JITOPS_WAVE_SIZE;
    int64_t waves = 0;
    for (int i = 0; i < 2; ++i) {
      const int64_t rows = smaller(merge.parts[i].rows, i ? most_rows(p_) : usual_rows);
      merge.waves[i] = ceil_div(rows * kHeadV, kFloatsPerWave);
      const int64_t own = int64_t(merge.parts[i].slots) * merge.waves[i];
      waves = own > waves ? own : waves;
    }
    const int64_t blocks = ceil_div(waves * JITOPS_WAVE_SIZE, kMergeThreads);
    kernel({{blocks, merge.parts[1].slots ? 2 : 1}, kMergeThreads, 0, true}, plan_, merge);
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
};

}  // namespace attention::paged
