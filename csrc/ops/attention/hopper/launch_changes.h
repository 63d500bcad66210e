// Which changes to the scores the Hopper kernels take, and what must be launched ahead of them.
#pragma once

#include <jitops/launch.h>

#include "../kind.h"
#include "changes.h"

namespace attention {

// Of the bias, as it is stored.
inline int64_t bias_rows(const Problem& p, const Extras& extras) {
  return int64_t(extras.bias.batch_stride ? p.batch : 1) * (extras.bias.head_stride ? p.heads : 1) *
         extras.bias_queries;
}

inline void decline_unless_compiled_for(const Problem& p, const Extras& extras) {
  JITOPS_DECLINE_UNLESS(p.aligned && is_usual_scale(p.scale),
                        "these kernels need aligned rows and a usual scale");
  JITOPS_DECLINE_UNLESS(
      kHasSoftCap == (extras.soft_cap != 0) && kHasBias == bool(extras.bias.data) &&
          kHasAlibi == bool(extras.slopes.data) && kHasDropout == (extras.dropout != 0),
      "these kernels were compiled for another choice of soft cap, bias, ALiBi and dropout");
  JITOPS_DECLINE_UNLESS(!kHasSoftCap || TanhSeries::serves(p.scale, extras.soft_cap),
                        "these kernels need a usual soft cap");
  JITOPS_DECLINE_UNLESS(!kHasDropout || extras.dropout >= 0x1p-32f,
                        "these kernels need a dropout of at least 2^-32");
  if (!extras.bias.query_stride) return;
  JITOPS_DECLINE_UNLESS(
      !extras.float_bias && extras.bias.key_stride,
      "these kernels need a bias that differs by query to have q's dtype and differ by key");
  JITOPS_DECLINE_UNLESS(bias_rows(p, extras) < 1 << 30, "these kernels need a bias of fewer than 2^30 rows");
}

inline Scores<const void> aligned_bias(const Problem& p, const Extras& extras) {
  static jitops::Kernel<Extras, uint32_t, Element*, int> align("bias", "attention_align_bias");
  const Scores<const void>& bias = extras.bias;
  const int64_t strides = bias.batch_stride | bias.head_stride | bias.query_stride;
  if (bias.key_stride == 1 && strides >= 0 && (uintptr_t(bias.data) | strides * sizeof(Element)) % 16 == 0)
    return bias;
  const int64_t width = (extras.bias_keys + 7) / 8 * 8, matrix = width * extras.bias_queries;
  const int heads = bias.head_stride ? p.heads : 1;
  auto* copy = static_cast<Element*>(jitops::workspace(bias_rows(p, extras) * width * sizeof(Element)));
  align({bias_rows(p, extras), 128, 0, true}, extras, heads, copy, width);
  return {copy, bias.batch_stride ? heads * matrix : 0, bias.head_stride ? matrix : 0, width, 1};
}

inline void prepare_pair_bias(Changes& changes, const Problem& p) {
  static jitops::Kernel<Problem, Extras, Rows<uint8_t>> survey("bias", "attention_survey");
  Extras& extras = changes.extras;
  const Scores<const void>& bias = extras.bias = aligned_bias(p, extras);
  sm90::encode_rows(changes.pair_bias, static_cast<const Element*>(bias.data), {p.batch, bias.batch_stride},
                    {extras.bias_queries, bias.query_stride}, {p.heads, bias.head_stride}, extras.bias_keys);
  const int64_t entry = int64_t(p.key_heads) * p.keys.rows;
  auto* spoilt = static_cast<uint8_t*>(jitops::workspace(batch_entries(p) * entry));
  const Rows<uint8_t> rows{spoilt, p.keys.starts ? 0 : entry, 1, p.keys.rows};
  survey({{tile_count(p.keys, p.batch, kSurveyKeys), p.key_heads}, kSurveyKeys, 0, true}, p, extras, rows);
  changes.spoilt_keys = {spoilt, rows.batch_stride, rows.row_stride, rows.head_stride};
}

// It may launch kernels.
inline void describe(Changes& changes, const Problem& p, const Extras& extras) {
  changes.extras = extras;
  if (kHasSoftCap) changes.series = TanhSeries::of(p.scale, extras.soft_cap);
  changes.factor = kHasSoftCap ? extras.soft_cap * changes.series.unit : p.scale;
  changes.unit = kAddsToScores ? 1 : changes.factor;
  changes.rescale = 1 / (1 - extras.dropout);
  changes.by_pair = kHasBias && extras.bias.query_stride;
  if (kHasBias && changes.by_pair) prepare_pair_bias(changes, p);
}

}  // namespace attention
