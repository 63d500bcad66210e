// The rows that pass by a block, a step at a time.
#pragma once

#include "../sequences.h"
#include "tiles.h"

namespace attention::portable {

// The streamed rows that all teams work on at once.
template <class T>
struct Step {
  StepRows<T, kHeadQK> qk;  // keys, or queries
  StepRows<T, kHeadV> v;    // values, or the output's gradient
  RowTotals* totals;        // only beside queries
};

// Brings each step to shared memory while the block works on the one before. All threads take part.
template <class T>
class Stream {
 public:
  // The rows in `range` then come from one call of next() for each step, and zeros after them.
  JITOPS_DEVICE void open(Range range, const Input& qk, const Input& v, const RowTotals* totals = nullptr) {
    qk_.open(qk.up_to_row(range.end).from_row(range.begin));
    v_.open(v.up_to_row(range.end).from_row(range.begin));
    if constexpr (T::kHoldsKeys) next_totals_ = totals + range.begin + threadIdx.x;
    rows_left_ = range.end - range.begin;
    request();
  }

  // The step lasts until the next call.
  JITOPS_DEVICE Step<T> next() {
    const Step<T> step = await();
    request();
    return step;
  }

  // The two halves of next(), for a kernel that has a better time for the second. After the last step,
  // the first is only a barrier.
  JITOPS_DEVICE Step<T> await() {
    const Step<T> step = stage();
    if (kStages == 1) __syncthreads();
    qk_.finish(step.qk), v_.finish(step.v);
    if (copies_totals()) totals_.finish(step.totals + threadIdx.x);
    await_copies();
    __syncthreads();
    if (kStages == 2) offset_ = T::kStageBytes - offset_;
    return step;
  }
  JITOPS_DEVICE void request() {
    if (rows_left_ <= 0) return;
    const Step<T> to = stage();
    qk_.start(to.qk), v_.start(to.v);
    if (copies_totals()) totals_.start(to.totals + threadIdx.x, next_totals_, int(threadIdx.x) < rows_left_);
    if constexpr (T::kHoldsKeys) next_totals_ += T::kStep;
    rows_left_ -= T::kStep;
  }

 private:
  static_assert(T::kStep <= T::kThreads);
  static JITOPS_DEVICE bool copies_totals() { return T::kHoldsKeys && threadIdx.x < T::kStep; }

  JITOPS_DEVICE Step<T> stage() const {
    return {{shared_at<Staged<Element>>(offset_)},
            {shared_at<Staged<Element>>(offset_ + T::kStep * kBytesQK)},
            shared_at<RowTotals>(offset_ + T::kStep * (kBytesQK + kBytesV))};
  }

  int rows_left_, offset_ = 0;
  RowsCopy<Element, T::kStep, kHeadQK, T::kThreads, !T::kGeneral> qk_;
  RowsCopy<Element, T::kStep, kHeadV, T::kThreads, !T::kGeneral> v_;
  ValueCopy<RowTotals> totals_;
  const RowTotals* next_totals_;
};

}  // namespace attention::portable
