// The portable tiles that the guide's GEMM leaves out, in sizes that attention does not use.
#include <jitops/tiles.h>

#include <type_traits>

using namespace jitops::tiles;
using Element = jitops::DTYPE;
using Input = Matrix<const Element>;

constexpr int kWidth = 64, kStep = 64;
using Teams = Block<64, 32>;
using Rows = StagedRows<Element, kStep, kWidth>;
constexpr int kRowsBytes = kStagedBytes<Element, kStep, kWidth>;
constexpr int kScalesAt = 2 * kRowsBytes, kRoomsAt = kScalesAt + kStep * sizeof(float);
static_assert(Teams::kThreads >= kStep);

struct Results {
  Matrix<Element> first_dots, rounded;
  Matrix<float> exact;
  float* row_sums;
};

// With dots = (a @ b.T) * scales: its first 64 columns, its rows' sums, and dots @ c in two ways.
__global__ void __launch_bounds__(Teams::kThreads)
    chain_kernel(Results results, Input a, Input b, Input c, const float* scales) {
  const int row = blockIdx.x * Teams::kRows + team() * Teams::kTeamRows, thread = threadIdx.x;
  const Room<Element, Teams::kTeamRows, kWidth> room{kRoomsAt};
  const Held<Element, Teams::kTeamRows, kWidth, true, true> held(a.from_row(row), room);
  const Rows b_rows = Rows::at_offset(0), c_rows = Rows::at_offset(kRowsBytes);
  float* step_scales = shared_at<float>(kScalesAt);
  RowsCopy<Element, kStep, kWidth, Teams::kThreads, true> b_copy;
  RowsCopy<Element, kStep, kWidth, Teams::kThreads> c_copy;
  ValueCopy<float> scale_copy;
  b_copy.open(b), c_copy.open(c);

  WeightedSums<Teams::kTeamRows, kWidth> sums{};
  float row_sums[decltype(sums)::kLaneRows] = {};
  for (int first = 0; first < b.rows; first += kStep) {
    b_copy.start(b_rows), c_copy.start(c_rows);
    if (thread < kStep)
      scale_copy.start(step_scales + thread, scales + first + thread, first + thread < b.rows);
    b_copy.finish(b_rows), c_copy.finish(c_rows);
    if (thread < kStep) scale_copy.finish(step_scales + thread);
    await_copies();
    __syncthreads();
    auto dots = dot_rows(held, b_rows);
    dots.each([&](float& dot, int r, int column) { row_sums[r] += dot *= step_scales[column_of(column)]; });
    if (first == 0) write_rows(results.first_dots.from_row(row), dots, room);
    add_weighted_rows(sums, dots, c_rows);
    __syncthreads();
  }

  write_rows<true>(results.rounded.from_row(row), sums, room);
  const Matrix<float> exact = results.exact.from_row(row);
  each_at(sums, [&](float sum, int i, int j) {
    if (exact.has(i, j)) *exact.at(i, j) = sum;
  });
  repeat<decltype(sums)::kLaneRows>([&](int r) {
    const float sum = across_row(row_sums[r], jitops::Sum());
    if (lane_in_row() == 0 && exact.has(row_of(r), 0)) results.row_sums[row + row_of(r)] = sum;
  });
}

template <class Type, class Tensor>
auto matrix(Tensor x) {
  auto* data = x.template data<Type>();
  return Matrix<std::remove_pointer_t<decltype(data)>>{data, x.stride(0), int(x.size(0)), int(x.size(1))};
}

void chain(jitops::MutTensor first_dots, jitops::MutTensor rounded, jitops::MutTensor exact,
           jitops::MutTensor row_sums, jitops::Tensor a, jitops::Tensor b, jitops::Tensor c,
           jitops::Tensor scales) {
  const Results results{matrix<Element>(first_dots), matrix<Element>(rounded), matrix<float>(exact),
                        row_sums.data<float>()};
  jitops::launch(chain_kernel,
                 {(a.size(0) + Teams::kRows - 1) / Teams::kRows, Teams::kThreads,
                  kRoomsAt + kRoomBytes<Element, Teams::kRows, kWidth>},
                 results, matrix<Element>(a), matrix<Element>(b), matrix<Element>(c), scales.data<float>());
}
JITOPS_EXPORT(chain);
