// The kernels around AITER's backward objects. They stand in for its own `odo` and `dq_convert`, which take
// no gradient of the LSE, and leave the sums to be zeroed by another launch.
#include "glue.h"

using namespace attention;
using namespace attention::aiter;

namespace {

constexpr int kWidth = jitops::kVectorWidth<Element>, kLanes = kHeadQK / kWidth;

// A thread's features of one query row. A block has a tile of rows, of one head.
struct Features {
  int b, row, head, feature;
  int64_t at;  // the row's place in the workspace
  bool exists, has_place;
};

template <class Visit>
JITOPS_DEVICE void visit_queries(const Problem& p, const Workspace& space, Visit visit) {
  const Tile tile = Tile::of<kGlueRows>(p, p.queries, blockIdx.x / p.heads);
  const int head = blockIdx.x % p.heads, b = p.queries.starts ? 0 : tile.sequence;
  for (int i = threadIdx.x; i < kGlueRows * kLanes; i += kGlueThreads) {
    const int query = tile.index * kGlueRows + i / kLanes, row = tile.queries.start + query;
    const int64_t at = (int64_t(b) * p.heads + head) * (p.queries.rows - space.skipped) + row - space.skipped;
    const bool exists = query < tile.queries.length;
    visit(Features{b, row, head, i % kLanes * kWidth, at, exists, exists && row >= space.skipped});
  }
}

template <int Rows>
JITOPS_DEVICE void plan_keys(const Problem& p, Plan plan, bool diagonal) {
  write_plan(plan, [&](int slot) {
    const Tile tile = Tile::of<Rows>(p, p.keys, slot);
    return placed(tile.mask.key_piece(diagonal, tile.index * Rows, Rows), tile);
  });
}

}  // namespace

extern "C" __global__ __launch_bounds__(kGlueThreads) void plan(Problem p, Plan plan, int tile_rows,
                                                                bool diagonal) {
  tile_rows == 192 ? plan_keys<192>(p, plan, diagonal) : plan_keys<256>(p, plan, diagonal);
}

extern "C" __global__ __launch_bounds__(kGlueThreads) void prepare(BackwardParams p, Workspace space) {
  visit_queries(p, space, [&](Features f) {
    float dot = 0;
    if (f.has_place) {
      const auto out = to_float(jitops::load<kWidth>(p.out.at(f.row, f.b, f.head) + f.feature));
      const auto grad = to_float(jitops::load<kWidth>(p.grad_out.at(f.row, f.b, f.head) + f.feature));
      JITOPS_UNROLL
      for (int i = 0; i < kWidth; ++i) dot += out[i] * grad[i];
      jitops::store(space.grad_q_sums + f.at * kHeadQK + f.feature, jitops::Packed<float, kWidth>{});
    }
    dot = jitops::wave_reduce(dot, jitops::Sum(), kLanes);
    if (!f.has_place || f.feature) return;
    const float lse = *p.lse.at(f.row, f.b, f.head);
    if (p.grad_lse.data) dot -= *p.grad_lse.at(f.row, f.b, f.head);
    // A row that sees nothing gets probabilities of exp(-inf), and not of exp(inf) or NaN.
    const bool is_blind = lse == -INFINITY;
    space.lse[f.at] = is_blind ? INFINITY : lse;
    space.delta[f.at] = is_blind ? 0 : dot;
  });
}

extern "C" __global__ __launch_bounds__(kGlueThreads) void narrow_grad_q(BackwardParams p, Workspace space) {
  visit_queries(p, space, [&](Features f) {
    if (!f.exists) return;
    jitops::Vector<float, kWidth> sums{};
    if (f.has_place) sums = to_float(jitops::load<kWidth>(space.grad_q_sums + f.at * kHeadQK + f.feature));
    jitops::store(p.grad_q.at(f.row, f.b, f.head) + f.feature, jitops::from_float<Element>(sums));
  });
}

// A block for each tile of keys.
extern "C" __global__ __launch_bounds__(kGlueThreads) void clear_unseen_keys(BackwardParams p) {
  const Tile tile = Tile::of<kGlueRows>(p, p.keys, blockIdx.x);
  const int skipped = tile.mask.seen_keys() + tile.index * kGlueRows;
  const int count = within(tile.keys.length - skipped, kGlueRows);
  clear_rows(p.grad_k, tile.sequence, tile.keys.start + skipped, count, p.heads);
  clear_rows(p.grad_v, tile.sequence, tile.keys.start + skipped, count, p.heads);
}
