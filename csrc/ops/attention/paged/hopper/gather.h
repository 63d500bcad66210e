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

// A thread's runs of a tile. In each pass it has one from each panel of a row, and its warp has four rows.
template <int Rows, int Columns>
struct Runs {
  static constexpr int kPasses = Rows / 16, kPanels = Columns / kPanelColumns;
  using Tile = SharedTile<Element, Rows, Columns>;

  // Calls visit(panel, address, exists). `own` is the address of own_row(), or null for zeros.
  template <class Type, class Visit>
  static JITOPS_DEVICE void each(const Type* own, int width, int pass, Visit visit) {
    const Type* from = row_of_lane(own, 4 * pass + lane_index() / 8);
    JITOPS_UNROLL
    for (int panel = 0; panel < kPanels; ++panel) {
      const int column = lane_index() % 8 * 8 + panel * kPanelColumns;
      visit(panel, from + column, from && (kIsLatent || column < width));
    }
  }

  static JITOPS_DEVICE uint32_t place(const Tile& tile, int pass, int panel) {
    return tile.chunk_address(lane_index() / 8 + pass % 2 * 4, lane_index() % 8 * 8) +
           threadIdx.x / 32 * (Rows / 4) * kPanelRowBytes +
           (pass / 2 * 8 * kPanelRowBytes + panel * tile.kPanelBytes);
  }
};

// Here and below, each warp arrives once at `loaded`, and readers must publish_shared() after their wait for
// it.
template <int Rows, int Columns>
JITOPS_DEVICE void copy_rows(SharedTile<Element, Rows, Columns>& tile, const Element* own, int width,
                             Barrier& loaded) {
  using R = Runs<Rows, Columns>;
  JITOPS_UNROLL
  for (int pass = 0; pass < R::kPasses; ++pass)
    R::each(own, width, pass, [&](int panel, const Element* from, bool exists) {
      copy_in_background(R::place(tile, pass, panel), from, exists);
    });
  // This adds an arrival to those that are awaited, and makes it once the thread's copies have landed.
  asm volatile("cp.async.mbarrier.arrive.shared::cta.b64 [%0];" ::"r"(loaded.address()) : "memory");
  loaded.arrive_as_warp();
}

// Some passes of a tile's fp8 rows, which wait in registers to be widened.
template <int Rows, int Columns, int Passes = Rows / 16>
class Codes {
 public:
  JITOPS_DEVICE void read(const Stored* own, int width, int first = 0) {
    JITOPS_UNROLL
    for (int i = 0; i < Passes; ++i)
      R::each(own, width, first + i,
              [&](int panel, const Stored* from, bool exists) { runs_[i][panel] = read_run(from, exists); });
  }

  JITOPS_DEVICE void write(SharedTile<Element, Rows, Columns>& tile, int first = 0) const {
    JITOPS_UNROLL
    for (int i = 0; i < Passes * R::kPanels; ++i) {
      const Run<Element> run = widened(runs_[i / R::kPanels][i % R::kPanels]);
      asm volatile("st.shared.v4.b32 [%0], {%1, %2, %3, %4};" ::"r"(
                       R::place(tile, first + i / R::kPanels, i % R::kPanels)),
                   "r"(run.words[0]), "r"(run.words[1]), "r"(run.words[2]), "r"(run.words[3]));
    }
  }

 private:
  using R = Runs<Rows, Columns>;
  Run<Stored> runs_[Passes][R::kPanels];
};

// Whether the registers hold a whole step of fp8 keys and values, read a step before it is widened.
inline constexpr bool kReadsAhead = kIsQuantised && (kHeadQK <= 128 || kIsLatent);

// The keys or the values, a step at a time. A `spot` is that of own_row().
template <int TileRows, int Columns, bool OfValues>
class CacheLoader {
 public:
  using Tile = SharedTile<Element, TileRows, Columns>;

  JITOPS_DEVICE CacheLoader(const Params& p, const Maps& maps) : p_(p), maps_(maps) {}

  // Says which step comes next.
  JITOPS_DEVICE void expect(int head, Spot spot) {
    head_ = head, spot_ = spot;
    if constexpr (kReadsAhead) read(0), read(1);
  }

  // Loads that step, and expects another.
  template <int Stages>
  JITOPS_DEVICE void deliver(Tile (&tiles)[Stages], Pipeline<Stages>& pipeline, uint32_t step, int next_head,
                             Spot next_spot) {
    if constexpr (kIsQuantised && !kReadsAhead) read(0), read(1);
    Tile& tile = tiles[pipeline.stage(step)];
    Barrier& loaded = pipeline.acquire(step);
    if constexpr (!kIsQuantised) {
      if (!load_boxes(tile, loaded)) copy_rows(tile, own(), width(), loaded);
    }
    head_ = next_head, spot_ = next_spot;
    if constexpr (kIsQuantised) {
      // One half is on its way while the other is widened.
      JITOPS_UNROLL
      for (int half = 0; half < 2; ++half) {
        halves_[half].write(tile, half * kHalf);
        if (half) loaded.arrive_as_warp();
        if (kReadsAhead) read(half);
      }
    }
  }

 private:
  static constexpr int kHalf = TileRows / 32;

  JITOPS_DEVICE void read(int half) { halves_[half].read(own(), width(), half * kHalf); }
  JITOPS_DEVICE const Stored* own() const { return row_at(p_, OfValues ? p_.v : p_.k, head_, spot_); }
  JITOPS_DEVICE int width() const { return OfValues ? p_.head_v : p_.head_qk; }

  // If all of a warp's rows lie in whole boxes, the copy engine takes them, which costs the products less.
  JITOPS_DEVICE bool load_boxes(Tile& tile, Barrier& loaded) const {
    const uint32_t down = lane_index() % kBoxRows;
    const Spot box{__shfl_sync(~0u, spot_.block, 0, kBoxRows), __shfl_sync(~0u, spot_.row, 0, kBoxRows)};
    const bool follows = maps_.across_blocks ? spot_.block == box.block + down
                                             : spot_.block == box.block && spot_.row == box.row + down;
    if (!maps_.exist || !__all_sync(~0u, follows && exists(p_, spot_))) return false;

    constexpr int kBoxes = TileRows / 4 / kBoxRows;
    Spot boxes[kBoxes];
    JITOPS_UNROLL
    for (int i = 0; i < kBoxes; ++i)
      boxes[i] = {__shfl_sync(~0u, box.block, i * kBoxRows), __shfl_sync(~0u, box.row, i * kBoxRows)};
    const uint32_t first = shared_address(&tile) + warp_index() * (TileRows / 4) * kPanelRowBytes;
    if (is_elected()) {
      loaded.arrive_expecting(sizeof tile / 4);
      JITOPS_UNROLL
      for (int i = 0; i < kBoxes * tile.kPanels; ++i) {
        const int which = i / tile.kPanels, panel = i % tile.kPanels;
        load_box(first + which * kBoxRows * kPanelRowBytes + panel * tile.kPanelBytes,
                 OfValues ? maps_.v : maps_.k,
                 {panel * kPanelColumns, int(boxes[which].row), head_, int(boxes[which].block)}, loaded);
      }
    }
    __syncwarp();
    return true;
  }

  const Params& p_;
  const Maps& maps_;
  int head_;
  Spot spot_;
  Codes<TileRows, Columns, kHalf> halves_[2];
};

// A thread must outlive its copies.
JITOPS_DEVICE void await_gathers() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// 64 rows of a tile's queries, from `first` on. acquire() waits for their room, and gives their barrier.
template <class Acquire>
JITOPS_DEVICE void load_queries(SharedTile<Element, kWarpgroupRows, kHeadQK>& tile, const Plan& plan,
                                const Target& target, int first, Acquire acquire) {
  const int row = first + own_row<kWarpgroupRows>(), width = plan.p.head_qk;
  if (!kIsQuantised || !plan.p.coded_q.data) {
    const Element* own = row_in(plan.p.q, plan, target, row);
    return copy_rows(tile, own, width, acquire());
  }
  // The keys and values on their way leave few registers.
  constexpr int kAtOnce = kHeadQK <= 128 ? 4 : kIsLatent ? 1 : 2;
  const Stored* own = row_in(plan.p.coded_q, plan, target, row);
  Barrier* loaded;
  JITOPS_UNROLL
  for (int pass = 0; pass < kWarpgroupRows / 16; pass += kAtOnce) {
    Codes<kWarpgroupRows, kHeadQK, kAtOnce> codes;
    codes.read(own, width, pass);
    if (!pass) loaded = &acquire();
    codes.write(tile, pass);
  }
  loaded->arrive_as_warp();
}

}  // namespace attention::paged::hopper
