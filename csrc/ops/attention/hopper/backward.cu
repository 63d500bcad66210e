// Attention's backward on Hopper. A block takes one tile of keys after another, and each consumer warpgroup
// sums grad_k and grad_v for 64 of them over the queries that one warp loads. Scores are kept transposed, a
// row to a key. Two more threads add each step's grad_q to sums in global memory.
//
// A step is five products, and the two schedules below differ in how many of them run at once:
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

// Heads of up to 128 leave registers for two blocks of scores, so products run behind all the arithmetic.
JITOPS_DEVICE void Consumer::step_for_narrow_heads(const Step& step) {
  const auto [q, grad_out, k, v, statistics] = await_factors();

  // The weights, while the grads are multiplied.
  Scores scores, grads;
  multiply(scores, k, transposed(q));
  multiply(grads, v, transposed(grad_out));
  const bool huge = uniform(statistics.has_huge_rows);
  await_products<1>(scores);
  weigh(scores, statistics, step, huge);
  NarrowScores weights = narrow<Element>(scores);

  await_products(grads);
  if (step.last) shared_.values.release(tiles_);
  differentiate(grads, scores, statistics);
  NarrowScores grad_scores = narrow<Element>(grads);

  // grad_v, while the warpgroups exchange their grad_scores.
  multiply_add(grad_v_, weights, grad_out);
  const auto of_all_keys = exchange(grad_scores);
  shared_.exchange.await(step_);

  // The share comes first, so that it can leave while grad_k is multiplied.
  Fragment<64> share;
  multiply(share, of_all_keys, shared_.k.view<kTileKeys, 64>(0, kBlockQueries == 64 ? 64 * group_ : 0));
  multiply_add(grad_k_, grad_scores, q);
  Barrier& handed_over = shared_.shares[group_].acquire(step_);
  await_products<1>(share, grad_v_);
  shared_.exchange.release(step_);
  if (step.last) shared_.keys.release(tiles_);
  put_share(share, 0);
  publish_shared();
  handed_over.arrive_as_warp();

  await_products(grad_k_);
  shared_.queries.release(step_);
}

// With heads of 192, grad_k leaves registers for one block of scores at a time, so fewer products overlap.
JITOPS_DEVICE void Consumer::step_for_wide_heads(const Step& step) {
  const auto [q, grad_out, k, v, statistics] = await_factors();

  // Only the rounded weights are kept, and the grads take the registers of the scores.
  Scores scores, grads;
  multiply(scores, k, transposed(q));
  const bool huge = uniform(statistics.has_huge_rows);
  await_products(scores);
  weigh(scores, statistics, step, huge);
  NarrowScores weights = narrow<Element>(scores);

  multiply(grads, v, transposed(grad_out));
  multiply_add(grad_v_, weights, grad_out);
  await_products(grads);
  if (step.last) shared_.values.release(tiles_);
  differentiate(grads, weights, statistics);
  NarrowScores grad_scores = narrow<Element>(grads);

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
  put_share(share, 0), put_share(rest, 64);
  publish_shared();
  handed_over.arrive_as_warp();
}

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    attention_backward(const __grid_constant__ Plan plan) {
  Shared& shared = shared_layout<Shared>();
  if (threadIdx.x == 0) {
    prefetch_map(plan.q.map), prefetch_map(plan.k.map), prefetch_map(plan.v.map),
        prefetch_map(plan.grad_out.map);
    shared.landed.init(1);
    shared.work.init(1, kWarps + kGroups);
    shared.keys.init(1, kWarps), shared.values.init(1, kWarps), shared.queries.init(1, kWarps);
    shared.exchange.init(kWarps, kWarps);
    for (auto& shares : shared.shares) shares.init(4, 1);
    publish_shared();
  }
  __syncthreads();
  jitops::await_previous_kernel();
  const int warp = warp_index();
  if (warp < 4) {
    shrink_registers<504 - kGroups * kConsumerRegisters>();
    if (warp == 0) produce(plan, shared);
    if (warp >= 4 - kGroups && is_elected()) accumulate(plan, shared, 3 - warp);
  } else {
    grow_registers<kConsumerRegisters>();
    Consumer(plan, shared, warp - 4).run();
  }
}

}  // namespace attention::backward
