// The kernel that decodes, in either tiling.
#pragma once

#include "../decode_schedule.h"
#include "attend.h"

#define ATTENTION_DECODE_KERNEL(name, T)                                                    \
  extern "C" __global__ void __launch_bounds__(T::kThreads, T::kResident) name(Plan plan) { \
    jitops::await_previous_kernel();                                                        \
    DecodeSchedule<T> schedule(plan, threadIdx.x == 0);                                     \
    for (Piece piece; schedule.next(piece);) Attender<T>(plan, piece).run();                \
  }
