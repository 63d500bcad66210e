// Attention's backward on Hopper. A block takes one tile of keys after another, and each consumer warpgroup
// sums grad_k and grad_v for 64 of them over the queries that one warp loads. Scores are kept transposed, a
// row to a key. Two more threads add each step's grad_q to sums in global memory.
//
// A step is five products, and the schedules below differ in how many of them run at once:
//
//   scores  = k x transposed q             weights = exp(scale * scores - lse)
//   grads   = v x transposed grad_out      grad_scores = weights * (grads - delta)
//   grad_v += weights x grad_out
//   grad_k += grad_scores x q
//   share   = transposed grad_scores x k   which is this warpgroup's part of grad_q
#include "backward_accumulator.h"
#include "backward_consumer.h"
#include "backward_producer.h"

namespace attention::backward {

#if HEAD_QK <= 128

// These heads leave registers for two blocks of scores, so products run behind all the arithmetic.
JITOPS_DEVICE void Consumer::step(const Step& step) {
  const auto [q, grad_out, k, v, stage] = await_factors();

  // The weights, while the grads are multiplied.
  Scores scores, grads;
  multiply(scores, k, transposed(q));
  multiply(grads, v, transposed(grad_out));
  const Weighing weighing(plan_, shared_, stage, step, group_);
  await_products<1>(scores);
  NarrowScores weights = weighing.weigh(scores);

  await_products(grads);
  if (step.last) shared_.values.release(tiles_);
  NarrowScores grad_scores = weighing.differentiate(grads, scores);

  // grad_v, while the warpgroups exchange their grad_scores.
  multiply_add(grad_v_, weights, grad_out);
  const auto of_all_keys = exchange(grad_scores);
  shared_.exchange.await(step_);

  // The share comes first, so that it can leave while grad_k is multiplied.
  Fragment<kShareColumns> share;
  const int column = kBlockQueries == 64 ? kShareColumns * group_ : 0;
  multiply(share, of_all_keys, shared_.k.view<kTileKeys, kShareColumns>(0, column));
  multiply_add(grad_k_, grad_scores, q);
  Barrier& handed_over = shared_.shares[group_].acquire(step_);
  await_products<1>(share, grad_v_);
  shared_.exchange.release(step_);
  if (step.last) shared_.keys.release(tiles_);
  put_share(share, stage);
  publish_shared();
  handed_over.arrive_as_warp();

  await_products(grad_k_);
  shared_.queries.release(step_);
}

#elif HEAD_QK == 192

// Here grad_k leaves registers for one block of scores at a time, so fewer products overlap.
JITOPS_DEVICE void Consumer::step(const Step& step) {
  static_assert(!kHasSoftCap && !kHasDropout, "the weights serve as their gradients' factors");
  const auto [q, grad_out, k, v, stage] = await_factors();

  // Only the rounded weights are kept, and the grads take the registers of the scores.
  Scores scores, grads;
  multiply(scores, k, transposed(q));
  const Weighing weighing(plan_, shared_, stage, step, group_);
  await_products(scores);
  NarrowScores weights = weighing.weigh(scores);

  multiply(grads, v, transposed(grad_out));
  multiply_add(grad_v_, weights, grad_out);
  await_products(grads);
  if (step.last) shared_.values.release(tiles_);
  NarrowScores grad_scores = weighing.differentiate(grads, weights);

  // grad_k, while the warpgroups exchange their grad_scores.
  const auto of_all_keys = exchange(grad_scores);
  multiply_add(grad_k_, grad_scores, q);
  shared_.exchange.await(step_);

  // A share has 96 columns. Its last 32 start only once grad_k is done with the registers of grad_scores.
  Fragment<64> share;
  Fragment<32> rest;
  multiply(share, of_all_keys, shared_.k.view<kTileKeys, 64>(0, 64 * group_));
  await_products<1>(grad_k_, grad_v_);
  shared_.queries.release(step_);
  multiply(rest, of_all_keys, shared_.k.view<kTileKeys, 32>(0, 128 + 32 * group_));

  Barrier& handed_over = shared_.shares[group_].acquire(step_);
  await_products(share, rest);
  shared_.exchange.release(step_);
  if (step.last) shared_.keys.release(tiles_);
  put_share(share, stage), put_share(rest, stage, 64);
  publish_shared();
  handed_over.arrive_as_warp();
}

#else

// Both warpgroups have the same keys. Each scores half of the queries, and then sums half of the features.
JITOPS_DEVICE void Consumer::step(const Step& step) {
  const auto [q, grad_out, k, v, stage] = await_factors();

  Scores scores, grads;
  multiply(scores, k, transposed(q));
  multiply(grads, v, transposed(grad_out));
  const Weighing weighing(plan_, shared_, stage, step, group_);
  await_products<1>(scores);
  const NarrowScores weights = weighing.weigh(scores);

  const int row = warp_ % 4 * kWarpRows, query = group_ * kStepQueries;
  ScoresTile &all_weights = shared_.weights(), &grad_scores = shared_.grad_scores[0];
  Barrier& written = shared_.exchange.acquire(step_);
  put_part_of_rows(all_weights, row, query, weights);
  await_products(grads);
  if (step.last) shared_.values.release(tiles_);
  put_part_of_rows(grad_scores, row, query, weighing.differentiate(grads, scores));
  publish_shared();
  written.arrive_as_warp();
  shared_.exchange.await(step_);

  Fragment<kShareColumns> share;
  auto own_half = [&](const auto& tile) {
    return tile.template view<64, kShareColumns>(0, kShareColumns * group_);
  };
  multiply_add(grad_v_, all_weights.view(), own_half(shared_.grad_out[stage]));
  multiply_add(grad_k_, grad_scores.view(), own_half(shared_.q[stage]));
  multiply(share, transposed(grad_scores.view()), own_half(shared_.k));

  // The share takes the place of what the first two read. Its accumulator then releases the stage.
  Barrier& handed_over = shared_.shares[group_].acquire(step_);
  await_products<1>(grad_v_, grad_k_);
  meet<kWarpgroupThreads>(1 + group_);
  await_products(share);
  shared_.exchange.release(step_);
  if (step.last) shared_.keys.release(tiles_);
  put_share(share, stage);
  publish_shared();
  handed_over.arrive_as_warp();
}

#endif

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    attention_backward(const __grid_constant__ Plan plan) {
  Shared& shared = shared_layout<Shared>();
  if (threadIdx.x == 0) {
    prefetch_map(plan.q.map), prefetch_map(plan.k.map), prefetch_map(plan.v.map),
        prefetch_map(plan.grad_out.map);
    shared.landed.init(1);
    shared.work.init(1, kWarps + kGroups);
    shared.keys.init(1, kWarps), shared.values.init(1, kWarps),
        shared.queries.init(1, kIsWidest ? kGroups : kWarps);
    shared.exchange.init(kWarps, kWarps);
    for (auto& shares : shared.shares) shares.init(4, 1);
    publish_shared();
  }
  __syncthreads();
  jitops::await_previous_kernel();
  const int warp = warp_index();
  if (warp < 4) {
    shrink_registers<504 - kGroups * kConsumerRegisters>();
    if (warp == 0) Producer(plan, shared).run();
    if (warp >= 4 - kGroups && is_elected()) accumulate(plan, shared, 3 - warp);
  } else {
    grow_registers<kConsumerRegisters>();
    Consumer(plan, shared, warp - 4).run();
  }
}

}  // namespace attention::backward
