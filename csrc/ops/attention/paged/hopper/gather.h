// A warpgroup brings rows that lie anywhere into a SharedTile. Each warp takes a quarter of them.
#pragma once

#include <jitops/sm90/copy.h>

#include "../pages.h"
#include "../runs.h"
#include "tiling.h"

namespace attention::paged::hopper {

using namespace sm90;

// The row whose address this thread finds.
template <int Rows>
JITOPS_DEVICE int own_row() {
  return threadIdx.x / 32 * (Rows / 4) + lane_index() % (Rows / 4);
}

// `own` is the address of own_row(), or null for zeros. acquire() waits until the tile may be written, and
// gives the barrier at which each warp then arrives. Readers must publish_shared() after their wait for it.
template <class Type, int Rows, int Columns, class Acquire>
JITOPS_DEVICE void gather(SharedTile<Element, Rows, Columns>& tile, const Type* own, int width,
                          Acquire acquire) {
  constexpr int kPasses = Rows / 16, kPanels = Columns / kPanelColumns;
  const int row = lane_index() / 8, column = lane_index() % 8 * 8, first = threadIdx.x / 32 * (Rows / 4);
  const uint32_t even = tile.chunk_address(row, column) + first * kPanelRowBytes;
  const uint32_t odd = tile.chunk_address(row + 4, column) + first * kPanelRowBytes;
  auto place = [&](int pass, int panel) {
    return (pass % 2 ? odd : even) + pass / 2 * 8 * kPanelRowBytes + panel * tile.kPanelBytes;
  };
  // Calls visit(panel, address, exists) for this thread's runs in four of the warp's rows.
  auto each_run = [&](int pass, auto visit) {
    const Type* from = row_of_lane(own, 4 * pass + row);
    JITOPS_UNROLL
    for (int panel = 0; panel < kPanels; ++panel)
      visit(panel, from + column + panel * kPanelColumns,
            from && (kIsLatent || column + panel * kPanelColumns < width));
  };

  if constexpr (sizeof(Type) == 2) {
    Barrier& loaded = acquire();
    JITOPS_UNROLL
    for (int pass = 0; pass < kPasses; ++pass)
      each_run(pass, [&](int panel, const Type* from, bool exists) {
        copy_in_background(place(pass, panel), from, exists);
      });
    // This adds an arrival to those that are awaited, and makes it once the thread's copies have landed.
    asm volatile("cp.async.mbarrier.arrive.shared::cta.b64 [%0];" ::"r"(loaded.address()) : "memory");
    loaded.arrive_as_warp();
  } else {
    constexpr int kAtOnce = kPasses * kPanels <= 18 ? kPasses : kPasses / 2;
    Barrier* loaded;
    JITOPS_UNROLL
    for (int done = 0; done < kPasses; done += kAtOnce) {
      Run<Type> runs[kAtOnce][kPanels];
      JITOPS_UNROLL
      for (int i = 0; i < kAtOnce; ++i)
        each_run(done + i,
                 [&](int panel, const Type* from, bool exists) { runs[i][panel] = read_run(from, exists); });
      if (!done) loaded = &acquire();
      JITOPS_UNROLL
      for (int i = 0; i < kAtOnce * kPanels; ++i) {
        const Run<Element> run = widened(runs[i / kPanels][i % kPanels]);
        asm volatile("st.shared.v4.b32 [%0], {%1, %2, %3, %4};" ::"r"(place(done + i / kPanels, i % kPanels)),
                     "r"(run.words[0]), "r"(run.words[1]), "r"(run.words[2]), "r"(run.words[3]));
      }
    }
    loaded->arrive_as_warp();
  }
}

// The same for rows of the cache, where `spot` is that of own_row(). If all of a warp's rows lie in whole
// boxes, the copy engine takes them, which leaves the multiprocessor's own loads and stores to the products.
template <int TileRows, int Columns, class Acquire>
JITOPS_DEVICE void gather_cached(SharedTile<Element, TileRows, Columns>& tile, const Params& p,
                                 const Maps& maps, bool of_values, int head, Spot spot, Acquire acquire) {
  if constexpr (!kIsQuantised) {
    const uint32_t down = lane_index() % kBoxRows;
    const Spot box{__shfl_sync(~0u, spot.block, 0, kBoxRows), __shfl_sync(~0u, spot.row, 0, kBoxRows)};
    const bool follows = maps.across_blocks ? spot.block == box.block + down
                                            : spot.block == box.block && spot.row == box.row + down;
    if (maps.exist && __all_sync(~0u, follows && exists(p, spot))) {
      constexpr int kBoxes = TileRows / 4 / kBoxRows;
      Spot boxes[kBoxes];
      JITOPS_UNROLL
      for (int i = 0; i < kBoxes; ++i)
        boxes[i] = {__shfl_sync(~0u, box.block, i * kBoxRows), __shfl_sync(~0u, box.row, i * kBoxRows)};
      const uint32_t first = shared_address(&tile) + warp_index() * (TileRows / 4) * kPanelRowBytes;
      Barrier& loaded = acquire();
      if (is_elected()) {
        loaded.arrive_expecting(sizeof tile / 4);
        JITOPS_UNROLL
        for (int i = 0; i < kBoxes * tile.kPanels; ++i) {
          const int down = i / tile.kPanels, panel = i % tile.kPanels;
          load_box(first + down * kBoxRows * kPanelRowBytes + panel * tile.kPanelBytes,
                   of_values ? maps.v : maps.k,
                   {panel * kPanelColumns, int(boxes[down].row), head, int(boxes[down].block)}, loaded);
        }
      }
      return __syncwarp();
    }
  }
  gather(tile, row_at(p, of_values ? p.v : p.k, head, spot), of_values ? p.head_v : p.head_qk, acquire);
}

// A thread must outlive its copies.
JITOPS_DEVICE void await_gathers() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// 64 rows of a tile's queries, from `first` on.
template <class Acquire>
JITOPS_DEVICE void gather_queries(SharedTile<Element, kWarpgroupRows, kHeadQK>& tile, const Plan& plan,
                                  const Target& target, int first, Acquire acquire) {
  const int row = first + own_row<kWarpgroupRows>();
  if (kIsQuantised && plan.p.coded_q.data)
    gather(tile, row_in(plan.p.coded_q, plan, target, row), plan.p.head_qk, acquire);
  else
    gather(tile, row_in(plan.p.q, plan, target, row), plan.p.head_qk, acquire);
}

}  // namespace attention::paged::hopper
