// Each call of <jitops/tiles/exchange.h>, in sizes that attention does not use.
#include <jitops/tiles/exchange.h>

#include <type_traits>

using namespace jitops::tiles;
using Element = jitops::DTYPE;
using Input = Matrix<const Element>;

constexpr int kWidth = 128, kOthers = 64;
using Teams = Block<64>;
constexpr int kRows = Teams::kRows, kTeamRows = Teams::kTeamRows, kThreads = Teams::kThreads;
constexpr int kDotsAt = kStagedBytes<Element, kOthers, kWidth>;
constexpr int kOwnAt = kDotsAt + kStagedTileBytes<Element, kRows, kOthers>;
static_assert(kOthers == kRows, "the teams share out the rows of both");

__global__ void clear_kernel(GlobalSums<kWidth> sums) { sums.clear<kTeamRows>(team() * kTeamRows); }

// With dots = a @ b.T: dots @ b, and the sums of dots.T @ a. Each team multiplies dots that others made.
__global__ void __launch_bounds__(kThreads)
    exchange_kernel(Matrix<float> weighted, GlobalSums<kWidth> sums, Input a, Input b) {
  const int first = blockIdx.x * kRows, own = team() * kTeamRows, other = kRows - kTeamRows - own;
  const BlockRows<Element, kRows, kWidth, kThreads> a_rows(a.from_row(first), kOwnAt);
  const auto b_rows = StagedRows<Element, kOthers, kWidth>::at_offset(0);
  const auto dots = StagedTile<Element, kRows, kOthers>::at_offset(kDotsAt);
  RowsCopy<Element, kOthers, kWidth, kThreads> copy;
  copy.open(b), copy.start(b_rows), copy.finish(b_rows);
  await_copies();
  __syncthreads();

  const auto held = a_rows.rows<kTeamRows>(own);
  for (int column = 0; column < kOthers; column += 16)
    dots.put(own, column, dot_rows(held, part_of<16>(b_rows, column)));
  __syncthreads();

  for (int column = 0; column < kWidth; column += 64) {
    WeightedSums<kTeamRows, 64> part{};
    add_weighted_rows(part, dots, other, b_rows, column);
    const Matrix<float> to = weighted.from_row(first + other).from_column(column);
    each_at(part, [&](float sum, int i, int j) {
      if (to.has(i, j)) *to.at(i, j) = sum;
    });
  }
  for (int column = 0; column < kWidth; column += 32) {
    Tile<kTeamRows, 32> part{};
    add_transposed(part, dots, own, a_rows.columns<32>(column));
    sums.add(own, column, part);
  }
}

__global__ void __launch_bounds__(kThreads) read_kernel(Matrix<float> transposed, GlobalSums<kWidth> sums) {
  const Matrix<float> to = transposed.from_row(team() * kTeamRows);
  auto tile = sums.read<kTeamRows>(team() * kTeamRows);
  each_at(tile, [&](float sum, int i, int j) {
    if (to.has(i, j)) *to.at(i, j) = sum;
  });
}

template <class Type, class Tensor>
auto matrix(Tensor x) {
  auto* data = x.template data<Type>();
  return Matrix<std::remove_pointer_t<decltype(data)>>{data, x.stride(0), int(x.size(0)), int(x.size(1))};
}

void exchange(jitops::MutTensor weighted, jitops::MutTensor transposed, jitops::MutTensor scratch,
              jitops::Tensor a, jitops::Tensor b) {
  const GlobalSums<kWidth> sums{scratch.data<float>()};
  jitops::launch(clear_kernel, {1, kThreads}, sums);
  jitops::launch(exchange_kernel,
                 {(a.size(0) + kRows - 1) / kRows, kThreads, kOwnAt + kRoomBytes<Element, kRows, kWidth>},
                 matrix<float>(weighted), sums, matrix<Element>(a), matrix<Element>(b));
  jitops::launch(read_kernel, {1, kThreads}, matrix<float>(transposed), sums);
}
JITOPS_EXPORT(exchange);
