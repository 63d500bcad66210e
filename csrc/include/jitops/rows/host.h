// The host's side of a row-wise kernel: checking tensors, and mapping their leading dimensions onto grids.
#pragma once

#include <jitops/launch.h>

#include <initializer_list>

#include <jitops/rows/layout.h>

namespace jitops::rows {

inline int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
inline int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }

// Not a reference to an array, whose length gcc 8 cannot deduce from a list of mixed integer types.
using Sizes = std::initializer_list<int64_t>;

inline jitops::Shape shape_of(Sizes sizes) { return {sizes.begin(), int(sizes.size())}; }

inline void check_shape(const char* name, jitops::Tensor tensor, jitops::Tensor input) {
  JITOPS_CHECK(tensor.shape() == input.shape(), name, " has shape ", tensor.shape(), ", but input has ",
               input.shape());
}

template <class Element>
void check_dtype(const char* name, jitops::Tensor tensor) {
  JITOPS_CHECK_TYPE(tensor.is<Element>(), name, " must be ", jitops::dtype_of<Element>, ", not ",
                    tensor.dtype());
}

inline void check_writable(const char* name, jitops::Tensor tensor) {
  for (int i = 0; i < tensor.ndim(); ++i)
    JITOPS_CHECK(tensor.stride(i) != 0 || tensor.size(i) <= 1 || tensor.numel() == 0, name,
                 " is an expanded view, whose elements share memory");
}

// Python allocates results that pass, but a caller in C++ brings its own.
template <class Element>
void check_result(const char* name, jitops::Tensor result, jitops::Tensor like) {
  JITOPS_CHECK(result.shape() == like.shape(), name, " must have shape ", like.shape(), ", not ",
               result.shape());
  check_dtype<Element>(name, result);
  check_writable(name, result);
}

inline bool same_layout(jitops::Tensor a, jitops::Tensor b) {
  if (a.dtype() != b.dtype() || a.shape() != b.shape()) return false;
  for (int i = 0; i < a.ndim(); ++i)
    if (a.size(i) > 1 && a.stride(i) != b.stride(i)) return false;
  return true;
}

inline bool same_elements(jitops::Tensor a, jitops::Tensor b) {
  return a.raw_data() == b.raw_data() && same_layout(a, b);
}

// Whether two of a tensor's elements lie that far apart, by steps along the dimensions of strides under
// `limit`.
inline bool spans(jitops::Tensor tensor, int64_t distance, int64_t limit = INT64_MAX) {
  int64_t stride = 0, size = 0;
  for (int i = 0; i < tensor.ndim(); ++i)
    if (tensor.size(i) > 1 && tensor.stride(i) > stride && tensor.stride(i) < limit)
      stride = tensor.stride(i), size = tensor.size(i);
  if (distance == 0 || stride == 0 || distance >= stride * size) return distance == 0;
  const int64_t rest = distance % stride;
  return spans(tensor, rest, stride) ||
         (distance / stride + 1 < size && spans(tensor, stride - rest, stride));
}

// True only where it is certain, as in torch: views of different strides may interleave without touching.
inline bool overlap(jitops::Tensor a, jitops::Tensor b) {
  if (a.numel() == 0 || b.numel() == 0) return false;
  auto first = reinterpret_cast<uintptr_t>(a.raw_data()), second = reinterpret_cast<uintptr_t>(b.raw_data());
  if (first == second) return true;
  if (a.is_contiguous() && b.is_contiguous())
    return first < second + b.numel() * b.dtype().bytes() && second < first + a.numel() * a.dtype().bytes();
  return same_layout(a, b) &&
         spans(a, (first > second ? first - second : second - first) / a.dtype().bytes());
}

inline void check_apart(const char* name, jitops::Tensor tensor, const char* other_name,
                        jitops::Tensor other) {
  JITOPS_CHECK(!overlap(tensor, other), name, " overlaps ", other_name);
}

// An output may be an input itself, since each element is read before it is written.
inline void check_same_or_apart(const char* name, jitops::Tensor tensor, const char* other_name,
                                jitops::Tensor other) {
  JITOPS_CHECK(!overlap(tensor, other) || same_elements(tensor, other), name, " overlaps part of ",
               other_name);
}

// Whether each row of the tensor is whole, aligned vectors of `width` elements, a power of two.
inline bool is_vectorised(jitops::Tensor tensor, int width) {
  const int64_t alignment = smaller(width * tensor.dtype().bytes(), 16);  // as jitops::Packed has
  int64_t misfit = reinterpret_cast<uintptr_t>(tensor.raw_data()) & (alignment - 1);
  for (int i = 0; i < tensor.ndim() - 1; ++i)
    misfit |= tensor.size(i) > 1 ? tensor.stride(i) & (width - 1) : 0;
  return !misfit && tensor.stride(-1) == 1 && !(tensor.size(-1) & (width - 1));
}

// How much of a row one access can move, from worst to best. rows::Pieces serves the two in the middle.
enum Access { kStrided, kElements, kPairs, kVectors };

inline Access worse(Access a, Access b) { return a < b ? a : b; }

// The best that all of the tensors allow, where a vector has `width` elements.
inline Access access_of(std::initializer_list<jitops::Optional<jitops::Tensor>> tensors, int width) {
  Access access = kVectors;
  for (const auto& tensor : tensors)
    while (tensor && access != kStrided && !is_vectorised(*tensor, access == kVectors ? width : int(access)))
      access = Access(access - 1);
  return access;
}

// Tensors that agree in all but their last dimension, with adjacent dimensions merged where all allow it.
class Layout {
 public:
  static constexpr int kMaxTensors = 6;
  static constexpr int kMaxDims = 16;

  explicit Layout(jitops::Tensor input) : input_(input) {}

  // Returns the slot by which a Slab knows the tensor, or -1 for None.
  int add(jitops::Optional<jitops::Tensor> tensor) {
    if (!tensor) return -1;
    JITOPS_CHECK(count_ < kMaxTensors, "a rows::Layout takes at most ", kMaxTensors, " tensors");
    tensors_[count_] = tensor;
    return count_++;
  }

  // For an op that treats all elements alike, on tensors of one shape: the best access that they allow. If
  // they are contiguous and a row is not whole vectors, the slab is one row of all their elements.
  Access join_rows(int width) {
    Access access = kVectors;
    bool contiguous = true;
    for (int slot = 0; slot < count_; ++slot) access = worse(access, access_of({tensors_[slot]}, width));
    if (access == kVectors) return access;
    for (int slot = 0; slot < count_; ++slot) contiguous &= tensors_[slot]->is_contiguous();
    const int64_t count = input_.numel();
    if (!contiguous || count > INT32_MAX || access == kStrided) return access;
    is_joined_ = true, access = kVectors;
    for (int slot = 0; slot < count_; ++slot) {
      const int64_t stride = 1;
      JitopsTensor row = *tensors_[slot]->abi();
      row.ndim = 1, row.shape = &count, row.strides = &stride;
      access = worse(access, access_of({jitops::Tensor(&row)}, width));
    }
    return access;
  }

  // The rows that one launch covers.
  class Slab {
   public:
    Extent extent;

    jitops::Extent grid(int64_t rows_per_block) const {
      return {ceil_div(extent.count, rows_per_block), y_, z_};
    }

    template <class Element>
    View<Element> view(int slot) const {
      if (slot < 0) return {};
      jitops::Tensor tensor = *layout_->tensors_[slot];
      const Dim* dims = layout_->dims_;
      return {const_cast<Element*>(tensor.data<Element>()) + offsets_[slot], dims[0].strides[slot],
              dims[1].strides[slot], dims[2].strides[slot], tensor.stride(-1)};
    }

   private:
    friend Layout;
    const Layout* layout_;
    int64_t y_, z_;
    int64_t offsets_[kMaxTensors];
  };

  // One slab, unless the leading dimensions merge into more than three or outgrow a grid.
  template <class Launch>
  void for_each_slab(Launch launch) {
    if (input_.numel() == 0) return;
    merge_dims();
    int64_t index[kMaxDims] = {};
    for (int carry = 0; carry < dim_count_;) {
      launch(slab_at(index));
      for (carry = 0; carry < dim_count_ && (index[carry] += reach(carry)) >= dims_[carry].size; ++carry)
        index[carry] = 0;
    }
  }

 private:
  struct Dim {
    int64_t size;
    int64_t strides[kMaxTensors];
  };

  // How much of a dimension one launch covers. HIP counts a grid's threads along x in 32 bits.
  static int64_t reach(int dim) {
#if defined(JITOPS_HIP)
    if (dim == 0) return (1 << 22) - 1;
#endif
    return dim == 0 ? 1 << 30 : dim < 3 ? 65535 : 1;
  }

  void merge_dims() {
    for (int axis = input_.ndim() - 2; axis >= 0 && !is_joined_; --axis) {
      Dim dim{input_.size(axis), {}};
      if (dim.size == 1) continue;
      Dim* inner = dim_count_ ? &dims_[dim_count_ - 1] : nullptr;
      for (int slot = 0; slot < count_; ++slot) {
        dim.strides[slot] = tensors_[slot]->stride(axis);
        if (inner && dim.strides[slot] != inner->strides[slot] * inner->size) inner = nullptr;
      }
      JITOPS_CHECK(inner || dim_count_ < kMaxDims, "more than ", kMaxDims,
                   " leading dimensions are strided apart");
      if (inner)
        inner->size *= dim.size;
      else
        dims_[dim_count_++] = dim;
    }
    while (dim_count_ < 3) dims_[dim_count_++] = {1, {}};
    // The longest goes on the x axis, which has the room, and whose rows share blocks.
    for (int i = 1; i < dim_count_; ++i) {
      Dim dim = dims_[i];
      if (dim.size > dims_[0].size) dims_[i] = dims_[0], dims_[0] = dim;
    }
  }

  Slab slab_at(const int64_t* index) const {
    auto covered = [&](int dim) { return smaller(dims_[dim].size - index[dim], reach(dim)); };
    Slab slab{};
    slab.extent = {uint32_t(covered(0)), is_joined_ ? input_.numel() : input_.size(-1)};
    slab.layout_ = this, slab.y_ = covered(1), slab.z_ = covered(2);
    for (int dim = 0; dim < dim_count_; ++dim)
      for (int slot = 0; slot < count_; ++slot) slab.offsets_[slot] += index[dim] * dims_[dim].strides[slot];
    return slab;
  }

  jitops::Tensor input_;
  jitops::Optional<jitops::Tensor> tensors_[kMaxTensors];
  int count_ = 0;
  Dim dims_[kMaxDims];
  int dim_count_ = 0;
  bool is_joined_ = false;
};

// How many of a row's vectors a thread should hold: 2 or 4. With few rows, more threads to each finish
// sooner. With more rows than multiprocessors, smaller blocks overlap each other's reductions better.
inline int vectors_to_hold(int64_t row_count, int64_t vectors) {
  return vectors > 2 * 1024 || (vectors >= 512 && row_count > jitops::multiprocessors()) ? 4 : 2;
}

// A block in which at least `threads` share each row, shaped as jitops::block_reduce needs.
inline jitops::Extent block_for(int64_t threads) {
  constexpr int kWave = JITOPS_WAVE_SIZE, kSmallestBlock = 128;
  int64_t across = threads > 1024 ? 1024 : ceil_div(threads, kWave) * kWave;
  while (across <= kWave && across / 2 >= threads) across /= 2;
  return {across, across < kSmallestBlock ? kSmallestBlock / across : 1};
}

// A block for rows::Pieces, whose threads hold `count` vectors each of `width` columns. A team is at least 16
// lanes, or else has two pieces each. Blocks are larger than block_for's, as short rows may leave half of one
// empty, and a GPU starts only so many a second.
inline jitops::Extent block_for_pieces(Access access, int64_t width, int count, int64_t least_threads = 1) {
  constexpr int kSmallestBlock = 256;
  int64_t threads = ceil_div(width, count * kGatheredWidth);
  for (int64_t least : {smaller(ceil_div(width, 2 * access), 16), least_threads})
    if (threads < least) threads = least;
  const int64_t across = block_for(threads).x;
  return {across, across < kSmallestBlock ? kSmallestBlock / across : 1};
}

// The same, for a block that holds whole rows, with up to `count` vectors to a thread. With few rows, more
// threads to each finish sooner.
inline jitops::Extent block_to_hold_pieces(Access access, int64_t row_count, int64_t width, int count,
                                           int64_t least_threads = 1) {
  return block_for_pieces(access, width, row_count > jitops::multiprocessors() ? count : 1, least_threads);
}

// Whether such a block holds a row.
inline bool holds_pieces(Access access, int64_t width, int count) {
  return (access == kElements || access == kPairs) && width <= 1024 * count * kGatheredWidth;
}

// Rows cut into tiles, each a block's. Its row is that of block `blockIdx.x / tiles`.
struct Tiling {
  jitops::Extent block;
  uint32_t tiles = 1;  // along a row

  jitops::Launch over(const Layout::Slab& slab) const {
    const jitops::Extent grid = slab.grid(block.y);
    return {{int64_t(grid.x) * tiles, grid.y, grid.z}, block, 0, true};
  }
};

// For a rows::Share of `count` vectors, of which a row has `vectors`.
inline Tiling tile_vectors(int64_t vectors, int count, int64_t least_threads = 1) {
  const int64_t threads = smaller(ceil_div(vectors, count), 128);
  const jitops::Extent block = block_for(threads > least_threads ? threads : least_threads);
  return {block, uint32_t(ceil_div(vectors, block.x * count))};
}

// For rows::Pieces. The tiles are equally wide, or a row of 4100 would end in a block for four columns.
inline Tiling tile_pieces(Access access, int64_t width, int count, int64_t least_threads = 1) {
  const int64_t columns = count * kGatheredWidth, tiles = ceil_div(width, 256 * columns);
  const jitops::Extent block = block_for_pieces(access, ceil_div(width, tiles), count, least_threads);
  return {block, uint32_t(ceil_div(width, block.x * columns))};
}

// For an op with a kernel for each access. A thread holds `count` vectors of `widest` elements, as many
// single elements if they are strided, or `count_in_pieces` gathered vectors.
inline Tiling tile_for(Access access, int64_t width, int widest, int count, int count_in_pieces) {
  if (access == kElements || access == kPairs) return tile_pieces(access, width, count_in_pieces);
  return tile_vectors(access == kVectors ? width / widest : width, count);
}

}  // namespace jitops::rows
