// Copies between global and shared memory.
#pragma once

#include <jitops/sm90/tiles.h>

namespace jitops::sm90 {

// Where a tile's rows are in a RowsMap, and how many of them count. That may exceed the tile, or be negative.
struct RowsAt {
  int batch, head, row, count;

  JITOPS_DEVICE RowsAt skip(int rows) const { return {batch, head, row + rows, count - rows}; }
};

JITOPS_DEVICE void prefetch_map(const TensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map));
}

// One thread starts to load the box whose first element has these coordinates, one for each axis of the map.
// The box's bytes count at `loaded`, which must be told to expect them.
template <int Rank>
JITOPS_DEVICE void load_box(uint32_t address, const TensorMap& map, const int (&at)[Rank], Barrier& loaded) {
  static_assert(Rank <= 5, "a map has up to 5 axes");
#define JITOPS_DETAIL_LOAD_BOX(rank, names, ...)                        \
  if constexpr (Rank == rank)                                           \
  asm volatile("cp.async.bulk.tensor." #rank                            \
               "d.shared::cluster.global.mbarrier::complete_tx::bytes " \
               "[%0], [%1, {" names "}], [%2];" ::"r"(address),         \
               "l"(&map), "r"(loaded.address()), __VA_ARGS__            \
               : "memory")
  JITOPS_DETAIL_LOAD_BOX(1, "%3", "r"(at[0]));
  JITOPS_DETAIL_LOAD_BOX(2, "%3, %4", "r"(at[0]), "r"(at[1]));
  JITOPS_DETAIL_LOAD_BOX(3, "%3, %4, %5", "r"(at[0]), "r"(at[1]), "r"(at[2]));
  JITOPS_DETAIL_LOAD_BOX(4, "%3, %4, %5, %6", "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]));
  JITOPS_DETAIL_LOAD_BOX(5, "%3, %4, %5, %6, %7", "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]), "r"(at[4]));
#undef JITOPS_DETAIL_LOAD_BOX
}

namespace detail {

// A load's coordinates along the two axes of rows in a CountedRowsMap.
struct InWindow {
  int row, start;

  template <int Rows>
  JITOPS_DEVICE InWindow(const CountedRowsMap<Rows>& map, RowsAt at)
      : start(at.count > 0 ? max(at.row + min(at.count - map.window, 0), 0) : 0) {
    row = at.count > 0 ? at.row - start : map.window;
  }
};

}  // namespace detail

// The rows of a tile for which is_named(row) holds, as Loader::load_without() takes them: bit i of a lane's
// result stands for row 32 * i + lane.
template <int Rows, class Test>
JITOPS_DEVICE uint32_t rows_where(Test is_named) {
  static_assert(Rows % 32 == 0, "rows can be named only in a tile of a multiple of 32");
  uint32_t bits = 0;
  JITOPS_UNROLL
  for (int i = 0; i < Rows / 32; ++i) bits |= uint32_t(is_named(32 * i + lane_index())) << i;
  return bits;
}

// Into L2, for a tile whose shared memory is still in use.
template <int Columns, int Rows>
JITOPS_DEVICE void prefetch(const RowsMap<Rows>& map, RowsAt at, int first_column = 0) {
  JITOPS_UNROLL
  for (int column = 0; column < Columns; column += kPanelColumns)
    asm volatile("cp.async.bulk.prefetch.tensor.4d.L2.global [%0, {%1, %2, %3, %4}];" ::"l"(&map),
                 "r"(first_column + column), "r"(at.row), "r"(at.head), "r"(at.batch));
}
template <int Columns, int Rows>
JITOPS_DEVICE void prefetch(const CountedRowsMap<Rows>& map, RowsAt at) {
  const detail::InWindow in(map, at);
  JITOPS_UNROLL
  for (int column = 0; column < Columns; column += kPanelColumns)
    asm volatile("cp.async.bulk.prefetch.tensor.5d.L2.global [%0, {%1, %2, %3, %4, %5}];" ::"l"(&map),
                 "r"(column), "r"(at.head), "r"(in.row), "r"(in.start), "r"(at.batch));
}

// A tile to be loaded, and the tensor that it comes from.
template <class Element, int Rows, int Columns>
struct TileLoad {
  SharedTile<Element, Rows, Columns>& tile;
  const RowsMap<Rows>& map;
  int first_column;

  JITOPS_DEVICE int bytes() const { return sizeof tile; }
  JITOPS_DEVICE void start(RowsAt at, Barrier& loaded) const {
    JITOPS_UNROLL
    for (int panel = 0; panel < tile.kPanels; ++panel)
      load_box(shared_address(tile.panels[panel]), map.map,
               {first_column + panel * kPanelColumns, at.row, at.head, at.batch}, loaded);
  }
};

template <class Element, int Rows, int Columns>
struct CountedTileLoad {
  SharedTile<Element, Rows, Columns>& tile;
  const CountedRowsMap<Rows>& map;

  JITOPS_DEVICE int bytes() const { return map.box_rows * map.box_heads * Columns * sizeof(Element); }
  JITOPS_DEVICE void start(RowsAt at, Barrier& loaded) const {
    const detail::InWindow in(map, at);
    JITOPS_UNROLL
    for (int panel = 0; panel < tile.kPanels; ++panel)
      load_box(shared_address(tile.panels[panel]), map.map,
               {panel * kPanelColumns, at.head, in.row, in.start, at.batch}, loaded);
  }
  // Those that land though they do not count.
  JITOPS_DEVICE uint32_t stray_rows(RowsAt at) const {
    if (at.count <= 0 || at.row + at.count >= map.window) return 0;
    return rows_where<Rows>([&](int row) { return row >= at.count * map.box_heads; });
  }
  JITOPS_DEVICE void clear_row(int row) const { tile.clear_row(row); }
};

// An object that is loaded as it lies, aligned to 16 bytes.
template <class Object>
struct ObjectLoad {
  Object& shared;
  const Object& global;

  JITOPS_DEVICE int bytes() const { return sizeof(Object); }
  JITOPS_DEVICE void start(RowsAt, Barrier& loaded) const {
    asm volatile(
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(
            shared_address(&shared)),
        "l"(&global), "n"(sizeof(Object)), "r"(loaded.address())
        : "memory");
  }
  JITOPS_DEVICE uint32_t stray_rows(RowsAt) const { return 0; }
  JITOPS_DEVICE void clear_row(int) const {}
};

// The first column is a multiple of 8.
template <class Element, int Rows, int Columns>
JITOPS_DEVICE TileLoad<Element, Rows, Columns> into(SharedTile<Element, Rows, Columns>& tile,
                                                    const RowsMap<Rows>& map, int first_column = 0) {
  return {tile, map, first_column};
}
template <class Element, int Rows, int Columns>
JITOPS_DEVICE CountedTileLoad<Element, Rows, Columns> into(SharedTile<Element, Rows, Columns>& tile,
                                                           const CountedRowsMap<Rows>& map) {
  return {tile, map};
}
template <class Object>
JITOPS_DEVICE ObjectLoad<Object> into(Object& shared, const Object* global) {
  return {shared, *global};
}

// A warp that has the copy engine (TMA) load tiles. It needs a barrier of its own, for one arrival.
class Loader {
 public:
  JITOPS_DEVICE explicit Loader(Barrier& landed) : landed_(landed) {}

  // Makes one arrival at `loaded`.
  template <class... Loads>
  static JITOPS_DEVICE void load(Barrier& loaded, RowsAt at, Loads... loads) {
    if (is_elected()) {
      loaded.arrive_expecting((loads.bytes() + ...));
      (loads.start(at, loaded), ...);
    }
    __syncwarp();
  }

  // The same through a CountedRowsMap, with zeros in all rows that do not count or are `unwanted`. That is
  // for a product that sums over rows: a weight of 0 does not undo a NaN.
  template <class... Loads>
  JITOPS_DEVICE void load_without(uint32_t unwanted, Barrier& loaded, RowsAt at, Loads... loads) {
    unwanted |= (loads.stray_rows(at) | ...);
    const bool must_clear = __any_sync(~0u, unwanted);
    load(must_clear ? landed_ : loaded, at, loads...);
    if (!must_clear) return;
    landed_.wait(parity_), parity_ ^= 1;
    JITOPS_NO_UNROLL
    for (; unwanted; unwanted &= unwanted - 1)
      (loads.clear_row(32 * (__ffs(unwanted) - 1) + lane_index()), ...);
    publish_shared();
    loaded.arrive_as_warp();
    __syncwarp();
  }

 private:
  Barrier& landed_;
  uint32_t parity_ = 0;
};

// One thread has the copy engine store a whole object, or add its floats to those in global memory.
template <class Object>
JITOPS_DEVICE void store_object(Object* global, const Object& shared) {
  asm volatile(
      "cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2; cp.async.bulk.commit_group;" ::"l"(global),
      "r"(shared_address(&shared)), "n"(sizeof shared)
      : "memory");
}
template <class Object>
JITOPS_DEVICE void add_object(Object* global, const Object& shared) {
  asm volatile(
      "cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2; "
      "cp.async.bulk.commit_group;" ::"l"(global),
      "r"(shared_address(&shared)), "n"(sizeof shared)
      : "memory");
}
JITOPS_DEVICE void await_stores_read() { asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory"); }
JITOPS_DEVICE void await_stores_written() { asm volatile("cp.async.bulk.wait_group 0;" ::: "memory"); }

// Rows in global memory, each aligned to 16 bytes.
template <class Element>
struct GlobalRows {
  Element* data;
  int64_t stride;
  int rows, columns;
};

namespace detail {

// line(i) is where row lane_index() / 8 + 4 * i starts. It is asked for each i in turn.
template <class Element, int Columns, class Line>
JITOPS_DEVICE void store_lines(Line line, int row_count, int columns,
                               const NarrowFragment<Element, Columns>& fragment,
                               SharedTile<Element, kWarpRows, kPanelColumns>& staging) {
  constexpr int kChunk = 8, kRowsAtOnce = 4;
  const int row = lane_index() / 8, column = lane_index() % 8 * kChunk;
  const int rows_left = row_count - row, columns_left = columns - column;
  char* lines[kWarpRows / kRowsAtOnce];
  JITOPS_UNROLL
  for (int i = 0; i < kWarpRows / kRowsAtOnce; ++i) lines[i] = reinterpret_cast<char*>(line(i) + column);
  JITOPS_UNROLL
  for (int first = 0; first < Columns; first += kPanelColumns) {
    put_rows(staging, 0, fragment, first);
    __syncwarp();
    const int rows = first < columns_left ? rows_left : 0;
    // In assembly, since nvcc would split each store or branch round it.
    JITOPS_UNROLL
    for (int i = 0; i < kWarpRows / kRowsAtOnce; ++i)
      asm volatile(
          "{.reg .pred p; .reg .b32 a, b, c, d; ld.shared.v4.b32 {a, b, c, d}, [%0]; setp.lt.s32 p, %2, %3;"
          "@p st.global.v4.b32 [%1], {a, b, c, d};}" ::"r"(
              staging.chunk_address(row + i * kRowsAtOnce, column)),
          "l"(lines[i] + first * sizeof(Element)), "r"(i * kRowsAtOnce), "r"(rows)
          : "memory");
    __syncwarp();
  }
}

}  // namespace detail

// A warp stores what fits of its 16 rows of a fragment. Shared memory of its own turns them into whole lines.
template <class Element, int Columns>
JITOPS_DEVICE void store_rows(GlobalRows<Element> to, const NarrowFragment<Element, Columns>& fragment,
                              SharedTile<Element, kWarpRows, kPanelColumns>& staging) {
  Element* next = to.data + lane_index() / 8 * to.stride;
  auto line = [&](int i) { return i ? next += 4 * to.stride : next; };
  detail::store_lines(line, to.rows, to.columns, fragment, staging);
}

// The same for rows that lie anywhere: row_at(i) gives the address of row i.
template <class Element, int Columns, class RowAt>
JITOPS_DEVICE void scatter_rows(RowAt row_at, int rows, int columns,
                                const NarrowFragment<Element, Columns>& fragment,
                                SharedTile<Element, kWarpRows, kPanelColumns>& staging) {
  detail::store_lines([&](int i) { return row_at(lane_index() / 8 + 4 * i); }, rows, columns, fragment,
                      staging);
}

}  // namespace jitops::sm90
