// How the Hopper paged kernels divide their work. The host and the kernels both read it.
#pragma once

#include "../../hopper/plan.h"
#include "../plan.h"

namespace attention::paged::hopper {

// The copy engine takes a cache's rows in boxes of this many, wherever they follow each other.
inline constexpr int kBoxRows = 16;

// Their axes are feature, row, head and block.
struct Maps {
  sm90::TensorMap k, v;
  bool exist;
  bool across_blocks;  // whether a box has one row of each of several blocks
};

// A warpgroup loads, and `Groups` more multiply.
template <int Groups, int Rows, int Step>
struct Tiling {
  static constexpr int kGroups = Groups, kRows = Rows, kStep = Step;
  static constexpr int kThreads = (1 + Groups) * sm90::kWarpgroupThreads;
  static constexpr int kSharedBytes = attention::kSharedBytes, kResident = 1;
  static constexpr int kTileCost = 1, kLeastShare = 3;  // in steps
};

// Widening fp8 takes the registers of a third warpgroup.
inline constexpr int kPrefillGroups = kIsQuantised ? 2 : forward::kGroups;
using Prefill = Tiling<kPrefillGroups, kPrefillGroups * sm90::kWarpgroupRows, forward::kBlockKeys>;
// Both warpgroups have the same rows, and half of the values' features each.
using Latent = Tiling<2, sm90::kWarpgroupRows, 64>;

}  // namespace attention::paged::hopper
