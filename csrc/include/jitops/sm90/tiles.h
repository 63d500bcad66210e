// Matrices in shared memory, and in the registers of a warpgroup.
#pragma once

#include <jitops/convert.h>
#include <jitops/sm90/pipeline.h>

namespace jitops::sm90 {

inline constexpr int kPanelRowBytes = 128;

// A matrix within a SharedTile, as the tensor cores take it. If Transposed, its rows are the tile's columns.
template <class Element, int Rows, int Columns, int PanelBytes, bool Transposed = false>
struct SharedView {
  uint32_t address;
};

template <class Element, int Rows, int Columns, int PanelBytes>
JITOPS_DEVICE SharedView<Element, Columns, Rows, PanelBytes, true> transposed(
    SharedView<Element, Rows, Columns, PanelBytes> view) {
  return {view.address};
}

// Panels of 64 columns, in which the 16-byte chunks of row r are permuted by an xor with r % 8.
template <class Element, int Rows, int Columns>
struct alignas(1024) SharedTile {
  static_assert(sizeof(Element) == 2 && Rows % 8 == 0 && Columns % kPanelColumns == 0,
                "a SharedTile has 16-bit elements, rows in eights and columns in panels of 64");
  static constexpr int kPanels = Columns / kPanelColumns, kPanelBytes = Rows * kPanelRowBytes;

  char panels[kPanels][kPanelBytes];

  // Of eight elements.
  JITOPS_DEVICE uint32_t chunk_address(int row, int column) const {
    return shared_address(this) + column / kPanelColumns * kPanelBytes +
           (row * kPanelRowBytes + row % 8 * 16 ^ column % kPanelColumns * 2);
  }

  // The eight elements from a `column` that is a multiple of 8.
  JITOPS_DEVICE Packed<Element, 8> read_chunk(int row, int column) const {
    Packed<Element, 8> chunk;
    asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(chunk.words[0]), "=r"(chunk.words[1]), "=r"(chunk.words[2]), "=r"(chunk.words[3])
                 : "r"(chunk_address(row, column))
                 : "memory");
    return chunk;
  }

  // By one thread. Those of adjacent rows meet in no bank.
  JITOPS_DEVICE void clear_row(int row) {
    JITOPS_NO_UNROLL
    for (int column = 0; column < Columns; column += 8)
      asm volatile("st.shared.v4.b32 [%0], {0, 0, 0, 0};" ::"r"(chunk_address(row, column)) : "memory");
  }

  // `row` is a multiple of 8. A view that is wider than what is left of its first panel starts at a panel.
  template <int ViewRows = Rows, int ViewColumns = Columns>
  JITOPS_DEVICE SharedView<Element, ViewRows, ViewColumns, kPanelBytes> view(uint32_t row = 0,
                                                                             uint32_t column = 0) const {
    return {shared_address(this) + column / kPanelColumns * kPanelBytes + row * kPanelRowBytes +
            column % kPanelColumns * 2};
  }
};

// 64 rows of floats. Each warp has 16, and a thread has two columns in every eight of two rows, 8 apart.
template <int Columns>
struct Fragment {
  static constexpr int kCount = Columns / 2;

  float values[kCount];

  JITOPS_DEVICE float& operator[](int i) { return values[i]; }
  JITOPS_DEVICE float operator[](int i) const { return values[i]; }

  // Which of the thread's two rows value i is in.
  static JITOPS_DEVICE constexpr int half(int i) { return i / 2 % 2; }
  static JITOPS_DEVICE int row(int half) {
    return threadIdx.x / 32 % 4 * kWarpRows + lane_index() / 4 + 8 * half;
  }
  static JITOPS_DEVICE int column(int i) { return i / 4 * 8 + lane_index() % 4 * 2 + i % 2; }

  JITOPS_DEVICE void clear() {
    JITOPS_UNROLL
    for (int i = 0; i < kCount; ++i) values[i] = 0;
  }
  JITOPS_DEVICE void scale_rows(Vector<float, 2> factors) {
    JITOPS_UNROLL
    for (int i = 0; i < kCount; ++i) values[i] *= factors[half(i)];
  }

  // A copy of `Count` columns from `First` on. Both are multiples of 8.
  template <int First, int Count>
  JITOPS_DEVICE Fragment<Count> columns() const {
    Fragment<Count> part;
    JITOPS_UNROLL
    for (int i = 0; i < part.kCount; ++i) part[i] = values[First / 2 + i];
    return part;
  }

  // In one of the thread's rows, replaces all but the columns from `begin` up to `end`.
  JITOPS_DEVICE void keep_columns(int which_half, int begin, int end, float others) {
    // How many of the thread's columns lie before a given one. Bits, since one instruction tests seven.
    auto rank = [](int column) {
      const int ahead = column - lane_index() % 4 * 2;
      return (ahead >> 3) * 2 + min(ahead & 7, 2);
    };
    auto low_bits = [](int count) { return __funnelshift_lc(~0u, 0, max(count, 0)); };
    uint32_t kept;
    JITOPS_UNROLL
    for (int i = 0; i < kCount / 2; ++i) {
      if (i % 32 == 0) kept = low_bits(rank(end) - i) & ~low_bits(rank(begin) - i);
      float& value = values[i / 2 * 4 + which_half * 2 + i % 2];
      value = kept & 1u << i % 32 ? value : others;
    }
  }
};

// A Fragment rounded to 16 bits, which can be the left factor of a product.
template <class Element, int Columns>
struct NarrowFragment {
  uint32_t words[Columns / 4];
};

template <class Element, int Columns>
JITOPS_DEVICE NarrowFragment<Element, Columns> narrow(const Fragment<Columns>& wide) {
  NarrowFragment<Element, Columns> result;
  JITOPS_UNROLL
  for (int i = 0; i < Columns / 4; ++i)
    result.words[i] = from_float<Element>(Vector<float, 2>{wide[2 * i], wide[2 * i + 1]}).words[0];
  return result;
}

namespace detail {

JITOPS_DEVICE void put_matrices(uint32_t address, const uint32_t* words) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address),
               "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3])
               : "memory");
}

}  // namespace detail

// Writes the warp's 16 rows from `row` on, filling the tile's width from the fragment's column `first`.
template <class Element, int Rows, int TileColumns, int Columns>
JITOPS_DEVICE void put_rows(SharedTile<Element, Rows, TileColumns>& tile, int row,
                            const NarrowFragment<Element, Columns>& fragment, int first = 0) {
  const uint32_t start = tile.chunk_address(lane_index() % 16, lane_index() / 16 * 8) + row * kPanelRowBytes;
  JITOPS_UNROLL
  for (int column = 0; column < TileColumns; column += 16)
    if (first + column < Columns)
      detail::put_matrices((start ^ column % kPanelColumns * 2) + column / kPanelColumns * tile.kPanelBytes,
                           fragment.words + (first + column) / 4);
}

// The same for a fragment that is narrower than the tile, and goes to its columns from `first` on.
template <class Element, int Rows, int TileColumns, int Columns>
JITOPS_DEVICE void put_part_of_rows(SharedTile<Element, Rows, TileColumns>& tile, int row, int first,
                                    const NarrowFragment<Element, Columns>& fragment) {
  JITOPS_UNROLL
  for (int column = 0; column < Columns; column += 16)
    detail::put_matrices(tile.chunk_address(row + lane_index() % 16, first + column + lane_index() / 16 * 8),
                         fragment.words + column / 4);
}

// A warp reads the 16 x 16 elements from that row and column on, as its threads would hold them in a
// Fragment. If Transposed, the tile's columns are the fragment's rows. `row` and `column` are multiples of 8.
template <bool Transposed = false, class Element, int Rows, int Columns>
JITOPS_DEVICE Packed<Element, 8> get_square(const SharedTile<Element, Rows, Columns>& tile, uint32_t row,
                                            uint32_t column) {
  const uint32_t lane = lane_index(), down = Transposed ? lane / 16 : lane / 8 % 2,
                 across = Transposed ? lane / 8 % 2 : lane / 16;
  column += 8 * across;
  const uint32_t address = shared_address(&tile) + column / kPanelColumns * tile.kPanelBytes +
                           (row + 8 * down + lane % 8) * kPanelRowBytes +
                           (lane % 8 * 16 ^ column % kPanelColumns * 2);
  Packed<Element, 8> square;
#define JITOPS_DETAIL_GET_SQUARE(how)                                                                       \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" how ".shared.b16 {%0, %1, %2, %3}, [%4];"                    \
               : "=r"(square.words[0]), "=r"(square.words[1]), "=r"(square.words[2]), "=r"(square.words[3]) \
               : "r"(address)                                                                               \
               : "memory")
  if constexpr (Transposed)
    JITOPS_DETAIL_GET_SQUARE(".trans");
  else
    JITOPS_DETAIL_GET_SQUARE("");
#undef JITOPS_DETAIL_GET_SQUARE
  return square;
}

// Reads the warp's 16 rows from `row` on, as the left factor of a product.
template <class Element, int Columns, int Rows, int TileColumns>
JITOPS_DEVICE void get_rows(NarrowFragment<Element, Columns>& fragment,
                            const SharedTile<Element, Rows, TileColumns>& tile, uint32_t row) {
  JITOPS_UNROLL
  for (int column = 0; column < Columns; column += 16) {
    const Packed<Element, 8> square = get_square(tile, row, column);
    JITOPS_UNROLL
    for (int i = 0; i < 4; ++i) fragment.words[column / 4 + i] = square.words[i];
  }
}

}  // namespace jitops::sm90
