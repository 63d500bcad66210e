#include "launch.h"

int attention::parts_for(const Problem& p) { return parts_to_fill_a_gpu(p); }

// A QueryBlock for each block of queries, and then the count of the tiles taken.
int64_t attention::accept(const BackwardParams& p) {
  using namespace backward;
  decline_unless_compiled_for(p, p.extras);
  // With a sink, the LSE no longer tells which queries the bias leaves no key.
  JITOPS_DECLINE_UNLESS(!kHasBias || !p.extras.sinks.data, "these kernels take no sinks beside a bias");
  JITOPS_DECLINE_UNLESS(!kHasSoftCap || !p.grad_bias.data, "these kernels give no dbias beside a soft cap");
  return tile_count(p.queries, p.batch, kBlockQueries) * p.heads * sizeof(QueryBlock) + sizeof(uint32_t);
}

void attention::run(const BackwardParams& p) {
  using namespace backward;
  static jitops::Kernel<BackwardParams, Scratch, uint32_t*> prepare("backward_rows", "attention_prepare");
  static jitops::Kernel<Plan> differentiate("backward", "attention_backward");
  static jitops::Kernel<BackwardParams, Scratch> finish("backward_rows", "attention_finish");

  const int64_t blocks_per_head = tile_count(p.queries, p.batch, kBlockQueries),
                blocks = blocks_per_head * p.heads;
  static_assert(JITOPS_WORKSPACE_ALIGNMENT % alignof(QueryBlock) == 0);
  Plan plan;
  encode(plan.q, p, p.q, p.queries, p.heads, p.head_qk);
  encode(plan.grad_out, p, p.grad_out, p.queries, p.heads, p.head_v);
  encode(plan.k, p, p.k, p.keys, p.key_heads, p.head_qk);
  encode(plan.v, p, p.v, p.keys, p.key_heads, p.head_v);
  plan.lse = p.lse;
  plan.grad_k = p.grad_k, plan.grad_v = p.grad_v, plan.grad_bias = p.grad_bias;
  plan.problem = p;
  plan.grad_heads = p.grad_heads;
  plan.deterministic = p.deterministic;
  plan.scratch = {reinterpret_cast<QueryBlock*>(p.scratch), int(blocks_per_head)};
  plan.schedule = schedule_for(p, p.keys, kTileKeys, p.grad_heads);
  plan.schedule.taken = reinterpret_cast<uint32_t*>(plan.scratch.blocks + blocks);
  describe(plan.changes, p, p.extras);

  const jitops::Launch rows{blocks, kRowThreads, 0, true};
  prepare(rows, p, plan.scratch, plan.schedule.taken);
  differentiate(persistent(plan.schedule, kThreads), plan);
  finish(rows, p, plan.scratch);
}
