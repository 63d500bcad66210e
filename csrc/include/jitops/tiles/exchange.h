// Products that a block's teams share out in more than one way, by passing their tiles through shared memory.
// docs/tiles.md is the reference.
//
// Each way of multiplying has a file that defines these names:
//
//   StagedTile                           the tiles of all teams, rounded and side by side
//   HeldColumns                          some columns of a block's own rows, ready to be a right factor
//   add_weighted_rows(sums, tile, row, staged, column)   sums += rows of tile x columns of staged
//   add_transposed(sums, tile, column, held)             sums += transposed columns of tile x held
#pragma once

#include <jitops/tiles.h>

#if defined(JITOPS_TILES_MMA)
#include <jitops/tiles/detail/mma_exchange.h>
#elif defined(JITOPS_TILES_MFMA)
#include <jitops/tiles/detail/mfma_exchange.h>
#else
#include <jitops/tiles/detail/plain_exchange.h>
#endif

namespace jitops::tiles {

#if !defined(JITOPS_TILES_MMA)
// These archs have no rooms, so each team loads its own parts.
template <class Element, int Rows, int Width, int Threads, bool Aligned = false>
class BlockRows {
 public:
  JITOPS_DEVICE BlockRows(const Matrix<const Element>& from, int) : from_(from) {}

  template <int TeamRows>
  JITOPS_DEVICE Held<Element, TeamRows, Width> rows(int first) const {
    return {from_.from_row(first), {}};
  }
  template <int Columns>
  JITOPS_DEVICE HeldColumns<Element, Rows, Columns, Width> columns(int first) const {
    return HeldColumns<Element, Rows, Columns, Width>{from_.from_column(first)};
  }

 private:
  Matrix<const Element> from_;
};
#endif

// `Count` of the rows, from `first` on.
template <int Count, class Element, int Rows, int Width>
JITOPS_DEVICE StagedRows<Element, Count, Width> part_of(StagedRows<Element, Rows, Width> staged, int first) {
  return {staged.at(first, 0)};
}

// Rows of Width floats in global memory, aligned to 16 bytes, to which any blocks may add. Within each 16
// rows they lie as lanes hold them, so that a team's accesses are coalesced. A team's part starts at a
// multiple of 16 rows, or at any row for a lone thread, and at a multiple of 16 columns.
template <int Width>
struct GlobalSums {
  static_assert(Width % 16 == 0, "the width of global sums must be a multiple of 16");

  float* data;

  // The order of the additions, and so the last bits of their sum, can change from run to run.
  template <int Rows, int Columns>
  JITOPS_DEVICE void add(int row, int column, const Tile<Rows, Columns>& tile) const {
    each_group<Rows, Columns>(row, column, [&](float* group, int r, int c) {
      Group values;
      repeat<kGroup>([&](int i) { values[i] = tile(r + i / kAcross, c + i % kAcross); });
      add_atomically(group, values);
    });
  }

  template <int Rows>
  JITOPS_DEVICE void clear(int row) const {
    each_group<Rows, Width>(row, 0, [&](float* group, int, int) { store(group, Packed<float, kGroup>{}); });
  }

  template <int Rows>
  JITOPS_DEVICE Tile<Rows, Width> read(int row) const {
    Tile<Rows, Width> tile;
    each_group<Rows, Width>(row, 0, [&](const float* group, int r, int c) {
      const Group values = to_float(load<kGroup>(group));
      repeat<kGroup>([&](int i) { tile(r + i / kAcross, c + i % kAcross) = values[i]; });
    });
    return tile;
  }

 private:
  // A lane moves as many floats as one atomic instruction adds. Four are one result of mma.sync.
  static constexpr int kGroup = JITOPS_SM >= 90 ? 4 : 1, kAcross = kGroup == 4 ? 2 : 1, kDown = kAcross;
  using Group = Vector<float, kGroup>;

  // Calls visit(address, r, c) for each of this lane's groups, where (r, c) is its first value.
  template <int Rows, int Columns, class Visit>
  JITOPS_DEVICE void each_group(int row, int column, Visit visit) const {
    constexpr int kBandRows = kTeamSize == 1 ? 1 : 16, kLaneRows = Tile<kBandRows, 16>::kLaneRows;
    float* first = data + int64_t(row) * Width + (column * kBandRows + threadIdx.x % kTeamSize * kGroup);
    repeat<Tile<Rows, Columns>::kLaneRows / kDown>([&](int down) {
      repeat<Tile<Rows, Columns>::kLaneColumns / kAcross>([&](int across) {
        const int r = down * kDown, c = across * kAcross;
        visit(first + r / kLaneRows * kBandRows * Width + (c * kLaneRows + r % kLaneRows) * kTeamSize, r, c);
      });
    });
  }

  static JITOPS_DEVICE void add_atomically(float* to, const Group& values) {
    // Adding a vector needs PTX 8.1, which came with CUDA 12.1.
#if JITOPS_SM >= 90 && __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1201
    asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(to), "f"(values[0]), "f"(values[1]),
                 "f"(values[2]), "f"(values[3]));
#elif defined(JITOPS_HIP)
    unsafeAtomicAdd(to, values[0]);  // the hardware's own addition, which needs the GPU's own memory
#else
    repeat<kGroup>([&](int i) { atomicAdd(to + i, values[i]); });
#endif
  }
};

}  // namespace jitops::tiles
