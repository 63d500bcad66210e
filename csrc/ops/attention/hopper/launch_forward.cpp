#include "forward_division.h"
#include "launch.h"

namespace attention {
namespace {

using namespace forward;

Parts parts_of(const Problem& p, int count) {
  if (count == 1) return {Divisor::of(1)};
  const int64_t rows = int64_t(p.batch) * p.queries.rows * p.heads, cells = count * rows;
  auto* sums = static_cast<float*>(jitops::workspace(cells * (kHeadV * sizeof(float) + sizeof(Mass))));
  return {Divisor::of(count), uint32_t(rows), reinterpret_cast<Mass*>(sums + cells * kHeadV), sums};
}

void merge(const ForwardParams& p, const Plan& plan) {
  static jitops::Kernel<Merge> kernel("forward_merge", "attention_merge");
  int group_bits = 0;
  while (group_bits < kMostGroupBits && kAtOnce << group_bits < plan.parts.count.value) ++group_bits;
  const int64_t threads = int64_t(plan.parts.rows) * kRowCells << group_bits;
  kernel({jitops::rows::ceil_div(threads, kMergeThreads), kMergeThreads, 0, true},
         {plan.parts, Divisor::of(p.heads), Divisor::of(p.queries.rows), group_bits, p.head_v,
          plan.changes.unit, plan.changes.rescale, p.extras.sinks, p.out, p.lse});
}

}  // namespace

ForwardNeeds accept(const ForwardParams& p) {
  decline_unless_compiled_for(p, p.extras);
  const bool counter = Division::of(p).needs_counter();
  return {false, counter, counter};
}

void run(const ForwardParams& p) {
  static jitops::Kernel<uint32_t*> reset("forward", "attention_reset");
  static jitops::Kernel<Plan> attend("forward", "attention_forward");

  const Division division = Division::of(p);
  Plan plan;
  encode(plan.q, p, p.q, p.queries, p.heads, p.head_qk, division.pack);
  encode(plan.k, p, p.k, p.keys, p.key_heads, p.head_qk);
  encode(plan.v, p, p.v, p.keys, p.key_heads, p.head_v);
  plan.problem = p;
  plan.out = p.out, plan.lse = p.lse;
  plan.groups = division.groups;
  plan.pack = Divisor::of(division.pack), plan.group = Divisor::of(p.heads / p.key_heads);
  plan.parts = parts_of(p, division.parts);
  plan.schedule =
      schedule_for(p, p.queries, division.tile_queries(), p.heads / division.pack * division.parts);
  plan.schedule.taken = p.counter;
  if (division.tiles_are_alike())
    plan.schedule.section_tiles = 1;
  else if (division.tiles_are_few())
    plan.schedule.section_tiles = plan.schedule.tiles;
  describe(plan.changes, p, p.extras);
  if (p.counter && !p.queries.offsets) reset({1, 1, 0, true}, p.counter);
  attend(persistent(plan.schedule, kThreads), plan);
  if (division.parts > 1) merge(p, plan);
}

}  // namespace attention
