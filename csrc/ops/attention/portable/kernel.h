// All that a kernel's source needs.
#pragma once

#include "place.h"
#include "scoring.h"
#include "stream.h"

// Defines name_fast and name_general, which call name<Tiling>(params, grid).
#define ATTENTION_KERNELS(name, pass, Params)                     \
  using name##_fast_tiling = Tiling<pass, false>;                 \
  using name##_general_tiling = Tiling<pass, true>;               \
  ATTENTION_KERNEL(name##_fast, name, name##_fast_tiling, Params) \
  ATTENTION_KERNEL(name##_general, name, name##_general_tiling, Params)
#define ATTENTION_KERNEL(symbol, body, T, Params)                                                       \
  extern "C" __global__ void __launch_bounds__(T::kThreads, T::kResident) symbol(Params p, Grid grid) { \
    jitops::await_previous_kernel();                                                                    \
    body<T>(p, grid);                                                                                   \
  }
