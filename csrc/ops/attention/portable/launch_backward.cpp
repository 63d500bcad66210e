// The backward pass on the portable kernels. One block sums each result, so it is always deterministic.
#include "launch.h"

int attention::parts_for(const Problem& p) { return parts_to_fill_a_gpu(p); }

int64_t attention::accept(const BackwardParams& p) {
  using namespace portable;
  return tile_count(p.queries, p.batch, kTotalsTile) * p.heads * kTotalsTile * sizeof(RowTotals);
}

void attention::run(const BackwardParams& p) {
  using namespace portable;
  static Kernels<Pass::kGradQueries, BackwardParams> grad_queries("grad_queries", "grad_queries_fast",
                                                                  "grad_queries_general");
  static Kernels<Pass::kGradKeys, BackwardParams> grad_keys("grad_keys", "grad_keys_fast",
                                                            "grad_keys_general");
  grad_queries.launch(p, p.queries, p.heads);  // leaves each query's RowTotals in the scratch
  grad_keys.launch(p, p.keys, p.grad_heads);
}
