// The dense forward's producer: one warp that claims tiles of queries, and loads them and the keys they see.
#pragma once

#include "forward_job.h"
#include "key_bias.h"
#include "schedule.h"

namespace attention::forward {

class Producer {
 public:
  JITOPS_DEVICE Producer(const Plan& plan, Shared& shared)
      : plan_(plan), shared_(shared), loader_(shared.landed) {}

  JITOPS_DEVICE void run() {
    const Schedule& schedule = plan_.schedule;
    // Without a counter the turns go back and forth, which evens out tiles that are sorted by weight.
    for (int index = blockIdx.x, turn = 1; index < schedule.tiles; ++turn) {
      const int claimed = load_tile(assign(schedule, index, plan_.problem.queries, plan_.problem.batch));
      index = schedule.taken ? gridDim.x + uniform(claimed) : 2u * turn * gridDim.x - 1 - index;
    }
    if (!is_elected()) return;
    shared_.tiles[tiles_ % kTileSlots].blocks = 0;
    for (int group = 0; group < plan_.groups; ++group) shared_.queries[group].acquire(tiles_).arrive();
  }

 private:
  JITOPS_DEVICE int claim_next() const { return plan_.schedule.taken ? claim(plan_.schedule.taken) : 0; }

  // Returns what it claimed, a step before the answer is needed.
  JITOPS_DEVICE int load_tile(const Assignment& work) {
    const Problem& p = plan_.problem;
    const Span queries = span_of(p.queries, work.batch), keys = span_of(p.keys, work.batch);
    // Tiles count from the sequence's end, which makes the incomplete one the lightest.
    const int tile_queries = plan_.schedule.tile_rows.value;
    const int end_query = queries.length - (work.ranks - 1 - work.rank) * tile_queries;
    const int first_query = max(end_query - tile_queries, 0);
    if (!work.ranks || end_query <= 0) return claim_next();
    const int part = plan_.parts.count.remainder(work.strand);
    const int head = plan_.parts.count.quotient(work.strand) * plan_.pack.value;
    const RowsAt q = RowsAt{work.batch, head, queries.start, end_query}.skip(first_query);
    if (is_elected())
      for (int group = 0; group < kGroups; ++group)
        if (group < plan_.groups) prefetch<kHeadQK>(plan_.q, of_group(q, group));
    __syncwarp();

    // The tile is told of no key that the sequence's queries all miss: a weight of 0 does not undo a NaN.
    const Band whole = Band::of(p, queries.length, keys.length);
    const Range seen = worth_loading(whole.seen_keys(), q);
    Band band = whole.over_keys(seen);
    Range blocks = part_of(blocks_of<kBlockKeys>(band.keys_of(first_query, q.count)), part);
    if (blocks.begin == blocks.end) blocks = {0, 1}, band.keys = 0;  // one block, which is all masked
    const RowsAt kv{work.batch, plan_.group.quotient(head), keys.start + seen.begin, band.keys};
    const Dropout dropout(kHasDropout ? plan_.changes.extras : Extras{}, work.batch, head);
    Job::Tile& tile = shared_.tiles[tiles_ % kTileSlots];
    if (lane_index() < plan_.pack.value) {
      const Extras& extras = plan_.changes.extras;
      tile.sinks[lane_index()] = sink_of(extras.sinks, head + lane_index());
      if (kHasAlibi)
        asm volatile("prefetch.global.L1 [%0];" ::"l"(extras.slopes.at(0, work.batch, head + lane_index())));
    }
    if (!lane_index()) {
      tile.queries = q, tile.band = band, tile.first_query = first_query, tile.part = part;
      tile.last_key = (blocks.end - 1) * kBlockKeys, tile.blocks = blocks.end - blocks.begin;
      if (kHasAlibi) tile.shift = Band::shift(p, queries.length, keys.length) - seen.begin;
      if (kHasDropout) tile.query_salt = dropout.query_salt;
    }
    __syncwarp();

    int claimed = 0;
    JITOPS_NO_UNROLL
    for (int block = blocks.end - 1; block >= blocks.begin; --block, ++step_) {
      if (block == blocks.begin) claimed = claim_next();
      const RowsAt at = kv.skip(block * kBlockKeys);
      const int key = seen.begin + block * kBlockKeys;
      const uint32_t hidden = load_keys(at, key, head, dropout.key_salt);
      JITOPS_NO_UNROLL
      for (int group = 0; block == blocks.end - 1 && group < plan_.groups; ++group)
        loader_.load(shared_.queries[group].acquire(tiles_), of_group(q, group),
                     into(shared_.of_group[group].q, plan_.q));
      loader_.load_without(hidden, shared_.values.acquire(step_), at,
                           into(shared_.v[shared_.values.stage(step_)], plan_.v));
      if (kHasBias && plan_.changes.by_pair)
        load_pair_bias({work.batch, head, first_query}, key, block > blocks.begin);
    }
    ++tiles_;
    return claimed;
  }

  JITOPS_DEVICE RowsAt of_group(RowsAt queries, int group) const {
    return queries.skip(group * plan_.q.box_rows);
  }

  JITOPS_DEVICE Range worth_loading(Range keys, RowsAt queries) const {
    if (!kHasBias) return keys;
    if (plan_.changes.by_pair) return {keys.begin & ~7, keys.end};  // a box starts on 16 bytes
    return BiasRow(plan_.changes.extras, queries.batch, queries.head).trimmed(keys);
  }

  JITOPS_DEVICE Range part_of(Range blocks, int part) const {
    const int count = blocks.end - blocks.begin;
    return {blocks.begin + plan_.parts.count.quotient(count * part),
            blocks.begin + plan_.parts.count.quotient(count * (part + 1))};
  }

  // `key` is the first one's number in its sequence. Returns those whose values must not be loaded.
  JITOPS_DEVICE uint32_t load_keys(RowsAt at, int key, int head, uint32_t salt) {
    const Changes& changes = plan_.changes;
    float bias[kBlockKeys / 32] = {};
    uint32_t hidden = 0;
    if (kHasBias && changes.by_pair) {
      hidden = spoilt_rows<kBlockKeys>(changes, at);
    } else if (kHasBias && at.count > 0) {
      const BiasRow of_keys(changes.extras, at.batch, head);
      JITOPS_UNROLL
      for (int i = 0; i < kBlockKeys / 32; ++i)
        bias[i] = of_keys[key + min(32 * i + lane_index(), at.count - 1)];
    }

    Barrier& loaded = shared_.keys.acquire(step_);
    KeyTerms& terms = shared_.terms().of_keys[step_ % Terms::kSlots];
    JITOPS_UNROLL
    for (int i = 0; i < kBlockKeys / 32; ++i) {
      const int row = 32 * i + lane_index();
      if (kHasBias) terms.bias[row] = bias[i], hidden |= uint32_t(bias[i] == -kInfinity) << i;
      if (kHasDropout) terms.hashes[row] = Dropout::hash(salt, key + row);
    }
    if (kHasBias)
      if (const bool hides = __any_sync(~0u, hidden); !lane_index()) terms.hides = hides;
    __syncwarp();
    loader_.load(loaded, at, into(shared_.k[shared_.keys.stage(step_)], plan_.k));
    return hidden;
  }

  // It has room for one step, so the next waits in L2.
  JITOPS_DEVICE void load_pair_bias(RowsAt queries, int key, bool has_next) {
    Terms& terms = shared_.terms();
    const auto& map = plan_.changes.pair_bias;
    JITOPS_NO_UNROLL
    for (int group = 0; group < plan_.groups; ++group) {
      const RowsAt at = of_group(queries, group);
      if (has_next && is_elected()) prefetch<kBlockKeys>(map, at, key - kBlockKeys);
      __syncwarp();
      loader_.load(terms.biases[group].acquire(step_), at, into(terms.pair_bias[group], map, key));
    }
  }

  const Plan& plan_;
  Shared& shared_;
  Loader loader_;
  uint32_t step_ = 0, tiles_ = 0;
};

}  // namespace attention::forward
