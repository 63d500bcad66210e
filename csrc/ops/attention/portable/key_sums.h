// The fused backward's sums for grad_k and grad_v, which a block's teams keep in their registers.
#pragma once

#include <jitops/tiles/exchange.h>

#include "place.h"
#include "stream.h"

namespace attention::portable {

// A step's probabilities, or its scores' gradients, with a row for each key.
template <class T>
using StepWeights = StagedTile<Element, T::kRows, T::kStep>;

// A team's part of a gradient that `Teams` teams share.
template <class T, int Width, int Teams>
class GradientPart {
 public:
  JITOPS_DEVICE void add(StepWeights<T> weights, StepRows<T, Width> rows) {
    add_weighted_rows(sums_, weights, key_, rows, column_);
  }

  // After a barrier, since it takes over the shared memory.
  JITOPS_DEVICE void write(const Place<T>& at, Rows<Element> to, int width, float scale) {
    sums_.each([&](float& x, int, int) { x *= scale; });
    write_rows<true>(at.key_rows(to, at.head, width).from_row(at.block_row + key_).from_column(column_),
                     sums_, Room<Element, T::kSumKeys, kRoomWidth>{0});
  }

 private:
  static constexpr int kDown = T::kRows / T::kSumKeys, kAcross = Teams / kDown, kColumns = Width / kAcross;
  static_assert(Teams % kDown == 0 && Width % kAcross == 0, "the teams must share out the gradient");
  // The same for either gradient, so that a team never writes in another's room.
  static constexpr int kRoomWidth = (kHeadQK / kAcross + 63) / 64 * 64;
  static_assert(kRoomBytes<Element, T::kTeams * T::kSumKeys, kRoomWidth> <= T::kSharedBytes);

  const unsigned place_ = unsigned(team()) % Teams;
  const int key_ = place_ % kDown * T::kSumKeys, column_ = place_ / kDown * kColumns;
  WeightedSums<T::kSumKeys, kColumns> sums_{};
};

// Each team has a part of each gradient.
template <class T, bool EquallyWide = kHeadQK == kHeadV>
class KeySums {
 public:
  JITOPS_DEVICE void add(StepWeights<T> probabilities, StepWeights<T> grads, const Step<T>& step) {
    of_keys_.add(grads, step.qk), of_values_.add(probabilities, step.v);
  }
  JITOPS_DEVICE void write(const BackwardParams& p, const Place<T>& at) {
    of_keys_.write(at, p.grad_k, p.head_qk, p.scale), of_values_.write(at, p.grad_v, p.head_v, 1);
  }

 private:
  GradientPart<T, kHeadQK, T::kTeams> of_keys_;
  GradientPart<T, kHeadV, T::kTeams> of_values_;
};

// Half of the teams take each gradient, since one large part reads less than two small ones.
template <class T>
class KeySums<T, true> {
 public:
  JITOPS_DEVICE void add(StepWeights<T> probabilities, StepWeights<T> grads, const Step<T>& step) {
    part_.add({has_keys_ ? grads.data : probabilities.data}, {has_keys_ ? step.qk.data : step.v.data});
  }
  JITOPS_DEVICE void write(const BackwardParams& p, const Place<T>& at) {
    part_.write(at, has_keys_ ? p.grad_k : p.grad_v, has_keys_ ? p.head_qk : p.head_v,
                has_keys_ ? p.scale : 1);
  }

 private:
  const bool has_keys_ = team() < T::kTeams / 2;
  GradientPart<T, kHeadQK, T::kTeams / 2> part_;
};

}  // namespace attention::portable
