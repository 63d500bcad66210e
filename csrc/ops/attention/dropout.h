// Which probabilities dropout keeps. jitops/families/attention/reference_dropout.py computes the same mask.
#pragma once

#include <jitops/device.h>

#include "params.h"

namespace attention {

// A hash of the seed and the four indices, so that the backward finds the forward's mask in any order of
// tiles. Queries and keys count from the start of their sequence, and `head` is the query's.
struct Dropout {
  JITOPS_DEVICE Dropout(const Extras& extras, int batch, int head)
      : rescale(1 / (1 - extras.dropout)), threshold_(uint32_t(extras.dropout * 4294967296.f)) {
    const uint64_t seed = extras.dropout > 0 ? *extras.seed : 0;
    const uint32_t low = mix(mix(uint32_t(seed) + kOdd) + batch),
                   high = mix(mix(uint32_t(seed >> 32) ^ low) + head);
    query_salt_ = high, key_salt_ = mix(mix(high + kOdd) + low);
  }

  // The inner hashes each depend on one index, so a loop over a tile pays for one hash an element.
  JITOPS_DEVICE bool keeps(int query, int key) const {
    return mix(mix(query_salt_ ^ query) + mix(key_salt_ ^ key)) >= threshold_;
  }

  float rescale;  // of a kept probability

 private:
  // mix(0) is 0, so without this a seed of 0 would make the two salts equal and the mask symmetric.
  static constexpr uint32_t kOdd = 0x9e3779b9u;

  // A bijection in which each bit affects all others: MurmurHash3's finaliser.
  static JITOPS_DEVICE uint32_t mix(uint32_t x) {
    x = (x ^ x >> 16) * 0x85ebca6bu;
    x = (x ^ x >> 13) * 0xc2b2ae35u;
    return x ^ x >> 16;
  }

  uint32_t threshold_, query_salt_, key_salt_;
};

}  // namespace attention
