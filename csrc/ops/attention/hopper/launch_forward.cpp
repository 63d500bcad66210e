#include "few_rows_division.h"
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

Merge merge_of(const ForwardParams& p, const Parts& parts, float unit, float rescale) {
  int group_bits = 0;
  while (group_bits < kMostGroupBits && kAtOnce << group_bits < parts.count.value) ++group_bits;
  const Divisor heads = Divisor::of(p.heads), queries = Divisor::of(p.queries.rows);
  return {parts, heads, queries, group_bits, p.head_v, unit, rescale, p.extras.sinks, p.out, p.lse};
}

void merge(const Merge& m) {
  static jitops::Kernel<Merge> kernel("forward_merge", "attention_merge");
  const int64_t threads = int64_t(m.parts.rows) * kRowCells << m.group_bits;
  kernel({ceil_div(threads, kMergeThreads), kMergeThreads, 0, true}, m);
}

void run_few_rows(const ForwardParams& p) {
  static jitops::Kernel<few_rows::Plan> attend("few_rows", "attention_few_rows");
  const few_rows::Division division(p);
  const int group = p.heads / p.key_heads;
  const few_rows::Plan plan{p, merge_of(p, parts_of(p, division.parts), p.scale, 1), Divisor::of(group),
                            Divisor::of(p.key_heads), p.queries.rows * group};
  const uint32_t bytes = division.warps * plan.rows * (kHeadV * sizeof(float) + sizeof(Mass));
  attend({{division.tiles, division.parts}, 32 * division.warps, bytes, true}, plan);
  if (division.parts > 1) merge(plan.merge);
}

}  // namespace

ForwardNeeds accept(const ForwardParams& p) {
  decline_unless_compiled_for(p, p.extras);
  const bool counter = !few_rows::serves(p) && Division::of(p).needs_counter();
  return {false, counter, counter};
}

void run(const ForwardParams& p) {
  static jitops::Kernel<uint32_t*> reset("forward", "attention_reset");
  static jitops::Kernel<Plan> attend("forward", "attention_forward");

  if (few_rows::serves(p)) return run_few_rows(p);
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
  // A lone warpgroup mostly waits for its own last instruction, so a second block runs nearly for free.
  const bool in_pairs = kIsNarrow && plan.groups == 1 && plan.schedule.tiles > jitops::multiprocessors();
  attend(persistent(plan.schedule, (1 + plan.groups) * sm90::kWarpgroupThreads, in_pairs), plan);
  if (division.parts > 1) merge(merge_of(p, plan.parts, plan.changes.unit, plan.changes.rescale));
}

}  // namespace attention
