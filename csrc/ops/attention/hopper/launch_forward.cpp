#include "launch.h"

namespace attention {
namespace {

int64_t tiles_of(const Problem& p) { return tile_count(p.queries, p.batch, forward::kTileQueries) * p.heads; }

bool tiles_are_equal(const Problem& p) {
  return p.left == kUnbounded && p.right == kUnbounded && !p.queries.offsets && !p.keys.offsets;
}

}  // namespace

ForwardNeeds accept(const ForwardParams& p) {
  decline_unless_plain(p, p.extras);
  const bool counter = !tiles_are_equal(p) && tiles_of(p) > jitops::multiprocessors();
  return {false, counter, counter};
}

void run(const ForwardParams& p) {
  using namespace forward;
  static jitops::Kernel<uint32_t*> reset("forward", "attention_reset");
  static jitops::Kernel<Plan> attend("forward", "attention_forward");

  Plan plan;
  encode(plan.q, p, p.q, p.queries, p.heads, p.head_qk);
  encode(plan.k, p, p.k, p.keys, p.key_heads, p.head_qk);
  encode(plan.v, p, p.v, p.keys, p.key_heads, p.head_v);
  plan.out = p.out;
  plan.problem = p;
  plan.lse = p.lse;
  plan.sinks = p.extras.sinks;
  plan.schedule = schedule_for(tiles_of(p));
  plan.schedule.taken = p.counter;
  if (tiles_are_equal(p)) plan.schedule.section_tiles = 1;
  if (p.counter && !p.queries.offsets) reset({1, 1, 0, true}, p.counter);
  attend(persistent(plan.schedule, kThreads), plan);
}

}  // namespace attention
