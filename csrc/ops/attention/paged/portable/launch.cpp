#include "../launch.h"
#include "tiling.h"

void attention::paged::run(const Params& p) {
  using portable::Tiling;
  static Tiled narrow = Tiled::of<Tiling<false>>("decode");
  static Tiled wide = Tiled::of<Tiling<true>>(kIsLatent ? "wide_decode" : "prefill");
  if (kIsLatent)
    Launches(p, most_rows(p) > narrow.rows ? wide : narrow, nullptr);
  else
    Launches(p, narrow, most_rows(p) > kDecodeRows ? &wide : nullptr);
}
