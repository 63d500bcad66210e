// What follows the product on either path: a team of lanes rotates a strip of one head, and quantises it
// twice.
#pragma once

#include "../rope/rotation.h"
#include "mxfp8/format.h"
#include "params.h"

namespace proj_rope {

using jitops::bfloat16;
using mxfp8::kBlock;
using mxfp8::kLanesPerBlock;
using mxfp8::kRun;
using mxfp8::kStripWidth;
using Run = jitops::Packed<bfloat16, kRun>;
using Patch = mxfp8::Patch<kRun>;

// kBlock tokens by kStripWidth features, as one lane sees them.
struct Strip {
  uint32_t first_token, head;
  int index;  // within the head
  mxfp8::Seat seat;

  JITOPS_DEVICE bool is_rotated() const { return index == kStripsPerHead - 1; }
  JITOPS_DEVICE int64_t token(int run) const { return int64_t(first_token) + seat.row(run); }

  // Offsets in a [rows, heads, kHeadDim] tensor.
  JITOPS_DEVICE int64_t start_of_row(int64_t row, uint32_t heads) const {
    return (row * heads + head) * kHeadDim + index * kStripWidth;
  }
  JITOPS_DEVICE int64_t start_of_run(int run, uint32_t heads) const {
    return start_of_row(token(0), heads) + seat.column() + int64_t(run) * (kLanesPerBlock * kHeadDim * heads);
  }

  // The pairs are read interleaved, but all first results are written before the second ones. So a lane
  // makes one result each of the pairs in two runs, from this column on.
  JITOPS_DEVICE int column_of_pairs() const { return seat.across % kLanesPerBlock * 2 * kRun; }
  JITOPS_DEVICE bool takes_second_results() const { return seat.across >= kLanesPerBlock; }
};

JITOPS_DEVICE jitops::Vector<float, kRun> rotate(const Epilogue& p, const Strip& strip, int run,
                                                 jitops::Packed<bfloat16, 2 * kRun> pairs) {
  const int64_t entry = strip.token(run) * kRotated + strip.seat.column();
  const auto cos = jitops::to_float(jitops::load<kRun>(p.cos + entry));
  const auto sin = jitops::to_float(jitops::load<kRun>(p.sin + entry));
  const auto members = jitops::to_float(pairs);
  jitops::Vector<float, kRun> results;
  JITOPS_UNROLL
  for (int i = 0; i < kRun; ++i) {
    const rope::Pair rotated = rope::rotate<bfloat16, rope::Rounding::ROUNDING>(
        {members[2 * i], members[2 * i + 1]}, {cos[i], sin[i], cos[i], sin[i]});
    results[i] = strip.takes_second_results() ? rotated.second : rotated.first;
  }
  return results;
}

JITOPS_DEVICE void write_outputs(const Epilogue& p, const Strip& strip, const Patch& patch) {
  if (p.post_rope) {
    JITOPS_UNROLL
    for (int i = 0; i < kRun; ++i)
      jitops::store(p.post_rope + strip.start_of_run(i, p.heads), jitops::from_float<float>(patch[i]));
  }
  const auto row_scales = mxfp8::row_scales(patch);
  const auto column_scales = mxfp8::column_scales(patch);
  JITOPS_UNROLL
  for (int i = 0; i < kRun; ++i) {
    const int64_t at = strip.start_of_run(i, p.heads);
    jitops::store(p.row_codes + at, mxfp8::encode(patch[i], mxfp8::repeated<kRun>(row_scales[i])));
    jitops::store(p.column_codes + at, mxfp8::encode(patch[i], column_scales));
  }
  // The lanes that share row scales each store a part of them.
  const int mine = strip.seat.across % kLanesPerBlock;
  JITOPS_UNROLL
  for (int first = 0; first < kRun; first += kLanesPerBlock) {
    uint32_t bytes = 0;
    JITOPS_UNROLL
    for (int i = 0; i < kLanesPerBlock; ++i) bytes |= row_scales[first + i] << 8 * i;
    p.row_scales[uint64_t(strip.start_of_run(first + mine, p.heads)) / kBlock] = bytes >> 8 * mine;
  }
  if (strip.seat.down == 0)
    mxfp8::store_scales(
        p.column_scales + strip.start_of_row(strip.first_token / kBlock, p.heads) + strip.seat.column(),
        column_scales);
}

}  // namespace proj_rope
