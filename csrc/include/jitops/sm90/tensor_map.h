// How the copy engine (TMA) sees a tensor. The host encodes a map, and passes it in a __grid_constant__.
#pragma once

// Every header of this folder includes this one.
#if JITOPS_SM != 90
#error "the sm90 headers are only for sm_90: give the module archs=['sm_90'], or use <jitops/tiles.h>"
#endif

#include <jitops/dtype.h>

#if !defined(JITOPS_CODE_OBJECT)
#include <cuda.h>
#include <dlfcn.h>
#include <jitops/check.h>
#endif

namespace jitops::sm90 {

struct alignas(64) TensorMap {
  uint64_t opaque[16];
};

// Tiles of 16-bit elements lie in shared memory as panels of this many columns, one box of a map each.
inline constexpr int kPanelColumns = 64;
inline constexpr int kWarpRows = 16, kWarpgroupRows = 64, kWarpgroupThreads = 128;

// A stack of matrices, in boxes of `Rows` rows. Two indices, called batch and head, pick a matrix. What lies
// outside the tensor reads as zero.
template <int Rows>
struct RowsMap {
  TensorMap map;
};

// The same, but a load stops at the rows that it counts, and gives zeros for the rest at no cost. Only one
// that ends within its matrix's first box goes on. A box may have several heads of each row, which then lie
// next to each other in the tile.
template <int Rows>
struct CountedRowsMap {
  TensorMap map;
  int box_rows, box_heads;  // their product is at most Rows
  int window;               // box_rows, unless a matrix has fewer
};

#if !defined(JITOPS_CODE_OBJECT)

struct Axis {
  int64_t size, stride;  // in elements
  int box = 1;
};

// The first axis is the one of adjacent elements. Boxes are swizzled if their rows are 128 bytes long.
template <class Element, int Rank>
TensorMap encode_map(const Element* data, const Axis (&axes)[Rank]) {
  static_assert(sizeof(TensorMap) == sizeof(CUtensorMap));
  static_assert(sizeof(Element) <= 4 && Rank <= 5, "a map has up to 5 axes, of elements of up to 4 bytes");
  constexpr auto kType = sizeof(Element) == 1   ? CU_TENSOR_MAP_DATA_TYPE_UINT8
                         : sizeof(Element) == 2 ? CU_TENSOR_MAP_DATA_TYPE_UINT16
                                                : CU_TENSOR_MAP_DATA_TYPE_UINT32;
  // The launcher has the driver loaded. Linking it would need its stub at build time.
  static const auto encode = reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(
      dlsym(dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD), "cuTensorMapEncodeTiled"));
  JITOPS_DETAIL_REQUIRE(JITOPS_LAUNCH_ERROR, encode, "NVIDIA's driver lacks cuTensorMapEncodeTiled");
  JITOPS_CHECK(axes[0].stride == 1, "a map's first axis must have a stride of 1, not ", axes[0].stride);
  cuuint64_t sizes[Rank], strides[Rank];
  cuuint32_t box[Rank], steps[Rank];
  for (int i = 0; i < Rank; ++i)
    sizes[i] = axes[i].size, strides[i] = axes[i].stride * sizeof(Element), box[i] = axes[i].box,
    steps[i] = 1;
  CUtensorMap map;
  const CUresult status =
      encode(&map, kType, Rank, const_cast<Element*>(data), sizes, strides + 1, box, steps,
             CU_TENSOR_MAP_INTERLEAVE_NONE,
             box[0] * sizeof(Element) == 128 ? CU_TENSOR_MAP_SWIZZLE_128B : CU_TENSOR_MAP_SWIZZLE_NONE,
             CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  JITOPS_DETAIL_REQUIRE(JITOPS_LAUNCH_ERROR, status == CUDA_SUCCESS,
                        "the copy engine cannot address a tensor: cuTensorMapEncodeTiled gave ", int(status));
  TensorMap result;
  __builtin_memcpy(&result, &map, sizeof map);
  return result;
}

template <int Rows, class Element>
void encode_rows(RowsMap<Rows>& map, const Element* data, Axis batch, Axis rows, Axis heads, int columns) {
  map = {encode_map(data, {{columns, 1, kPanelColumns}, {rows.size, rows.stride, Rows}, heads, batch})};
}

// Rows have two axes here: those in a window, and where that starts. A load slides the window to end with its
// counted rows, so its box sticks out by the others. None starts before the tensor, since that would fault.
template <int Rows, class Element>
void encode_rows(CountedRowsMap<Rows>& map, const Element* data, Axis batch, Axis rows, Axis heads,
                 int columns) {
  const int box_rows = Rows / heads.box, window = rows.size < box_rows ? rows.size : box_rows;
  const Axis within{window, rows.stride, box_rows}, starts{rows.size - window + 1, rows.stride};
  map = {encode_map(data, {{columns, 1, kPanelColumns}, heads, within, starts, batch}), box_rows, heads.box,
         window};
}

// Of a single matrix, which is batch 0 and head 0.
template <int Rows, class Element>
void encode_rows(RowsMap<Rows>& map, const Element* data, Axis rows, int columns) {
  encode_rows(map, data, {1, 0}, rows, {1, 0}, columns);
}

#endif

}  // namespace jitops::sm90
