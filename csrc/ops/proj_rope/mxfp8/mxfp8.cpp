// The exports of the MXFP8 quantiser and its inverse.
#include "dense.h"
#include "params.h"

namespace {

using namespace mxfp8;
using jitops::MutTensor;
using jitops::Tensor;
using rows::ceil_div;

struct Kernels {
  jitops::Kernel<Params> rows, columns, unaligned;
};

void launch(Kernels& kernels, Tensor values, Tensor codes, Tensor scales, int dim) {
  constexpr int kMaxDims = 64;
  JITOPS_CHECK(values.ndim() <= kMaxDims, "a tensor may have at most ", kMaxDims, " dimensions");
  JITOPS_CHECK(values.size(dim) % kBlock == 0, "dimension ", dim, " must be a multiple of ", kBlock);
  if (dim < 0) dim += values.ndim();
  int64_t sizes[kMaxDims], slabs = 1, width = 1;
  for (int i = 0; i < values.ndim(); ++i)
    (i <= dim ? slabs : width) *= sizes[i] = values.size(i) / (i == dim ? kBlock : 1);
  const Params p{dense<Element>("values", values, values.shape()),
                 dense<Code>("codes", codes, values.shape()),
                 dense<uint8_t>("scales", scales, {sizes, values.ndim()}), slabs, width};

  auto for_threads = [](int64_t count) {
    return jitops::Launch{ceil_div(count, kThreads), kThreads, 0, true};
  };
  const bool aligned = is_aligned(p.values) && is_aligned(p.codes);
  if (aligned && width == 1)
    kernels.rows(for_threads(ceil_div(slabs * kLanesPerBlock, kRunsPerThread)), p);
  else if (aligned && width % kRun == 0 && is_aligned(p.scales))
    kernels.columns(for_threads(slabs * ceil_div(width, kStripWidth) * kTeam), p);
  else
    kernels.unaligned(for_threads(slabs * width), p);
}

void quantize(MutTensor codes, MutTensor scales, Tensor values, int dim) {
  static Kernels kernels{
      {"kernels", "quantize_rows"}, {"kernels", "quantize_columns"}, {"kernels", "quantize_unaligned"}};
  launch(kernels, values, codes, scales, dim);
}
JITOPS_EXPORT(quantize);

// The last argument chose this library.
void dequantize(MutTensor values, Tensor codes, Tensor scales, int dim, int) {
  static Kernels kernels{
      {"kernels", "dequantize_rows"}, {"kernels", "dequantize_columns"}, {"kernels", "dequantize_unaligned"}};
  launch(kernels, values, codes, scales, dim);
}
JITOPS_EXPORT(dequantize);

}  // namespace
