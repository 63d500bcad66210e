// The kernels around AITER's forward objects.
#include "glue.h"

using namespace attention;
using namespace attention::aiter;

template <int Rows>
JITOPS_DEVICE void plan_queries(const Problem& p, Plan plan, bool diagonal) {
  write_plan(plan, [&](int slot) {
    // Backwards, so that each sequence's longest pieces start first.
    const Tile tile = Tile::of<Rows>(p, p.queries, plan.slots - 1 - slot);
    return placed(tile.mask.query_piece(diagonal, tile.index * Rows, Rows), tile);
  });
}

extern "C" __global__ __launch_bounds__(kGlueThreads) void plan(Problem p, Plan plan, int tile_rows,
                                                                bool diagonal) {
  tile_rows == 128 ? plan_queries<128>(p, plan, diagonal) : plan_queries<256>(p, plan, diagonal);
}

// A block for each tile of queries.
extern "C" __global__ __launch_bounds__(kGlueThreads) void clear_blind_queries(ForwardParams p) {
  const Tile tile = Tile::of<kGlueRows>(p, p.queries, blockIdx.x);
  const int skipped = tile.index * kGlueRows, first = tile.queries.start + skipped;
  const int count = within(tile.mask.blind_queries() - skipped, kGlueRows);
  clear_rows(p.out, tile.sequence, first, count, p.heads);
  for (int i = threadIdx.x; i < count * p.heads; i += kGlueThreads)
    *p.lse.at(first + i % count, tile.sequence, i / count) = -INFINITY;
}
