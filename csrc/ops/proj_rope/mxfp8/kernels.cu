// The MXFP8 quantiser and its inverse: for blocks along rows, down columns, and without aligned runs.
#include "format.h"
#include "params.h"

using namespace mxfp8;
using jitops::from_float;
using jitops::load;
using jitops::store;
using jitops::to_float;

namespace {

JITOPS_DEVICE int64_t thread_in_grid() { return int64_t(blockIdx.x) * kThreads + threadIdx.x; }

JITOPS_DEVICE int64_t start_of_run(int run) {
  return ((int64_t(blockIdx.x) * kRunsPerThread + run) * kThreads + threadIdx.x) * kRun;
}

// A lane's part of a strip.
struct Columns {
  int64_t slab, column, width;
  bool valid;

  JITOPS_DEVICE explicit Columns(const Params& p) : width(p.width) {
    const int64_t team = thread_in_grid() / kTeam, strips = (width + kStripWidth - 1) / kStripWidth;
    slab = team / strips;
    column = team % strips * kStripWidth + Seat().column();
    valid = slab < p.slabs && column < width;
  }
  JITOPS_DEVICE int64_t scales() const { return slab * width + column; }
  JITOPS_DEVICE int64_t run(int i) const { return (slab * kBlock + Seat().row(i)) * width + column; }
};

JITOPS_DEVICE int64_t element_of_block(const Params& p, int64_t block, int i) {
  return (block / p.width * kBlock + i) * p.width + block % p.width;
}

// Loads all before it widens any, so that the loads overlap. `start` gives -1 for a run that is not there.
template <int Runs, class Start>
JITOPS_DEVICE Patch<Runs> load_patch(const Element* values, Start start) {
  Packed<Element, kRun> held[Runs] = {};
  JITOPS_UNROLL
  for (int i = 0; i < Runs; ++i)
    if (start(i) >= 0) held[i] = load<kRun>(values + start(i));
  Patch<Runs> patch;
  JITOPS_UNROLL
  for (int i = 0; i < Runs; ++i) patch[i] = to_float(held[i]);
  return patch;
}

// Down a column nvcc turns a plain store into one for each word.
JITOPS_DEVICE void store_whole(Element* address, Packed<Element, kRun> run) {
#if defined(JITOPS_CUDA)
  JITOPS_UNROLL
  for (int i = 0; i < sizeof run / sizeof(uint4); ++i) {
    const uint32_t* words = run.words + 4 * i;
    __stwb(reinterpret_cast<uint4*>(address) + i, {words[0], words[1], words[2], words[3]});
  }
#else
  store(address, run);
#endif
}

}  // namespace

extern "C" __global__ void __launch_bounds__(kThreads) quantize_rows(Params p) {
  jitops::await_previous_kernel();
  auto start = [&](int i) { return start_of_run(i) < p.slabs * kBlock ? start_of_run(i) : -1; };
  const auto patch = load_patch<kRunsPerThread>(p.values, start);
  const auto scales = row_scales(patch);
  JITOPS_UNROLL
  for (int i = 0; i < kRunsPerThread; ++i) {
    if (start(i) < 0) break;
    store(p.codes + start(i), encode(patch[i], repeated<kRun>(scales[i])));
    if (threadIdx.x % kLanesPerBlock == 0) p.scales[start(i) / kBlock] = scales[i];
  }
}

extern "C" __global__ void __launch_bounds__(kThreads) quantize_columns(Params p) {
  jitops::await_previous_kernel();
  const Columns mine(p);
  const auto patch = load_patch<kRun>(p.values, [&](int i) { return mine.valid ? mine.run(i) : -1; });
  const auto scales = column_scales(patch);
  if (!mine.valid) return;
  JITOPS_UNROLL
  for (int i = 0; i < kRun; ++i) store(p.codes + mine.run(i), encode(patch[i], scales));
  if (Seat().down == 0) store_scales(p.scales + mine.scales(), scales);
}

extern "C" __global__ void __launch_bounds__(kThreads) quantize_unaligned(Params p) {
  jitops::await_previous_kernel();
  const int64_t block = thread_in_grid();
  if (block >= p.slabs * p.width) return;
  float amax = 0;
  for (int i = 0; i < kBlock; ++i) amax = amax_with(amax, to_float(p.values[element_of_block(p, block, i)]));
  const uint32_t scale = p.scales[block] = scale_for(amax);
  JITOPS_NO_UNROLL
  for (int i = 0; i < kBlock; ++i) {
    const int64_t at = element_of_block(p, block, i);
    store(p.codes + at, encode<1>({to_float(p.values[at])}, {scale}));
  }
}

extern "C" __global__ void __launch_bounds__(kThreads) dequantize_rows(Params p) {
  jitops::await_previous_kernel();
  Packed<Code, kRun> codes[kRunsPerThread] = {};
  Scales<kRunsPerThread> scales{};
  JITOPS_UNROLL
  for (int i = 0; i < kRunsPerThread; ++i)
    if (const int64_t at = start_of_run(i); at < p.slabs * kBlock)
      codes[i] = load<kRun>(p.codes + at), scales[i] = p.scales[at / kBlock];
  JITOPS_UNROLL
  for (int i = 0; i < kRunsPerThread; ++i)
    if (const int64_t at = start_of_run(i); at < p.slabs * kBlock)
      store(p.values + at, from_float<Element>(decode(codes[i], repeated<kRun>(scales[i]))));
}

extern "C" __global__ void __launch_bounds__(kThreads) dequantize_columns(Params p) {
  jitops::await_previous_kernel();
  const Columns mine(p);
  if (!mine.valid) return;
  Packed<Code, kRun> codes[kRun];
  JITOPS_UNROLL
  for (int i = 0; i < kRun; ++i) codes[i] = load<kRun>(p.codes + mine.run(i));
  const auto scales = load_scales(p.scales + mine.scales());
  JITOPS_UNROLL
  for (int i = 0; i < kRun; ++i)
    store_whole(p.values + mine.run(i), from_float<Element>(decode(codes[i], scales)));
}

extern "C" __global__ void __launch_bounds__(kThreads) dequantize_unaligned(Params p) {
  jitops::await_previous_kernel();
  const int64_t block = thread_in_grid();
  if (block >= p.slabs * p.width) return;
  const uint32_t scale = p.scales[block];
  JITOPS_NO_UNROLL
  for (int i = 0; i < kBlock; ++i) {
    const int64_t at = element_of_block(p, block, i);
    store(p.values + at, from_float<Element>(decode(load<1>(p.codes + at), {scale})));
  }
}
