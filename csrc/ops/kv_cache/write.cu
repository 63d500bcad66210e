// Rotates queries and keys, and stores keys and values in a cache. A block's x axis runs along a head, y over
// heads and z over tokens. Each thread reads its lanes before it writes them, so an output may be the input.
#include "../rope/lanes.h"
#include "places.h"
#include "storage_device.h"

namespace {

using namespace jitops;
using namespace kv_cache;
using rope::Rotation;
using rope::Rounding;

// A lane's pairs are two runs of the tables' columns.
template <class Type>
JITOPS_DEVICE void read_runs(const Params& p, const rope::Features& features, int64_t row, uint32_t lane,
                             Rotation* rotations) {
  constexpr int kRun = kWidest / 2;
  Packed<Type, kRun> cos[2], sin[2];
  JITOPS_UNROLL
  for (int run = 0; run < 2; ++run) {
    const uint32_t column = rope::pair_of<kWidest>(features, p.style, lane, run * kRun);
    auto read = [&](const rope::Table& table) {
      return load<kRun>(static_cast<const Type*>(table.data) + row * table.row_stride + column);
    };
    cos[run] = read(p.tables.cos), sin[run] = read(p.tables.sin);
  }
  JITOPS_UNROLL
  for (int i = 0; i < kWidest; ++i) {
    const float c = to_float(cos[i / kRun][i % kRun]), s = to_float(sin[i / kRun][i % kRun]);
    rotations[i] = {c, s, c, s};
  }
}

// Tables are rounded by steps only if they are of Element, so their entries need no rounding.
template <int Width>
JITOPS_DEVICE void rotate(const Params& p, const rope::Features& features, int64_t row, uint32_t lane,
                          rope::Lane<Width>* held) {
  constexpr int kHeads = heads_per_thread(Width);
  Rotation rotations[Width];
  if constexpr (Width < kWidest) {
    JITOPS_UNROLL
    for (int i = 0; i < Width; ++i)
      rotations[i] = rope::read_pair(p.tables, p.style, features.pairs, row,
                                     rope::pair_of<Width>(features, p.style, lane, i));
  } else if (p.tables.type == rope::TableType::float32) {
    read_runs<float>(p, features, row, lane, rotations);
  } else {
    read_runs<Element>(p, features, row, lane, rotations);
  }
  const bool interleaved = p.style == rope::kInterleaved;
  JITOPS_UNROLL
  for (int i = 0; i < kHeads; ++i) {
    if (p.rounds_each_step)
      held[i] = rope::rotate_lane<Rounding::native>(held[i], rotations, interleaved, interleaved);
    else
      held[i] = rope::rotate_lane<Rounding::fp32>(held[i], rotations, interleaved, interleaved);
  }
}

JITOPS_DEVICE int64_t offset_along(const Axis& axis, uint32_t index) {
  return (index >> axis.shift) * axis.run_stride + (index & ((1u << axis.shift) - 1)) * axis.stride_in_run;
}

template <int Width>
JITOPS_DEVICE void store_in_cache(const Cache& cache, int64_t offset, Packed<Element, Width> values,
                                  float factor) {
  if (cache.storage == Storage::element && !cache.scale.data)
    store(static_cast<Element*>(cache.data) + offset, values);
  else
    store_scaled(cache.storage, cache.data, offset, to_float(values), factor);
}

template <int Width>
JITOPS_DEVICE void write_heads(const Params& p) {
  constexpr int kHeads = heads_per_thread(Width);
  const uint32_t part = blockIdx.x % p.parts;
  int index = 0;
  JITOPS_UNROLL
  for (int i = 1; i < kMaxChannels; ++i) index += part >= p.channels[i].first_part;
  const Channel& channel = p.channels[index];
  const rope::Features& features = channel.features;
  const uint32_t token = p.first_token + blockIdx.x / p.parts * blockDim.z + threadIdx.z;
  const uint32_t lane = blockIdx.y * blockDim.x + threadIdx.x;
  const uint32_t first_head = (part - channel.first_part) * kHeads * blockDim.y + threadIdx.y;
  uint32_t batch = 0, step = token;
  if (channel.steps != channel.tokens) batch = token / channel.steps, step = token % channel.steps;
  const rope::Columns columns =
      rope::columns_of<Width>(features, p.style, lane, p.style == rope::kInterleaved);
  await_previous_kernel();
  if (token >= channel.tokens || lane >= features.lanes || first_head >= channel.heads) return;

  // A head past the last stands for the first, so that no branch parts the loads.
  uint32_t heads[kHeads];
  JITOPS_UNROLL
  for (int i = 0; i < kHeads; ++i)
    heads[i] = first_head + i * blockDim.y < channel.heads ? first_head + i * blockDim.y : first_head;
  auto at = [&](const auto& tensor, int i, uint32_t column) {
    return tensor.data + step * tensor.step_stride + batch * tensor.batch_stride +
           heads[i] * tensor.head_stride + (Width == 1 ? column * tensor.feature_stride : column);
  };
  rope::Lane<Width> held[kHeads] = {};
  if (channel.input.data) {
    JITOPS_UNROLL
    for (int i = 0; i < kHeads; ++i)
      held[i] = {load<Width>(at(channel.input, i, columns.first)),
                 load<Width>(at(channel.input, i, columns.second))};
  }

  const Cache& cache = channel.cache;
  const Place place =
      p.appends ? place_by_sequence(p, channel, step, batch) : place_by_token(p, channel, token);
  float scales[kHeads];
  JITOPS_UNROLL
  for (int i = 0; i < kHeads; ++i)
    scales[i] =
        cache.scale.data
            ? cache.scale
                  .data[place.sequence * cache.scale.sequence_stride + heads[i] * cache.scale.head_stride]
            : 1;
  if (lane < features.rotating_lanes && uint64_t(place.rotary_row) < uint64_t(p.tables.rows))
    rotate(p, features, place.rotary_row, lane, held);

  if (channel.output.data && (place.has_slot || !channel.only_if_cached)) {
    JITOPS_UNROLL
    for (int i = 0; i < kHeads; ++i) {
      if (i && heads[i] == first_head) break;
      store(at(channel.output, i, columns.first), held[i].first);
      store(at(channel.output, i, columns.second), held[i].second);
    }
  }
  if (!place.has_slot) return;
  const int64_t slot = place.block * cache.block_stride + offset_along(cache.row, place.row);
  const int64_t first = slot + offset_along(cache.feature, columns.first);
  const int64_t second = slot + offset_along(cache.feature, columns.second);
  JITOPS_UNROLL
  for (int i = 0; i < kHeads; ++i) {
    if (i && heads[i] == first_head) break;
    const float factor = cache.scale.data ? 1 / scales[i] : 1;
    store_in_cache(cache, first + heads[i] * cache.head_stride, held[i].first, factor);
    store_in_cache(cache, second + heads[i] * cache.head_stride, held[i].second, factor);
  }
}

}  // namespace

extern "C" __global__ void __launch_bounds__(kThreads) write_vectorised(const Params p) {
  write_heads<kWidest>(p);
}
extern "C" __global__ void __launch_bounds__(kThreads) write_2_unaligned(const Params p) {
  write_heads<2>(p);
}
extern "C" __global__ void __launch_bounds__(kThreads) write_strided(const Params p) { write_heads<1>(p); }
