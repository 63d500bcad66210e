// The memory that a call's kernels may touch. Only C's library is used here: an inline function of C++'s
// could resolve to the op's own copy, which reports its accesses in turn.
#pragma once

#include <jitops/abi.h>
#include <link.h>
#include <stdlib.h>

namespace {

struct Region {
  uintptr_t begin, end;
  const char* kind;  // null for what a report should not name
  const JitopsTensor* argument;

  bool holds(uintptr_t at, size_t bytes) const { return at >= begin && at <= end && bytes <= end - at; }
  uintptr_t distance(uintptr_t at) const { return at < begin ? begin - at : at < end ? 0 : at - end; }
};

// From its lowest element to its highest, with any gaps between them.
Region region_of(const JitopsTensor& tensor, const char* kind) {
  int64_t lowest = 0, highest = 0, bytes = (tensor.dtype.bits * tensor.dtype.lanes + 7) / 8;
  for (int i = 0; i < tensor.ndim; ++i) {
    if (!tensor.shape[i]) bytes = 0;
    (tensor.strides[i] < 0 ? lowest : highest) += (tensor.shape[i] - 1) * tensor.strides[i];
  }
  const auto data = reinterpret_cast<uintptr_t>(tensor.data);
  return {data + lowest * bytes, data + (highest + 1) * bytes, kind, nullptr};
}

class Regions {
 public:
  void clear() { count_ = 0, last_ = {}; }

  void add(const Region& region) {
    if (count_ == capacity_) {
      capacity_ = 2 * capacity_ + 64;
      if (!(all_ = static_cast<Region*>(realloc(all_, capacity_ * sizeof *all_)))) abort();
    }
    all_[count_++] = region;
  }

  void remove(uintptr_t begin) {
    for (size_t i = count_; i--;)
      if (all_[i].begin == begin) all_[i] = all_[--count_];
    last_ = {};
  }

  void add_arguments(const char* kinds, const JitopsValue* values) {
    for (; *kinds; ++kinds, ++values) {
      const JitopsValue* value = *kinds & JITOPS_KIND_OR_NONE ? values->given : values;
      switch (value ? *kinds & ~JITOPS_KIND_OR_NONE & 0xff : 0) {
        case JITOPS_KIND_TENSOR:
        case JITOPS_KIND_MUT_TENSOR:
        case JITOPS_KIND_OPTIONAL_TENSOR:
        case JITOPS_KIND_OPTIONAL_MUT_TENSOR:
        case JITOPS_KIND_HOST_TENSOR:
        case JITOPS_KIND_MUT_HOST_TENSOR:
          add_argument(value->tensor);
          break;
        case JITOPS_KIND_TENSORS:
        case JITOPS_KIND_MUT_TENSORS:
          for (int64_t i = 0; i < value->span->size; ++i)
            add_argument(static_cast<const JitopsValue*>(value->span->data)[i].tensor);
      }
    }
  }

  bool hold(uintptr_t at, size_t bytes) {
    if (last_.holds(at, bytes)) return true;
    for (size_t i = 0; i < count_; ++i)
      if (all_[i].holds(at, bytes)) return last_ = all_[i], true;
    return false;
  }

  // Adds the segment or the thread-local block of a loaded library that holds the bytes, if one does.
  // Constants and __shared__ arrays are there.
  bool add_static(uintptr_t at, size_t bytes) {
    Region wanted{at, at + bytes, nullptr, nullptr};
    return dl_iterate_phdr(widen_to_segment, &wanted) && (add(wanted), true);
  }

  // Null if there is none to name.
  const Region* nearest(uintptr_t at) const {
    const Region* best = nullptr;
    for (size_t i = 0; i < count_; ++i)
      if (all_[i].kind && (!best || all_[i].distance(at) < best->distance(at))) best = &all_[i];
    return best;
  }

  ~Regions() { free(all_); }

 private:
  void add_argument(const JitopsTensor* tensor) {
    if (!tensor) return;
    Region region = region_of(*tensor, "this tensor");
    region.argument = tensor;
    add(region);
  }

  static int widen_to_segment(dl_phdr_info* library, size_t, void* found) {
    Region& wanted = *static_cast<Region*>(found);
    for (int i = 0; i < library->dlpi_phnum; ++i) {
      const auto& header = library->dlpi_phdr[i];
      const uintptr_t begin = header.p_type == PT_TLS    ? reinterpret_cast<uintptr_t>(library->dlpi_tls_data)
                              : header.p_type == PT_LOAD ? library->dlpi_addr + header.p_vaddr
                                                         : 0;
      const Region segment{begin, begin + header.p_memsz, nullptr, nullptr};
      if (begin && segment.holds(wanted.begin, wanted.end - wanted.begin)) return wanted = segment, 1;
    }
    return 0;
  }

  Region* all_ = nullptr;
  size_t count_ = 0, capacity_ = 0;
  Region last_ = {};
};

}  // namespace
