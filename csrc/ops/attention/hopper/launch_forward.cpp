#include "launch.h"

void attention::run(const ForwardParams& p) {
  using namespace forward;
  static jitops::Kernel<uint32_t*> reset("forward", "attention_reset");
  static jitops::Kernel<Plan> attend("forward", "attention_forward");
  check_supported(p, p.extras);

  Plan plan;
  encode(plan.q, p, p.q, p.queries, p.heads, p.head_qk);
  encode(plan.k, p, p.k, p.keys, p.key_heads, p.head_qk);
  encode(plan.v, p, p.v, p.keys, p.key_heads, p.head_v);
  plan.out = p.out;
  plan.problem = p;
  plan.lse = p.lse;
  plan.schedule = schedule_for(tile_count(p.queries, p.batch, kTileQueries) * p.heads);
  const bool tiles_are_equal =
      p.left == kUnbounded && p.right == kUnbounded && !p.queries.offsets && !p.keys.offsets;
  if (tiles_are_equal) {
    plan.schedule.section_tiles = 1;
  } else if (plan.schedule.tiles > jitops::multiprocessors()) {
    plan.schedule.taken = p.scratch;
    reset({1, 1, 0, true}, p.scratch);
  }
  attend(persistent(plan.schedule, kThreads), plan);
}
