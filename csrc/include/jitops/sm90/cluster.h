// Blocks of a cluster that load a tile together, each a part of it for all.
#pragma once

#include <jitops/sm90/tiles.h>

namespace jitops::sm90 {

JITOPS_DEVICE uint32_t rank_in_cluster() {
  uint32_t rank;
  asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
  return rank;
}

// A __syncthreads() for the whole cluster, after which all may use the barriers that any has initialised.
JITOPS_DEVICE void start_cluster() {
  asm volatile("fence.mbarrier_init.release.cluster; barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::
                   : "memory");
}

// In a cluster a shared address has the block's rank in its top byte, for which a product has no room.
template <class View>
JITOPS_DEVICE View without_rank(View view) {
  return {view.address & 0xffffff};
}

// A warp arrives once at this barrier in each block. They must all outlive that.
template <int Blocks>
JITOPS_DEVICE void arrive_in_every_block(Barrier& barrier) {
  __syncwarp();
  asm volatile(
      "{.reg .pred p; .reg .b32 remote; setp.lt.u32 p, %1, %2; @p mapa.shared::cluster.u32 remote, %0, %1;"
      "@p mbarrier.arrive.shared::cluster.b64 _, [remote];}" ::"r"(barrier.address()),
      "r"(lane_index()), "n"(Blocks)
      : "memory");
}

// Loads a box of a two-dimensional map to the same address in each block, and counts it at each one's
// barrier.
template <int Blocks>
JITOPS_DEVICE void load_into_every_block(uint32_t address, const TensorMap& map, int column, int row,
                                         Barrier& loaded) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster "
      "[%0], [%1, {%2, %3}], [%4], %5;" ::"r"(address),
      "l"(&map), "r"(column), "r"(row), "r"(loaded.address()), "n"((1 << Blocks) - 1)
      : "memory");
}

}  // namespace jitops::sm90
