// A thread's part of the gate and of what it multiplies. Even a single row spreads over the GPU in tiles.
#pragma once

#include <jitops/rows/device.h>
#include "functions.h"
#include "params.h"

template <class Share>
struct Tile {
  static constexpr int kCount = Share::kCount, kWidth = Share::kWidth;
  using Held = jitops::Vector<typename Share::template Stored<Element>, kCount>;

  rows::Row row;
  Share share;
  Held gate, up;

  // It will also read or write the views `others`.
  template <class... Views>
  JITOPS_DEVICE explicit Tile(const Inputs& inputs, const Views&... others)
      : row(inputs.extent, blockIdx.x / inputs.tiles), share(row, blockIdx.x % inputs.tiles) {
    if constexpr (Share::kPiece == kWidth)
      jitops::await_previous_kernel(first_in(inputs.gate), first_in(inputs.up), first_in(others)...);
    else
      jitops::await_previous_kernel();  // rows in pieces are bound by their count of instructions
    gate = read(inputs.gate), up = read(inputs.up);
  }

  template <class Type>
  JITOPS_DEVICE const Type* first_in(const rows::View<Type>& view) const {
    return row.of<Share::kPiece>(view).at(share.column[0]);
  }

  JITOPS_DEVICE auto read(const rows::View<const Element>& view) const {
    return share.read(row.of<Share::kPiece>(view));
  }

  template <class Type>
  JITOPS_DEVICE void write(const rows::View<Type>& view, int i, jitops::Vector<float, kWidth> values) const {
    share.write(row.of<Share::kPiece>(view), i, values);
  }
};

// These keep a NaN, which fminf would replace.
JITOPS_DEVICE float limited_gate(float gate, float limit) { return gate > limit ? limit : gate; }
JITOPS_DEVICE float limited_up(float up, float limit) {
  return fabsf(up) > limit ? copysignf(limit, up) : up;
}

// A Pass loads a tile as it is made, and then computes in finish<Kind>().
template <template <class> class Pass, int Kind, class Params>
JITOPS_DEVICE void run_aligned(const Params& p) {
  Pass<rows::Share<kTileVectors, kWidest>>(p).template finish<Kind>(p);
}

// The branches come after the loads, or nvcc would await the first of those before it issues the last.
template <class Pass, class Params>
JITOPS_DEVICE void run_any_activation(const Params& p) {
  const Pass pass(p);
  if (p.inputs.kind == kSilu)
    pass.template finish<kSilu>(p);
  else if (p.inputs.kind == kGelu)
    pass.template finish<kGelu>(p);
  else
    pass.template finish<kGeluTanh>(p);
}

template <int Piece>
using InPieces = rows::Pieces<kTileVectorsInPieces, Piece>;

// Defines a kernel for each activation of aligned rows, and one for each other rows::Access.
#define ACTIVATION_KERNELS(name, Pass, Params)                                         \
  JITOPS_ROW_KERNEL(name##_silu, Params, run_aligned<Pass, kSilu>)                     \
  JITOPS_ROW_KERNEL(name##_gelu, Params, run_aligned<Pass, kGelu>)                     \
  JITOPS_ROW_KERNEL(name##_gelu_tanh, Params, run_aligned<Pass, kGeluTanh>)            \
  JITOPS_ROW_KERNEL(name##_2_unaligned, Params, run_any_activation<Pass<InPieces<2>>>) \
  JITOPS_ROW_KERNEL(name##_1_unaligned, Params, run_any_activation<Pass<InPieces<1>>>) \
  JITOPS_ROW_KERNEL(name##_strided, Params, run_any_activation<Pass<rows::Share<kTileVectors, 1>>>)
