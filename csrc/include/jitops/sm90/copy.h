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

// Into L2, for a tile whose shared memory is still in use.
template <int Columns, int Rows>
JITOPS_DEVICE void prefetch(const RowsMap<Rows>& map, RowsAt at) {
  JITOPS_UNROLL
  for (int column = 0; column < Columns; column += kPanelColumns)
    asm volatile("cp.async.bulk.prefetch.tensor.4d.L2.global [%0, {%1, %2, %3, %4}];" ::"l"(&map),
                 "r"(column), "r"(at.row), "r"(at.head), "r"(at.batch));
}

// A tile to be loaded, and the tensor that it comes from.
template <class Element, int Rows, int Columns>
struct TileLoad {
  static constexpr int kBytes = sizeof(SharedTile<Element, Rows, Columns>);

  SharedTile<Element, Rows, Columns>& tile;
  const RowsMap<Rows>& map;

  JITOPS_DEVICE void start(RowsAt at, Barrier& loaded) const {
    JITOPS_UNROLL
    for (int panel = 0; panel < tile.kPanels; ++panel)
      load_box(shared_address(tile.panels[panel]), map.map,
               {panel * kPanelColumns, at.row, at.head, at.batch}, loaded);
  }

  JITOPS_DEVICE bool has_stray_rows(RowsAt at, int first) const {
    return first > 0 || (at.count < Rows && at.row + at.count < map.rows);
  }

  JITOPS_DEVICE void clear_stray_rows(RowsAt at, int first) const {
    clear(0, min(first, Rows)), clear(min(max(at.count, 0), Rows), Rows);
  }

  JITOPS_DEVICE void clear(int begin, int end) const {
    JITOPS_NO_UNROLL
    for (int byte = begin * kPanelRowBytes + lane_index() * 16; byte < max(end, 0) * kPanelRowBytes;
         byte += 512)
      JITOPS_UNROLL
    for (int panel = 0; panel < tile.kPanels; ++panel)
      *reinterpret_cast<uint4*>(tile.panels[panel] + byte) = {};
  }
};

// An object that is loaded as it lies, aligned to 16 bytes.
template <class Object>
struct ObjectLoad {
  static constexpr int kBytes = sizeof(Object);

  Object& shared;
  const Object& global;

  JITOPS_DEVICE void start(RowsAt, Barrier& loaded) const {
    asm volatile(
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(
            shared_address(&shared)),
        "l"(&global), "n"(kBytes), "r"(loaded.address())
        : "memory");
  }
  JITOPS_DEVICE bool has_stray_rows(RowsAt, int) const { return false; }
  JITOPS_DEVICE void clear_stray_rows(RowsAt, int) const {}
};

template <class Element, int Rows, int Columns>
JITOPS_DEVICE TileLoad<Element, Rows, Columns> into(SharedTile<Element, Rows, Columns>& tile,
                                                    const RowsMap<Rows>& map) {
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

  // Makes one arrival at `loaded`. Rows past those that count may hold anything.
  template <class... Loads>
  static JITOPS_DEVICE void load(Barrier& loaded, RowsAt at, Loads... loads) {
    if (is_elected()) {
      loaded.arrive_expecting((loads.kBytes + ...));
      (loads.start(at, loaded), ...);
    }
    __syncwarp();
  }

  // The same with zeros for those rows and for the tile's rows before `first`, where a product sums over
  // rows: a weight of 0 does not undo a NaN.
  template <class... Loads>
  JITOPS_DEVICE void load_padded(Barrier& loaded, RowsAt at, int first, Loads... loads) {
    const bool must_clear = (loads.has_stray_rows(at, first) || ...);
    load(must_clear ? landed_ : loaded, at, loads...);
    if (!must_clear) return;
    landed_.wait(parity_), parity_ ^= 1;
    (loads.clear_stray_rows(at, first), ...);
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
