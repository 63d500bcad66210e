#include "../launch.h"
#include "../decode_tiling.h"
#include "tiling.h"

namespace attention::paged {
namespace {

using hopper::Maps;

Maps maps_of(const Plan& plan) {
  const Params& p = plan.p;
  Maps maps;
  maps.exist = !kIsQuantised && p.pages.block_count && p.keys.capacity;
  maps.across_blocks = p.pages.size == 1;
  for (const auto& cache : {p.k, p.v})
    maps.exist &= uint64_t(cache.batch_stride | cache.row_stride | cache.head_stride) >> 39 == 0;
  auto encode = [&](const Rows<const Stored>& cache, int width) {
    const sm90::Axis rows{p.pages.size, cache.row_stride, maps.across_blocks ? 1 : hopper::kBoxRows};
    const sm90::Axis blocks{p.pages.block_count, cache.batch_stride,
                            maps.across_blocks ? hopper::kBoxRows : 1};
    return sm90::encode_map(
        cache.data, {{width, 1, sm90::kPanelColumns}, rows, {p.key_heads, cache.head_stride}, blocks});
  };
  if (maps.exist) maps.k = encode(p.k, p.head_qk);
  if (maps.exist && !kIsLatent) maps.v = encode(p.v, p.head_v);
  return maps;
}

}  // namespace

void run(const Params& p) {
  JITOPS_DECLINE_UNLESS(p.aligned, "these kernels need keys and values in aligned runs of 8 elements");
  static jitops::Kernel<Plan> decode("decode", "decode");
  auto with_maps = [](const jitops::Launch& launch, const Plan& plan) {
    constexpr const char* kName = kIsLatent ? "latent" : "prefill";
    static jitops::Kernel<Plan, Maps> kernel(kName, kName);
    kernel(launch, plan, maps_of(plan));
  };
  // Two tiles of one sequence drift apart, and then each reads the keys from memory. So several queries are
  // better off in one prefill tile, though a single one has too little work to pay for its list.
  const int decode_rows = DecodeTiling::kRows * (p.heads / p.key_heads > DecodeTiling::kRows ? 2 : 1);
  Launches launches(p, kIsLatent ? INT32_MAX : decode_rows);
  if (kIsLatent) return launches.decode<hopper::Latent>(with_maps);
  launches.decode<DecodeTiling>(decode);  // a few rows gain nothing from Hopper's products of 64
  launches.prefill<hopper::Prefill>(with_maps);
}

}  // namespace attention::paged
