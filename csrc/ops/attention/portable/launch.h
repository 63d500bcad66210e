// Starts a pass: chooses between its two kernels, and lays out their blocks.
#pragma once

#include <jitops/launch.h>

#include "../kind.h"
#include "tiling.h"

namespace attention::portable {

template <class T, class Params>
void launch_tiles(jitops::Kernel<Params, Grid>& kernel, const Params& p, Sequences held, int heads) {
  // HIP counts a launch's threads in 32 bits.
  constexpr int64_t kBlocksPerLaunch = (int64_t(1) << 31) / T::kThreads;
  // Enough that the light tiles at a bundle's end even out its heavy ones, and few enough that the L2 cache
  // keeps the rows that they stream.
  constexpr int kBlocksPerMultiprocessor = 4;
  // AMD deals blocks in turn to 8 dies, each with its own cache, so a strand then stays on one.
  constexpr int kDies = kTeamSize == 64 ? 8 : 1;

  Grid grid{};
  grid.strands = held.starts ? heads : int64_t(heads) * p.batch;
  grid.tiles = tile_count(held, held.starts ? p.batch : 1, T::kRows);
  const int64_t blocks = grid.strands * grid.tiles;
  if (blocks == 0) return;
  grid.bundle = (kBlocksPerMultiprocessor * jitops::multiprocessors() / grid.tiles / kDies + 1) * kDies;
  for (; grid.first_block < blocks; grid.first_block += kBlocksPerLaunch) {
    const int64_t left = blocks - grid.first_block;
    const jitops::Extent extent{left < kBlocksPerLaunch ? left : kBlocksPerLaunch, T::kParts};
    kernel({extent, T::kThreads, T::kSharedBytes, true}, p, grid);
  }
}

template <Pass ThePass, class Params>
class Kernels {
 public:
  constexpr Kernels(const char* object, const char* fast, const char* general)
      : fast_(object, fast), general_(object, general) {}

  // `held` and `heads` are those of the pass's results.
  void launch(const Params& p, Sequences held, int heads) {
    if (!is_plain(p, p.extras)) return launch_tiles<Tiling<ThePass, true>>(general_, p, held, heads);
    launch_tiles<Tiling<ThePass, false>>(fast_, p, held, heads);
  }

 private:
  jitops::Kernel<Params, Grid> fast_, general_;
};

}  // namespace attention::portable
