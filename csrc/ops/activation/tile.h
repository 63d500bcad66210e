// A thread's part of the gate and of what it multiplies. Even a single row spreads over the GPU in tiles.
#pragma once

#include <jitops/rows/device.h>
#include "functions.h"
#include "params.h"

template <int Width>
struct Tile {
  rows::Row row;
  rows::Share<kTileVectors, Width> share;
  jitops::Vector<jitops::Packed<Element, Width>, kTileVectors> gate, up;

  JITOPS_DEVICE explicit Tile(const Inputs& inputs)
      : row(inputs.extent, blockIdx.x / inputs.tiles), share(row, blockIdx.x % inputs.tiles) {
    jitops::await_previous_kernel();
    gate = share.read(row.of<Width>(inputs.gate));
    up = share.read(row.of<Width>(inputs.up));
  }
};

// These keep a NaN, which fminf would replace.
JITOPS_DEVICE float limited_gate(float gate, float limit) { return gate > limit ? limit : gate; }
JITOPS_DEVICE float limited_up(float up, float limit) {
  return fabsf(up) > limit ? copysignf(limit, up) : up;
}

// Defines a kernel for each activation, and one for any of them and any strides.
#define ACTIVATION_KERNELS(function, Params)                                        \
  JITOPS_ROW_KERNEL(function##_silu, Params, function<kSilu, kWidest>)              \
  JITOPS_ROW_KERNEL(function##_gelu, Params, function<kGelu, kWidest>)              \
  JITOPS_ROW_KERNEL(function##_gelu_tanh, Params, function<kGeluTanh, kWidest>)     \
  extern "C" __global__ void __launch_bounds__(1024) function##_strided(Params p) { \
    if (p.inputs.kind == kSilu) function<kSilu, 1>(p);                              \
    if (p.inputs.kind == kGelu) function<kGelu, 1>(p);                              \
    if (p.inputs.kind == kGeluTanh) function<kGeluTanh, 1>(p);                      \
  }
