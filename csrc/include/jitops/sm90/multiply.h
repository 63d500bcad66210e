// Matrix products by a warpgroup. They run in the background, in the order in which they were started.
#pragma once

#include <jitops/sm90/wgmma.h>

namespace jitops::sm90 {

namespace detail {

// The compiler may move no access of these registers across this point.
template <int Columns>
JITOPS_DEVICE void pin(Fragment<Columns>& fragment) {
  JITOPS_UNROLL
  for (int i = 0; i < Columns / 2; ++i) asm volatile("" : "+f"(fragment[i])::"memory");
}
template <class Element, int Columns>
JITOPS_DEVICE void pin(NarrowFragment<Element, Columns>& fragment) {
  JITOPS_UNROLL
  for (int i = 0; i < Columns / 4; ++i) asm volatile("" : "+r"(fragment.words[i])::"memory");
}

// Of an address, also keeps every step's descriptor from being hoisted into a register of its own.
JITOPS_DEVICE void pin(uint32_t& word) { asm volatile("" : "+r"(word)::"memory"); }

// Describes 16 steps of the sum, from step `k`. They run along the tile's rows in memory, or else Across
// them.
template <bool Across, int PanelBytes>
JITOPS_DEVICE uint64_t descriptor(uint32_t address, int k) {
  const int offset = Across ? k * kPanelRowBytes : k / kPanelColumns * PanelBytes + k % kPanelColumns * 2;
  constexpr uint64_t kSwizzle128 = 1ull << 62, kEightRows = uint64_t(8 * kPanelRowBytes / 16) << 32;
  return kSwizzle128 | kEightRows | uint32_t(address / 16 + (offset / 16 + (PanelBytes / 16 << 16)));
}

template <class Element, int Depth, int Columns>
JITOPS_DEVICE void begin_product() {
  static_assert(dtype_of<Element> == dtype_of<bfloat16> || dtype_of<Element> == dtype_of<float16>,
                "a product's factors are bfloat16 or float16");
  static_assert(Depth % 16 == 0, "a product sums over a multiple of 16 elements");
  static_assert(Columns == 32 || Columns == 96 || (Columns % 64 == 0 && Columns <= 256),
                "a product has 32, 64, 96, 128, 192 or 256 columns");
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}
JITOPS_DEVICE void end_product() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

}  // namespace detail

// Starts sums = left x right, or sums += left x right. Nothing may touch the three until await_products().
template <class Element, int Depth, int Columns, int LeftPanel, bool LeftTransposed, int RightPanel,
          bool RightTransposed>
JITOPS_DEVICE void multiply(Fragment<Columns>& sums,
                            SharedView<Element, kWarpgroupRows, Depth, LeftPanel, LeftTransposed> left,
                            SharedView<Element, Depth, Columns, RightPanel, RightTransposed> right,
                            bool accumulate = false) {
  detail::pin(sums), detail::pin(left.address), detail::pin(right.address);
  detail::begin_product<Element, Depth, Columns>();
  JITOPS_UNROLL
  for (int k = 0; k < Depth; k += 16)
    detail::wgmma<Element, LeftTransposed, !RightTransposed>(
        sums, detail::descriptor<LeftTransposed, LeftPanel>(left.address, k),
        detail::descriptor<!RightTransposed, RightPanel>(right.address, k), accumulate || k);
  detail::end_product();
}

template <class Element, int Depth, int Columns, int RightPanel, bool RightTransposed>
JITOPS_DEVICE void multiply(Fragment<Columns>& sums, NarrowFragment<Element, Depth>& left,
                            SharedView<Element, Depth, Columns, RightPanel, RightTransposed> right,
                            bool accumulate = false) {
  detail::pin(sums), detail::pin(left), detail::pin(right.address);
  detail::begin_product<Element, Depth, Columns>();
  JITOPS_UNROLL
  for (int k = 0; k < Depth; k += 16)
    detail::wgmma<Element, !RightTransposed>(
        sums, left.words + k / 4, detail::descriptor<!RightTransposed, RightPanel>(right.address, k),
        accumulate || k);
  detail::end_product();
}

template <class Sums, class Left, class Right>
JITOPS_DEVICE void multiply_add(Sums& sums, Left&& left, Right right) {
  multiply(sums, left, right, true);
}

// Waits until at most the last `Running` products are unfinished. Name the sums of those that this finishes.
template <int Running = 0, class... Sums>
JITOPS_DEVICE void await_products(Sums&... finished) {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Running) : "memory");
  (detail::pin(finished), ...);
}

}  // namespace jitops::sm90
