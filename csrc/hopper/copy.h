// Copies between global and shared memory by the copy engine. One thread starts each.
#pragma once

#include "tiles.h"

namespace hopper {

// Where a tile's rows are in a RowsMap. `count` may exceed the tile, or be negative.
struct RowsAt {
  int batch, head, row, count;

  JITOPS_DEVICE RowsAt skip(int rows) const { return {batch, head, row + rows, count - rows}; }
};

namespace detail {

template <int Rows>
JITOPS_DEVICE int rows_present(RowsAt at) {
  return max(min(at.count, Rows), 0);
}

}  // namespace detail

// The operands that name a panel of a RowsMap.
#define HOPPER_PANEL "[%0, {%1, %2, %3, %4, %5}]"
#define HOPPER_PANEL_AT(column)                                       \
  "l"(&map), "r"(column), "r"(Rows - detail::rows_present<Rows>(at)), \
      "r"(at.row + detail::rows_present<Rows>(at)), "r"(at.head), "r"(at.batch)

JITOPS_DEVICE void prefetch_map(const TensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map));
}

// Counts sizeof tile bytes at the barrier, which must expect them.
template <class Element, int Rows, int Columns>
JITOPS_DEVICE void load(SharedTile<Element, Rows, Columns>& tile, const RowsMap<Rows>& map, RowsAt at,
                        Barrier& loaded) {
  JITOPS_UNROLL
  for (int panel = 0; panel < tile.kPanels; ++panel)
    asm volatile(
        "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes [%6], " HOPPER_PANEL
        ", [%7];" ::HOPPER_PANEL_AT(panel * kPanelColumns),
        "r"(shared_address(tile.panels[panel])), "r"(loaded.address())
        : "memory");
}

// Into L2, for a tile whose shared memory is still in use.
template <int Columns, int Rows>
JITOPS_DEVICE void prefetch(const RowsMap<Rows>& map, RowsAt at) {
  JITOPS_UNROLL
  for (int column = 0; column < Columns; column += kPanelColumns)
    asm volatile("cp.async.bulk.prefetch.tensor.5d.L2.global " HOPPER_PANEL ";" ::HOPPER_PANEL_AT(column));
}

template <class Element, int Rows, int Columns>
JITOPS_DEVICE void store(const RowsMap<Rows>& map, RowsAt at, int first_column,
                         const SharedTile<Element, Rows, Columns>& tile) {
  JITOPS_UNROLL
  for (int panel = 0; panel < tile.kPanels; ++panel)
    asm volatile("cp.async.bulk.tensor.5d.global.shared::cta.bulk_group " HOPPER_PANEL
                 ", [%6];" ::HOPPER_PANEL_AT(first_column + panel * kPanelColumns),
                 "r"(shared_address(tile.panels[panel]))
                 : "memory");
}

#undef HOPPER_PANEL
#undef HOPPER_PANEL_AT

// These copy a whole object as it lies, aligned to 16 bytes.
template <class Object>
JITOPS_DEVICE void load_bytes(Object& shared, const void* global, Barrier& loaded) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(
          shared_address(&shared)),
      "l"(global), "n"(sizeof shared), "r"(loaded.address())
      : "memory");
}
template <class Object>
JITOPS_DEVICE void store_bytes(void* global, const Object& shared) {
  asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;" ::"l"(global),
               "r"(shared_address(&shared)), "n"(sizeof shared)
               : "memory");
}
template <class Object>
JITOPS_DEVICE void add_floats(void* global, const Object& shared) {
  asm volatile("cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;" ::"l"(global),
               "r"(shared_address(&shared)), "n"(sizeof shared)
               : "memory");
}

// The waits cover this thread's stores up to its last commit.
JITOPS_DEVICE void commit_stores() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }
JITOPS_DEVICE void await_stores_read() { asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory"); }
JITOPS_DEVICE void await_stores_written() { asm volatile("cp.async.bulk.wait_group 0;" ::: "memory"); }

// A warp stores its 16 rows of a fragment, through shared memory of its own. That stays in use until the
// warp's await_stores_read().
template <class Element, int StagedColumns, int Columns>
JITOPS_DEVICE void store_rows(const RowsMap<kWarpRows>& map, RowsAt at,
                              const NarrowFragment<Element, Columns>& rows,
                              SharedTile<Element, kWarpRows, StagedColumns>& staging) {
  static_assert(Columns % StagedColumns == 0);
  JITOPS_UNROLL
  for (int column = 0; column < Columns; column += StagedColumns) {
    await_stores_read();
    __syncwarp();
    put_rows(staging, 0, rows, column);
    publish_shared();
    __syncwarp();
    if (is_elected()) store(map, at, column, staging), commit_stores();
  }
}

}  // namespace hopper
