#include "../launch.h"
#include "../decode_tiling.h"

void attention::paged::run(const Params& p) {
  using Wide = portable::Tiling<true>;
  static jitops::Kernel<Plan> decode("decode", "decode"), wide_decode("wide_decode", "wide_decode");
  static jitops::Kernel<Plan> prefill("prefill", "prefill");
  Launches launches(p, kIsLatent ? INT32_MAX : 32);
  // With one split, a sequence must take the same kernel in any batch.
  if (kIsLatent && (p.splits == 1 ? p.heads : most_rows(p)) > DecodeTiling::kRows)
    return launches.decode<Wide>(wide_decode);
  launches.decode<DecodeTiling>(decode);
  launches.prefill<Wide>(prefill);
}
