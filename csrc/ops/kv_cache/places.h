// From a token to its slot in the cache and its row of the rotary tables. No index leads outside a tensor.
#pragma once

#include "../rope/lookup.h"
#include "params.h"

namespace kv_cache {

using rope::read_index;

struct Place {
  int64_t rotary_row = rope::kNoRow;  // not yet checked against the tables' length
  uint32_t sequence = 0;
  bool has_slot = false;
  uint32_t block = 0, row = 0;
};

JITOPS_DEVICE Place place_by_token(const Params& p, const Channel& channel, uint32_t token) {
  const ByToken& given = p.by_token;
  Place place;
  const bool is_mapped = channel.cache.data && token < given.slot_count;
  const uint64_t slot = is_mapped ? read_index(given.slots, token, 0) : -1;
  if (channel.features.pairs) {
    const uint64_t offset = given.offsets.data ? read_index(given.offsets, token, 0) : 0;
    place.rotary_row = offset + read_index(given.positions, token, 0);
  }
  place.has_slot = slot < p.blocks * p.page_size;
  if (place.has_slot) place.block = uint32_t(slot) / p.page_size, place.row = uint32_t(slot) % p.page_size;
  return place;
}

JITOPS_DEVICE Place place_by_sequence(const Params& p, const Channel& channel, uint32_t step,
                                      uint32_t batch) {
  const BySequence& given = p.by_sequence;
  Place place;
  if (channel.cu_seqlens.data) {
    const rope::Sequence found =
        rope::find_sequence({{}, {}, channel.cu_seqlens, 0, given.count, 1, 0}, step);
    if (step < found.begin || step >= found.end) return place;
    batch = found.batch, step -= found.begin;
  }
  place.sequence = batch;
  const uint64_t length = given.lengths.data ? read_index(given.lengths, 0, batch) : given.length;
  const uint64_t first_row = given.rotary_lengths.data ? read_index(given.rotary_lengths, 0, batch) : length;
  place.rotary_row = first_row + (channel.advances ? step : 0);
  if (!channel.cache.data) return place;

  uint64_t block = given.cache_rows.data ? read_index(given.cache_rows, 0, batch) : batch;
  uint64_t row = length + step;
  if (given.table.data) {
    if (block >= uint64_t(given.table_rows) || row >> 32) return place;
    const uint32_t page = uint32_t(row) / p.page_size;
    if (page >= given.table_width) return place;
    block = read_index(given.table, page, block), row -= page * p.page_size;
  }
  place.has_slot = block < p.blocks && row < p.page_size;
  place.block = block, place.row = row;
  return place;
}

}  // namespace kv_cache
