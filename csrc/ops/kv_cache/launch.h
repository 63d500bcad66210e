// Gathers a call's channels, and starts the kernel that each can take.
#pragma once

#include "../rope/arguments.h"
#include "params.h"
#include "storage_host.h"

namespace kv_cache {

// Whether the vectorised kernel can read them.
inline bool has_vectors(const rope::Tables& tables) {
  const bool is_wide = tables.type == rope::TableType::float32;
  const int64_t run = kWidest / 2, bytes = run * (is_wide ? sizeof(float) : sizeof(Element));
  auto fits = [&](const rope::Table& table) {
    return table.column_stride == 1 && table.row_stride % run == 0 &&
           reinterpret_cast<uintptr_t>(table.data) % bytes == 0;
  };
  return tables.column_per_pair && (is_wide || tables.type == rope::TableType::DTYPE) && fits(tables.cos) &&
         fits(tables.sin);
}

class Writer {
 public:
  Params params{};

  // `access` tells of the channel's own tensors. The tables must be in `params` by now.
  void add(const Channel& channel, rows::Access access) {
    const rope::Features& features = channel.features;
    if (!channel.tokens || !channel.heads || !(features.pairs + features.copied)) return;
    if (!channel.output.data && !channel.cache.data) return;
    if (features.pairs && !has_vectors(params.tables)) access = rows::worse(access, rows::kPairs);
    widths_[count_] = width_of(rope::access_to_halves(access, features, kWidest));
    channels_[count_++] = channel;
  }

  void launch() {
    static jitops::Kernel<Params> vectorised{"write", "write_vectorised"}, strided{"write", "write_strided"};
    static jitops::Kernel<Params> pairs{"write", "write_2_unaligned"};
    launch(vectorised, kWidest);
    launch(pairs, 2);
    launch(strided, 1);
  }

 private:
  // CUDA's limit on a block's z. HIP counts a grid's threads along x in 32 bits.
  static constexpr int64_t kMaxBlockDepth = 64, kMaxBlocks = UINT32_MAX / kThreads;

  void launch(jitops::Kernel<Params>& kernel, int width) {
    using rows::ceil_div, rows::smaller;
    int count = 0;
    int64_t lanes = 0, tokens = 0, fewest_heads = INT64_MAX;
    for (int i = 0; i < count_; ++i) {
      if (widths_[i] != width) continue;
      Channel& channel = params.channels[count++] = channels_[i];
      rope::count_lanes(channel.features, width);
      if (channel.features.lanes > lanes) lanes = channel.features.lanes;
      if (channel.tokens > tokens) tokens = channel.tokens;
      fewest_heads = smaller(fewest_heads, channel.heads);
    }
    if (!count) return;

    // A block has the heads of the smallest channel, or an even share of them, so that few threads are spare.
    const int64_t across = smaller(lanes, kThreads), lane_rows = kThreads / across;
    const int64_t groups = ceil_div(fewest_heads, heads_per_thread(width));
    const int64_t down = ceil_div(groups, ceil_div(groups, lane_rows));
    const int64_t deep = smaller(smaller(lane_rows / down, tokens), kMaxBlockDepth);
    int64_t parts = 0;
    for (int i = 0; i < kMaxChannels; ++i) {
      params.channels[i].first_part = parts;
      if (i < count) parts += ceil_div(params.channels[i].heads, down * heads_per_thread(width));
    }
    JITOPS_CHECK(parts <= kMaxBlocks && lanes <= 65535 * across,
                 "a token's heads are too many or too wide for one launch");
    params.parts = parts;
    const int64_t tokens_per_launch = kMaxBlocks / parts * deep;
    for (int64_t first = 0; first < tokens; first += tokens_per_launch) {
      params.first_token = first;
      const int64_t token_groups = ceil_div(smaller(tokens - first, tokens_per_launch), deep);
      kernel({{token_groups * parts, ceil_div(lanes, across)}, {across, down, deep}, 0, true}, params);
    }
  }

  Channel channels_[kMaxChannels];
  int widths_[kMaxChannels];
  int count_ = 0;
};

}  // namespace kv_cache
