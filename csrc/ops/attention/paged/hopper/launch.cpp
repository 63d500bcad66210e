#include "../launch.h"
#include "../portable/tiling.h"
#include "tiling.h"

void attention::paged::run(const Params& p) {
  JITOPS_DECLINE_UNLESS(p.aligned, "these kernels need keys and values in aligned runs of 8 elements");
  if (kIsLatent) {
    static Tiled latent = Tiled::of<hopper::Latent>("latent");
    Launches(p, latent, nullptr);
  } else {
    // A few rows gain nothing from Hopper's products of 64.
    static Tiled decode = Tiled::of<portable::Tiling<false>>("decode"),
                 prefill = Tiled::of<hopper::Prefill>("prefill");
    Launches(p, decode, most_rows(p) > kDecodeRows ? &prefill : nullptr);
  }
}
