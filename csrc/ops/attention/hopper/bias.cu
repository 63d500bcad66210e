// The kernels that prepare for a bias by pair.
#include <jitops/convert.h>

#include "key_bias.h"

namespace attention {

// Whether a row has a NaN or an infinity, or so large a value that its dot products might.
JITOPS_DEVICE bool is_wild(const Element* row, int width) {
  bool found = false;
  for (int column = 0; column < width; column += 8) {
    const auto values = jitops::to_float(jitops::load<8>(row + column));
    JITOPS_UNROLL
    for (int i = 0; i < 8; ++i) found |= !(fabsf(values[i]) < 0x1p32f);
  }
  return found;
}

// A key is spoilt if no query sees it and its rows are wild. The main kernels then load zeros for it.
// The grid is tiles of keys x key heads.
extern "C" __global__ void __launch_bounds__(kSurveyKeys)
    attention_survey(const __grid_constant__ Problem p, const __grid_constant__ Extras extras,
                     Rows<uint8_t> spoilt) {
  jitops::await_previous_kernel();
  const int batch = sequence_of_tile<kSurveyKeys>(p.keys, p.batch, blockIdx.x), key_head = blockIdx.y;
  const uint32_t tile = blockIdx.x - first_tile<kSurveyKeys>(p.keys, batch);
  const Span keys = span_of(p.keys, batch);
  const int key = tile * kSurveyKeys + threadIdx.x, row = keys.start + key;
  if (tile >= kUnbounded / kSurveyKeys || key >= keys.length) return;

  const int queries = span_of(p.queries, batch).length, group = p.heads / p.key_heads;
  const Range near = Band::of(p, queries, keys.length).queries_of(key, 1);
  auto is_seen_by = [&](int head, int query) { return !BiasRow(extras, batch, head, query).hides(key); };
  // The cheapest tests come first: most masks show a key to the query at its own position.
  const int own_query = clamp(key - Band::shift(p, queries, keys.length), near.begin, near.end - 1);
  bool is_spoilt =
      !(near.begin < near.end && is_seen_by(key_head * group, own_query)) &&
      (is_wild(p.k.at(row, batch, key_head), p.head_qk) || is_wild(p.v.at(row, batch, key_head), p.head_v));
  for (int head = 0; is_spoilt && head < (extras.bias.head_stride ? group : 1); ++head)
    for (int query = near.begin; query < near.end; ++query)
      is_spoilt &= !is_seen_by(key_head * group + head, query);
  *spoilt.at(row, batch, key_head) = is_spoilt;
}

// Copies a bias whose rows the copy engine cannot address into contiguous ones of `width`. A block does one.
extern "C" __global__ void attention_align_bias(const __grid_constant__ Extras extras, uint32_t heads,
                                                Element* to, int width) {
  jitops::await_previous_kernel();
  const uint32_t matrix = blockIdx.x / extras.bias_queries;
  const BiasRow from(extras, matrix / heads, matrix % heads, blockIdx.x % extras.bias_queries);
  for (int key = threadIdx.x; key < extras.bias_keys; key += blockDim.x)
    to[int64_t(blockIdx.x) * width + key] = jitops::from_float<Element>(from[key]);
}

}  // namespace attention
