// Which probabilities dropout keeps. jitops/families/attention/reference_dropout.py computes the same mask.
#pragma once

#include <jitops/device.h>

#include "params.h"

namespace attention {

// A hash of the seed and the four indices, so that the backward finds the forward's mask in any order of
// tiles. Queries and keys count from the start of their sequence, and `head` is the query's.
struct Dropout {
  JITOPS_DEVICE Dropout(const Extras& extras, int batch, int head)
      : rescale(1 / (1 - extras.dropout)), threshold(threshold_of(extras)) {
    const uint64_t seed = extras.dropout > 0 ? *extras.seed : 0;
    const uint32_t low = mix(mix(uint32_t(seed) + kOdd) + batch),
                   high = mix(mix(uint32_t(seed >> 32) ^ low) + head);
    query_salt = high, key_salt = mix(mix(high + kOdd) + low);
  }

  // The inner hashes each depend on one index, so a loop over a tile pays for one hash an element.
  JITOPS_DEVICE bool keeps(int query, int key) const {
    return draw(hash(query_salt, query), hash(key_salt, key), threshold) >= threshold;
  }

  static JITOPS_DEVICE uint32_t threshold_of(const Extras& extras) { return extras.dropout * 4294967296.f; }
  static JITOPS_DEVICE uint32_t hash(uint32_t salt, int index) { return mix(salt ^ index); }

  // It compares with the threshold as the mix() of the hashes' sum does: the low half counts only if the high
  // one equals the threshold's.
  static JITOPS_DEVICE uint32_t draw(uint32_t query_hash, uint32_t key_hash, uint32_t threshold) {
    return stir(query_hash + key_hash) ^ threshold >> 16;
  }

  float rescale;  // of a kept probability
  uint32_t threshold, query_salt, key_salt;

 private:
  // mix(0) is 0, so without this a seed of 0 would make the two salts equal and the mask symmetric.
  static constexpr uint32_t kOdd = 0x9e3779b9u;

  // A bijection in which each bit affects all others: MurmurHash3's finaliser.
  static JITOPS_DEVICE uint32_t mix(uint32_t x) { return stir(x) ^ stir(x) >> 16; }
  static JITOPS_DEVICE uint32_t stir(uint32_t x) {
    x = (x ^ x >> 16) * 0x85ebca6bu;
    return (x ^ x >> 13) * 0xc2b2ae35u;
  }
};

}  // namespace attention
