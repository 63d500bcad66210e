// A warpgroup brings rows that lie anywhere into a SharedTile. Each warp takes a quarter of them.
#pragma once

#include <jitops/sm90/tiles.h>

#include "../piece.h"
#include "../runs.h"
#include "tiling.h"

namespace attention::paged::hopper {

using namespace sm90;

// The row whose address this thread finds.
template <int Rows>
JITOPS_DEVICE int own_row() {
  return threadIdx.x / 32 * (Rows / 4) + lane_index() % (Rows / 4);
}

JITOPS_DEVICE const Stored* row_or_null(const KeyFinder& finder, const CachedHead& head, Spot spot) {
  return finder.exists(spot) ? head.at(spot) : nullptr;
}

// `own` is the address of own_row(), or null for zeros. acquire() waits until the tile may be written, and
// gives the barrier at which each thread then arrives. Readers must publish_shared() after their wait for it.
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
    const auto* from =
        reinterpret_cast<const Type*>(__shfl_sync(~0u, reinterpret_cast<uint64_t>(own), 4 * pass + row));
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
        asm volatile(
            "{.reg .pred p; setp.eq.b32 p, %2, 0; cp.async.cg.shared.global.L2::128B [%0], [%1], 16, p;}" ::
                "r"(place(pass, panel)),
            "l"(from), "r"(int(exists)));
      });
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(loaded.address()) : "memory");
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
    loaded->arrive();
  }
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
