// The kernels before and after the backward's main one. A block does one QueryBlock.
#include <jitops/wave.h>

#include "../dropout.h"
#include "../exponents.h"
#include "../sinks.h"
#include "schedule.h"

namespace attention::backward {

using jitops::Packed;
using jitops::Vector;

constexpr int kChunk = jitops::kVectorWidth<Element>;

// Heads count fastest, as they usually lie in memory.
struct Place {
  int batch, head;
  int first_query, row, rows;
  QueryBlock* block;

  JITOPS_DEVICE Place(const Problem& p, Scratch scratch) {
    const int index = blockIdx.x / p.heads;
    head = blockIdx.x % p.heads;
    batch = sequence_of_tile<kBlockQueries>(p.queries, p.batch, index);
    const Span span = span_of(p.queries, batch);
    first_query = (index - first_tile<kBlockQueries>(p.queries, batch)) * kBlockQueries;
    row = span.start + first_query;
    rows = first_query < 0 ? 0 : min(span.length - first_query, kBlockQueries);
    block = scratch.blocks + int64_t(head) * scratch.blocks_per_head + index;
  }

  template <class Type>
  JITOPS_DEVICE Type* in(const Rows<Type>& tensor, int offset) const {
    return tensor.at(row + offset, batch, head);
  }
};

// Of the probabilities, on average. The main kernel leaves out its inverse until the end.
JITOPS_DEVICE float kept_share(const BackwardParams& p) { return kHasDropout ? 1 - p.extras.dropout : 1; }

extern "C" __global__ void __launch_bounds__(kRowThreads)
    attention_prepare(const __grid_constant__ BackwardParams p, Scratch scratch, uint32_t* taken) {
  constexpr int kLanes = kHeadV / kChunk, kRowsAtOnce = kRowThreads / kLanes,
                kPasses = kBlockQueries / kRowsAtOnce;
  jitops::await_previous_kernel();
  const Place place(p, scratch);
  if (blockIdx.x == 0 && threadIdx.x == 0) *taken = 0;
  if (threadIdx.x < kGroups) place.block->added[threadIdx.x] = 0;
  if (place.rows <= 0) return;

  const int lane = threadIdx.x % kLanes, first_row = threadIdx.x / kLanes;
  const bool has_columns = lane * kChunk < p.head_v;
  Packed<Element> out[kPasses], grad_out[kPasses];
  JITOPS_UNROLL
  for (int pass = 0; pass < kPasses; ++pass) {
    const int row = min(first_row + pass * kRowsAtOnce, place.rows - 1),
              column = has_columns ? lane * kChunk : 0;
    out[pass] = jitops::load<kChunk>(place.in(p.out, row) + column);
    grad_out[pass] = jitops::load<kChunk>(place.in(p.grad_out, row) + column);
  }
  // Lane i writes the row of pass i.
  const int row = first_row + lane * kRowsAtOnce;
  const float lse = row < place.rows ? *place.in(p.lse, row) : -INFINITY;
  const float grad_lse = row < place.rows && p.grad_lse.data ? *place.in(p.grad_lse, row) : 0;
  float delta = 0;
  JITOPS_UNROLL
  for (int pass = 0; pass < kPasses; ++pass) {
    const Vector<float, kChunk> a = to_float(out[pass]), b = to_float(grad_out[pass]);
    float sum = 0;
    JITOPS_UNROLL
    for (int i = 0; i < kChunk; ++i) sum += delta_term(a[i], b[i]);
    sum = jitops::wave_reduce(has_columns ? sum : 0, jitops::Sum(), kLanes);
    if (lane == pass) delta = sum;
  }
  const bool has_huge_rows = __syncthreads_or(needs_lse(offset_of_lse(lse)));
  if (lane >= kPasses) return;
  Statistics& statistics = place.block->statistics;
  const Dropout dropout(kHasDropout ? p.extras : Extras{}, place.batch, place.head);
  statistics.offset[row] = offset_of_lse(lse);
  statistics.delta[row] = lse == -INFINITY ? 0 : (delta - grad_lse) * kept_share(p);
  if (kHasDropout) statistics.hashes[row] = Dropout::hash(dropout.query_salt, place.first_query + row);
  if (threadIdx.x == 0) {
    statistics.has_huge_rows = has_huge_rows;
    if (kHasDropout) statistics.key_salt = dropout.key_salt;
    if (kHasAlibi) statistics.slope = *p.extras.slopes.at(0, place.batch, place.head);
  }
  if (p.grad_sinks.data && row < place.rows)
    *place.in(p.grad_sinks, row) = grad_sink_of_row(sink_of(p.extras.sinks, place.head), lse, delta);
}

struct ShareChunk {
  int group, chunk;
};

// Which share holds a chunk of eight columns, in the first or second 64 rows of a block.
JITOPS_DEVICE ShareChunk share_of(int rows, int chunk) {
  if (kBlockQueries > 64) return {rows, chunk};
  if (kHeadQK != 192) return {chunk / (kShareColumns / 8), chunk % (kShareColumns / 8)};
  return chunk < 16 ? ShareChunk{chunk / 8, chunk % 8} : ShareChunk{chunk / 4 % 2, 8 + chunk % 4};
}

// A thread gathers eight columns of two rows from the four lanes that held them.
extern "C" __global__ void __launch_bounds__(kRowThreads)
    attention_finish(const __grid_constant__ BackwardParams p, Scratch scratch) {
  constexpr int kChunks = kHeadQK / kChunk, kPasses = kBlockQueries / 2 * kChunks / kRowThreads;
  jitops::await_previous_kernel();
  const Place place(p, scratch);
  if (place.rows <= 0) return;
  const bool was_written = place.block->added[0];
  const float scale = p.scale / kept_share(p);

  Packed<float> held[kPasses][4];
  JITOPS_UNROLL
  for (int pass = 0; pass < kPasses; ++pass) {
    const int index = pass * kRowThreads + threadIdx.x, pair = index / kChunks;
    const auto [group, chunk] = share_of(pair / 32, index % kChunks);
    JITOPS_UNROLL
    for (int lane = 0; lane < 4; ++lane)
      held[pass][lane] =
          jitops::load<4>(place.block->grad_q[group].warps[pair / 8 % 4].values[chunk][pair % 8 * 4 + lane]);
  }
  JITOPS_UNROLL
  for (int pass = 0; pass < kPasses; ++pass) {
    const int index = pass * kRowThreads + threadIdx.x, pair = index / kChunks,
              column = index % kChunks * kChunk;
    JITOPS_UNROLL
    for (int half = 0; half < 2; ++half) {
      Vector<float, kChunk> values;
      JITOPS_UNROLL
      for (int i = 0; i < kChunk; ++i)
        values[i] = was_written ? held[pass][i / 2][2 * half + i % 2] * scale : 0;
      const int row = pair / 8 * 16 + half * 8 + pair % 8;
      if (row < place.rows && column < p.head_qk)
        __stwb(reinterpret_cast<uint4*>(place.in(p.grad_q, row) + column),
               jitops::bit_cast<uint4>(jitops::from_float<Element>(values)));
    }
  }
}

}  // namespace attention::backward
