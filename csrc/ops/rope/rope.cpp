// rope's exports: they gather their arguments and choose a kernel. Each rounding mode has its own library.
#include "arguments.h"

namespace {

using namespace rope;
using jitops::MutTensor;
using rows::ceil_div;
using rows::smaller;
using RopeKernel = jitops::Kernel<Params>;

constexpr int kWidest = 16 / sizeof(Element);
// CUDA's limits on a block's z, and on a grid's y and z.
constexpr int kMaxBlockDepth = 64, kMaxGridSide = 65535;

RopeKernel one_head{"kernels", "rope_1_head"}, two_heads{"kernels", "rope_2_heads"};
RopeKernel pairs{"kernels", "rope_2_unaligned"}, strided{"kernels", "rope_strided"};

struct Plan {
  RopeKernel& kernel;
  int heads_per_thread, width, threads;
};

Plan plan_for(const Params& p, rows::Access access) {
  if (access == rows::kPairs) return {pairs, kStridedHeadsPerThread, 2, kMaxThreads};
  if (access != rows::kVectors) return {strided, kStridedHeadsPerThread, 1, kMaxThreads};
  // Work that the GPU can start all at once is bound by latency, which small blocks of short threads cut.
  const double lanes =
      double(p.tokens) * p.heads * (2 * p.features.pairs + p.features.copied) / (2 * kWidest);
  if (lanes <= 2048.0 * jitops::multiprocessors()) return {one_head, 1, kWidest, 64};
  return p.heads == 1 ? Plan{one_head, 1, kWidest, kMaxThreads} : Plan{two_heads, 2, kWidest, kMaxThreads};
}

void launch(Params& p, const Plan& plan, bool in_place) {
  Features& features = p.features;
  count_lanes(features, plan.width);
  if (!features.lanes) return;

  const int64_t across = smaller(features.lanes, kMaxThreads), tiles = ceil_div(features.lanes, across);
  const int64_t lane_rows = across < plan.threads ? plan.threads / across : 1;
  const int64_t head_groups = ceil_div(p.heads, lane_rows * plan.heads_per_thread);
  const int64_t down = ceil_div(p.heads, head_groups * plan.heads_per_thread);
  const int64_t tokens_per_block = smaller(smaller(lane_rows / down, p.tokens), kMaxBlockDepth);
  JITOPS_CHECK(head_groups <= kMaxGridSide && tiles <= kMaxGridSide,
               "a token's heads are too many or too wide for one launch");
  JITOPS_CHECK(tiles == 1 || !in_place || p.style != kInterleavedToHalves,
               "rotate_style 2 works in place only on heads that fit one block");
  const uint32_t shared_bytes =
      tokens_per_block * across * shared_rotations_per_lane(plan.width) * kRotationBytes;
  // HIP counts a grid's threads along x in 32 bits.
  const int64_t tokens_per_launch = UINT32_MAX / kMaxThreads * tokens_per_block;
  for (int64_t first = 0; first < p.tokens; first += tokens_per_launch) {
    p.first_token = first;
    const int64_t token_groups = ceil_div(smaller(p.tokens - first, tokens_per_launch), tokens_per_block);
    plan.kernel({{token_groups, head_groups, tiles}, {across, down, tokens_per_block}, shared_bytes, true},
                p);
  }
}

// A block works out a token's rotations once for all heads, so a batch that shares its rows is better seen as
// more heads of one token.
void fold_batch_into_heads(Params& p) {
  auto continues = [&](const auto& heads) { return heads.batch_stride == p.heads * heads.head_stride; };
  const bool shares_rows = !p.placement.positions.data && !p.placement.offsets.data;
  const bool fits_grid = int64_t(p.batch) * p.heads <= kMaxGridSide;
  if (!shares_rows || !fits_grid || p.x_heads != p.heads || !continues(p.x.input) || !continues(p.x.output))
    return;
  p.x_heads = p.heads *= p.batch;
  p.tokens /= p.batch;
  p.batch = 1;
}

struct Call {
  Tensor x, out_x;
  Optional<Tensor> y, out_y;
  int format;
  Tensor cos;
  Optional<Tensor> sin;
  RowChoice row_choice;
  int style;
  bool column_per_pair, nope_first, backward, in_place;
};

void rotate(const Call& call) {
  JITOPS_CHECK(kSbhd <= call.format && call.format <= kThd, "no tensor format is numbered ", call.format);
  JITOPS_CHECK(kHalves <= call.style && call.style <= kInterleavedToHalves,
               "rotate_style must be 0, 1 or 2, not ", call.style);
  const Axes axes(call.format);
  const Tensor x = call.x, y = call.y ? *call.y : x, out_y = call.y ? *call.out_y : call.out_x;
  check_data(call.y ? "input_x" : "input", x, call.format);
  if (call.y) {
    check_data("input_y", y, call.format);
    JITOPS_CHECK(axes.tokens(y) == axes.tokens(x) && y.size(-1) == x.size(-1), "input_y has shape ",
                 y.shape(), ", but may differ from input_x's ", x.shape(), " only in its heads");
  }
  if (!call.in_place) rows::check_result<Element>("a result", call.out_x, x);
  if (!call.in_place && call.y) rows::check_result<Element>("a result", out_y, y);
  Params p;
  p.tables = describe_tables(call.cos, call.sin, call.column_per_pair);
  p.placement = describe_placement(call.row_choice, x, axes, p.tables.rows);
  p.features = describe_features(x.size(-1), call.cos.size(-1) * (call.column_per_pair ? 2 : 1),
                                 call.nope_first, call.in_place);
  const int64_t tokens = x.size(axes.step) * axes.batch_size(x),
                heads = x.size(-2) + (call.y ? y.size(-2) : 0);
  if (!tokens || !heads) return;
  JITOPS_CHECK(tokens <= kMaxCount && heads <= kMaxCount, "a call takes at most ", kMaxCount,
               " tokens or heads, not ", tokens, " of ", heads);
  p.x = {describe_heads<const Element>(x, axes), describe_heads<Element>(call.out_x, axes)};
  p.y = {describe_heads<const Element>(y, axes), describe_heads<Element>(out_y, axes)};
  p.x_heads = x.size(-2), p.heads = heads, p.tokens = tokens, p.batch = axes.batch_size(x);
  p.style = Style(call.style), p.backward = call.backward;
  fold_batch_into_heads(p);
  const rows::Access access = call.y ? rows::access_of({x, call.out_x, y, out_y}, kWidest)
                                     : rows::access_of({x, call.out_x}, kWidest);
  launch(p, plan_for(p, access_to_halves(access, p.features, kWidest)), call.in_place);
}

void rope_1c(MutTensor out, Tensor input, Tensor cos, Optional<Tensor> sin, Optional<Tensor> positions,
             Optional<Tensor> offsets, Optional<Tensor> cu_seqlens, Optional<Tensor> start_positions,
             int format, int cp_size, int cp_rank, int style, bool column_per_pair, bool nope_first,
             bool backward, bool /*transpose_output*/, int /*rounding*/) {
  const RowChoice choice{positions, offsets, cu_seqlens, start_positions, cp_size, cp_rank};
  rotate({input, out, {}, {}, format, cos, sin, choice, style, column_per_pair, nope_first, backward, false});
}
JITOPS_EXPORT(rope_1c);

void rope_2c(MutTensor out_x, MutTensor out_y, Tensor x, Tensor y, Tensor cos, Optional<Tensor> sin,
             Optional<Tensor> positions, Optional<Tensor> offsets, int style, bool column_per_pair,
             bool nope_first, bool backward, bool /*transpose_output*/, int /*rounding*/) {
  const RowChoice choice{positions, offsets};
  rotate({x, out_x, y, out_y, kSbhd, cos, sin, choice, style, column_per_pair, nope_first, backward, false});
}
JITOPS_EXPORT(rope_2c);

void rope_inplace(MutTensor x, Optional<MutTensor> maybe_y, Tensor cos, Optional<Tensor> sin,
                  Optional<Tensor> positions, Optional<Tensor> offsets, Optional<Tensor> cu_seqlens,
                  int format, int style, bool column_per_pair, bool nope_first, int /*rounding*/) {
  auto check_written = [&](const char* name, Tensor data) {
    rows::check_writable(name, data);
    rows::check_apart(name, data, sin ? "cos" : "freqs", cos);
    if (sin) rows::check_apart(name, data, "sin", *sin);
  };
  Optional<Tensor> y;
  check_written(maybe_y ? "input_x" : "input", x);
  if (maybe_y) {
    y = *maybe_y;
    check_written("input_y", *y);
    rows::check_apart("input_y", *y, "input_x", x);
  }
  const RowChoice choice{positions, offsets, cu_seqlens};
  rotate({x, x, y, y, format, cos, sin, choice, style, column_per_pair, nope_first, false, true});
}
JITOPS_EXPORT(rope_inplace);

// In a dense [b, height * width, h, d], a row of pixels is one step of the heads' first halves, and a batch
// entry of their second.
void rope_2d(MutTensor out, Tensor input, Tensor cos_h, Tensor sin_h, Tensor cos_w, Tensor sin_w,
             int64_t height, int64_t width, int style, bool column_per_pair, bool nope_first, bool backward,
             int /*rounding*/) {
  check_data("input", input, kBshd);
  const int64_t batch = input.size(0), heads = input.size(2), size = input.size(3);
  JITOPS_CHECK(height >= 0 && width >= 0 && height <= kMaxCount && width <= kMaxCount &&
                   height * width == input.size(1),
               "img_height ", height, " and img_width ", width, " do not fit input of shape ", input.shape());
  JITOPS_CHECK(size % 2 == 0 && input.is_contiguous(),
               "input must be contiguous, with an even head size, but has shape ", input.shape());
  rows::check_result<Element>("a result", out, input);
  JITOPS_CHECK(out.is_contiguous(), "the result must be contiguous");
  describe_tables(cos_h, sin_h, column_per_pair, "cos_h", "sin_h");
  describe_tables(cos_w, sin_w, column_per_pair, "cos_w", "sin_w");
  JITOPS_CHECK(cos_h.size(0) >= height, "cos_h has ", cos_h.size(0), " rows, but img_height is ", height);
  JITOPS_CHECK(cos_w.size(0) >= width, "cos_w has ", cos_w.size(0), " rows, but img_width is ", width);
  for (int half = 0; half < 2; ++half) {
    const int64_t shape[] = {half ? batch * height : batch, half ? width : height,
                             half ? heads : width * heads, size / 2};
    const int64_t strides[] = {shape[1] * shape[2] * size, shape[2] * size, size, 1};
    JitopsTensor views[] = {*input.abi(), *out.abi()};
    for (JitopsTensor& view : views)
      view.data = static_cast<Element*>(view.data) + half * (size / 2), view.shape = shape,
      view.strides = strides;
    rotate({Tensor(&views[0]),
            Tensor(&views[1]),
            {},
            {},
            kBshd,
            half ? cos_w : cos_h,
            half ? sin_w : sin_h,
            {},
            style,
            column_per_pair,
            nope_first,
            backward,
            false});
  }
}
JITOPS_EXPORT(rope_2d);

}  // namespace
