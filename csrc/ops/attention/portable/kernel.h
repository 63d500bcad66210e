// All that a kernel's source needs.
#pragma once

#include "place.h"
#include "scoring.h"
#include "stream.h"

// Defines name_fast and name_general, which call name<Tiling>(params, grid).
#define ATTENTION_KERNELS(name, pass, Params)              \
  ATTENTION_KERNEL(name##_fast, name, pass, false, Params) \
  ATTENTION_KERNEL(name##_general, name, pass, true, Params)
#define ATTENTION_KERNEL(symbol, body, pass, general, Params)                                         \
  using symbol##_tiling = Tiling<pass, general>;                                                      \
  extern "C" __global__ void __launch_bounds__(symbol##_tiling::kThreads, symbol##_tiling::kResident) \
      symbol(Params p, Grid grid) {                                                                   \
    jitops::await_previous_kernel();                                                                  \
    body<symbol##_tiling>(p, grid);                                                                   \
  }
