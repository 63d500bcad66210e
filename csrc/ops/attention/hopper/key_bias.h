// Reading a bias one value at a time.
#pragma once

#include <jitops/sm90/pipeline.h>

#include "../exponents.h"
#include "../sequences.h"
#include "changes.h"

namespace attention {

// That of one query.
class BiasRow {
 public:
  JITOPS_DEVICE BiasRow(const Extras& extras, int batch, int head, int query = 0)
      : extras_(extras),
        first_(batch * extras.bias.batch_stride + head * extras.bias.head_stride +
               query * extras.bias.query_stride) {}

  JITOPS_DEVICE float operator[](int key) const {
    const int64_t index = first_ + key * extras_.bias.key_stride;
    if (extras_.float_bias) return __ldg(static_cast<const float*>(extras_.bias.data) + index);
    return jitops::to_float(Element{__ldg(static_cast<const uint16_t*>(extras_.bias.data) + index)});
  }
  JITOPS_DEVICE bool hides(int key) const { return (*this)[key] == -kInfinity; }

  // These keys, less the hidden ones at either end. The whole warp looks.
  JITOPS_DEVICE Range trimmed(Range keys) const {
    JITOPS_NO_UNROLL
    for (int step = -1; step < 2; step += 2) {
      const int hidden = hidden_from(step < 0 ? keys.end - 1 : keys.begin, step, keys.end - keys.begin);
      (step < 0 ? keys.end : keys.begin) += step * hidden;
    }
    return keys;
  }

 private:
  JITOPS_DEVICE int hidden_from(int first, int step, int count) const {
    constexpr int kLoadsInFlight = 8;
    int nearest = count;
    JITOPS_NO_UNROLL
    for (int passed = 0; passed < nearest; passed += 32 * kLoadsInFlight) {
      JITOPS_UNROLL
      for (int i = 0; i < kLoadsInFlight; ++i) {
        const int place = min(passed + 32 * i + sm90::lane_index(), count - 1);
        nearest = min(nearest, hides(first + step * place) ? count : place);
      }
      nearest = __reduce_min_sync(~0u, nearest);
    }
    return nearest;
  }

  const Extras& extras_;
  const int64_t first_;
};

}  // namespace attention
