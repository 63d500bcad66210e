// The backward pass on the portable kernels: fused where that is allowed and faster, and else in two halves.
#include "fused_tiling.h"
#include "launch.h"

namespace attention::portable {
namespace {

// One block sums each result, so this is deterministic.
void run_in_halves(const BackwardParams& p) {
  static Kernels<Pass::kGradQueries, BackwardParams> grad_queries("grad_queries", "grad_queries_fast",
                                                                  "grad_queries_general");
  static Kernels<Pass::kGradKeys, BackwardParams> grad_keys("grad_keys", "grad_keys_fast",
                                                            "grad_keys_general");
  grad_queries.launch(p, p.queries, p.heads);  // leaves each query's RowTotals in the scratch
  grad_keys.launch(p, p.keys, p.grad_heads);
}

#if HEAD_QK <= ATTENTION_WIDEST_FUSED

bool fuses(const BackwardParams& p) {
  // Where a query sees few keys, the way through the scratch costs more than two products. And few blocks
  // of keys leave idle the multiprocessors that blocks of queries would use.
  constexpr int kFewestKeys = 2 * FusedTiling::kRows;
  const int mean_keys = p.keys.starts ? p.keys.rows / p.batch : p.keys.rows;
  const int64_t blocks = tile_count(p.keys, p.batch, FusedTiling::kRows) * p.grad_heads;
  return !p.deterministic && is_plain(p, p.extras) && mean_keys >= kFewestKeys &&
         p.left + p.right >= kFewestKeys && 2 * blocks > jitops::multiprocessors();
}

void run_fused(const BackwardParams& p) {
  static jitops::Kernel<BackwardParams, Grid> clear_sums("fused", "clear_sums"),
      gradients("fused", "fused_gradients"), round_sums("fused", "round_sums");
  launch_tiles<QueryTiling>(clear_sums, p, p.queries, p.heads);
  launch_tiles<FusedTiling>(gradients, p, p.keys, p.grad_heads);
  launch_tiles<QueryTiling>(round_sums, p, p.queries, p.heads);
}

#else

bool fuses(const BackwardParams&) { return false; }
void run_fused(const BackwardParams&) {}

#endif

}  // namespace
}  // namespace attention::portable

int attention::parts_for(const Problem& p) { return parts_to_fill_a_gpu(p); }

// Each query's RowTotals, and then any sums for grad_q.
int64_t attention::accept(const BackwardParams& p) {
  using namespace portable;
  return scratch_rows(p) * (sizeof(RowTotals) + (fuses(p) ? kHeadQK * sizeof(float) : 0));
}

void attention::run(const BackwardParams& p) {
  using namespace portable;
  fuses(p) ? run_fused(p) : run_in_halves(p);
}
