// The warpgroups that multiply in the forward on Hopper, for dense and for paged attention.
//
// A Job says how the two differ. It has
//   kGroups                           how many warpgroups there are, each with 64 of a tile's rows
//   kValueStages                      how many blocks of values there is room for
//   kHoldsQueries                     whether they keep their queries in registers, which saves power
//   kLateKeys                         how many of a block's values are multiplied only after the next keys
//   takes_turns()                     whether they start their products one after another
//   Tile                              what the producer tells them, with its `last_key` and `blocks`
//   await_loads()                     what must follow the wait for a loaded buffer
//   unit(tile), kUnitVaries           what a score of 1 stands for, and whether tiles may differ in that
//   change(dots, tile, group, key, step)  what all blocks need done to their dot products
//   plain_starts(tile, group)         the first keys of the blocks that need no more
//   is_hidden(tile, group, key)       whether it is known that no row sees any of such a block's keys
//   score(dots, tile, group, key)     makes scores of any other block
//   draw(tile, group, step), drop(weights, drawn)  which weights dropout keeps, and zeroing the others
//   write(out, softmax, tile, warp, staging)
#pragma once

#include <jitops/sm90/multiply.h>

#include "softmax.h"

namespace attention::forward {

using namespace sm90;

constexpr int kStages = kHeadQK == 64 ? 3 : 2;
// A tile is read until the next one's first product is done, while the producer may be two further.
constexpr int kTileSlots = 4;

using BlockScores = Fragment<kBlockKeys>;
using Staging = SharedTile<Element, kWarpRows, kPanelColumns>;

// For a Job that neither changes all blocks, nor skips any, nor drops any weights.
struct PlainJob {
  static constexpr int kValueStages = kStages, kLateKeys = 0;

  template <class... Unused>
  JITOPS_DEVICE void change(const Unused&...) const {}
  template <class... Unused>
  JITOPS_DEVICE bool is_hidden(const Unused&...) const {
    return false;
  }
  template <class... Unused>
  JITOPS_DEVICE int draw(const Unused&...) const {
    return 0;
  }
  JITOPS_DEVICE void drop(BlockScores&, int) const {}
};

template <int Rows, int Head>
using HeadTile = SharedTile<Element, Rows, (Head + kPanelColumns - 1) / kPanelColumns * kPanelColumns>;

template <class Job>
struct SharedFor {
  struct OfGroup {
    HeadTile<kWarpgroupRows, kHeadQK> q;
    Staging out[4];
  };

  HeadTile<kBlockKeys, kHeadQK> k[kStages];
  HeadTile<kBlockKeys, kHeadV> v[Job::kValueStages];
  // Each arrives with its queries. Its blocks of keys go from the last down. After the last tile there are 0.
  typename Job::Tile tiles[kTileSlots];
  Pipeline<1> queries[Job::kGroups];
  Pipeline<kStages> keys;
  Pipeline<Job::kValueStages> values;
  Barrier landed;  // this and the next are the producer's own
  int claimed[2];
  OfGroup of_group[Job::kGroups];  // last, since a block may have room only for those that work

  JITOPS_DEVICE void init(int query_writers, int key_writers, int groups = Job::kGroups) {
    static_assert(sizeof(SharedFor) <= kSharedBytes);
    landed.init(1);
    for (auto& pipeline : queries) pipeline.init(query_writers, 4);
    keys.init(key_writers, 4 * groups), values.init(key_writers, 4 * groups);
    publish_shared();
  }
};

// The blocks of all tiles form one stream. In its turn a warpgroup multiplies the last block's weights by
// their values, and then its queries by new keys. Their softmax runs during the others' turns. With late
// keys it starts sooner, beside their product, on the weights whose registers are free by then.
template <class Job>
class Consumer {
 public:
  JITOPS_DEVICE Consumer(const Job& job, SharedFor<Job>& shared, int warp)
      : job_(job), shared_(shared), warp_(warp), group_(warp / 4), turns_(group_) {}

  JITOPS_DEVICE void run() {
    open_tile();
    if (!blocks_left_) return;
    softmax_.restart<Job::kUnitVaries>(job_.unit(tile(0)));
    shared_.keys.await(0);
    if (job_.takes_turns()) turns_.take();
    for (int is_first = true;;) {  // a bool costs more instructions
      BlockScores scores;
      start_scores(scores);
      // In the very first step it adds to sums that the next product replaces.
      if constexpr (kLateKeys) multiply_add(out_, late_weights_, values<kLateKeys>(step_ - 1, kEarlyKeys));
      if (job_.takes_turns()) turns_.pass();
      const auto drawn = job_.draw(tile(tiles_), group_, step_);
      if constexpr (kLateKeys) {
        await_products<1>(scores);
        if (is_first) {
          await_products(out_);
          if (step_) close_tile();
          if (!blocks_left_) return;
        }
      } else {
        await_products<1>(out_);
        if (step_) {
          shared_.values.release(step_ - 1);
          if (is_first) close_tile();
        }
        await_products(scores);
        if (!blocks_left_) return;
      }
      shared_.keys.release(step_);
      --blocks_left_;
      if (!Job::kHoldsQueries && !blocks_left_) shared_.queries[group_].release(tiles_);

      const Arrived arrived = weigh(scores, drawn, is_first);
      if (!arrived.values) shared_.values.await(step_);
      start_output(is_first);
      if (kLateKeys && step_) shared_.values.release(step_ - 1);
      // Not right after their load: an arrival can overtake one that waits behind a product.
      if (Job::kHoldsQueries && is_first) shared_.queries[group_].release(tiles_);

      key_ -= kBlockKeys, ++step_;
      is_first = !blocks_left_;
      if (is_first) ++tiles_, open_tile();
      if (blocks_left_ && !arrived.next_keys) shared_.keys.await(step_);
    }
  }

 private:
  using Tile = typename Job::Tile;
  static constexpr int kLateKeys = Job::kLateKeys, kEarlyKeys = kBlockKeys - kLateKeys;
  // Which buffers are known to be full.
  struct Arrived {
    bool values, next_keys;
  };

  JITOPS_DEVICE auto& own() const { return shared_.of_group[group_]; }
  JITOPS_DEVICE const Tile& tile(uint32_t index) const { return shared_.tiles[index % kTileSlots]; }

  template <int Keys>
  JITOPS_DEVICE auto values(uint32_t step, int first = 0) const {
    return shared_.v[shared_.values.stage(step)].template view<Keys, kHeadV>(first);
  }

  // After the last there are no blocks left.
  JITOPS_DEVICE void open_tile() {
    shared_.queries[group_].await(tiles_);
    const Tile& next = tile(tiles_);
    blocks_left_ = uniform(next.blocks), key_ = uniform(next.last_key);
    const Range plain = job_.plain_starts(next, group_);
    plain_ = {uniform(plain.begin), uniform(plain.end)};
    if constexpr (Job::kHoldsQueries) get_rows(queries_, own().q, warp_ % 4 * kWarpRows);
  }

  // After the last tile it multiplies what is left in the buffers, for nothing.
  JITOPS_DEVICE void start_scores(BlockScores& scores) {
    const auto keys = shared_.k[shared_.keys.stage(step_)].template view<kBlockKeys, kHeadQK>();
    job_.await_loads();
    if constexpr (Job::kHoldsQueries)
      multiply(scores, queries_, transposed(keys));
    else
      multiply(scores, own().q.template view<kWarpgroupRows, kHeadQK>(), transposed(keys));
  }

  // Makes weights of dot products. The tensor cores wait for this, so each instruction in it counts.
  template <class Drawn>
  JITOPS_DEVICE Arrived weigh(BlockScores& scores, const Drawn& drawn, bool is_first) {
    Arrived arrived{};
    job_.change(scores, tile(tiles_), group_, key_, step_);
    if (key_ < plain_.begin || key_ >= plain_.end) {
      if (!kLateKeys && uniform(job_.is_hidden(tile(tiles_), group_, key_))) return weights_ = {}, arrived;
      job_.score(scores, tile(tiles_), group_, key_);
    }
    auto keep = [&](auto weights_of, const RowPair& sums) {
      auto weights = weights_of(scores.columns<0, kEarlyKeys>());
      if constexpr (kLateKeys) {
        weights_ = narrow<Element>(weights);
        await_late_product(sums), arrived.values = true;
        late_weights_ = narrow<Element>(weights_of(scores.columns<kEarlyKeys, kLateKeys>()));
      } else {
        job_.drop(weights, drawn);
        weights_ = narrow<Element>(weights);
        arrived = {shared_.values.is_full(step_), shared_.keys.is_full(step_ + 1)};
      }
    };
    softmax_.weigh(scores, keep, [&](RowPair factors) {
      if (!is_first) out_.scale_rows(factors);
    });
    return arrived;
  }

  // ptxas would put the early weights off until after that wait, but for stores of them, which are never
  // made, and the branch of another wait between the two.
  JITOPS_DEVICE void await_late_product(RowPair early_sums) {
    auto need = [&](uint32_t a, uint32_t b, uint32_t c, uint32_t d) {
      asm volatile(
          "{.reg .pred p; setp.lt.s32 p, %0, 0; @p st.volatile.shared.v4.b32 [%0], {%1, %2, %3, %4};}" ::"r"(
              blocks_left_),
          "r"(a), "r"(b), "r"(c), "r"(d)
          : "memory");
    };
    const uint32_t* words = weights_.words;
    JITOPS_UNROLL
    for (int i = 0; i < kEarlyKeys / 4; i += 4) need(words[i], words[i + 1], words[i + 2], words[i + 3]);
    asm volatile("{.reg .pred p; setp.lt.s32 p, %0, 0; @p st.volatile.shared.v2.f32 [%0], {%1, %2};}" ::"r"(
                     blocks_left_),
                 "f"(early_sums[0]), "f"(early_sums[1])
                 : "memory");
    shared_.values.await(step_);
    await_products(out_);
  }

  JITOPS_DEVICE void start_output(bool is_first) {
    job_.await_loads();
    if (job_.takes_turns()) turns_.take();
    multiply(out_, weights_, values<kEarlyKeys>(step_), !is_first);
  }

  // The one before the open one, while the latter's first scores are multiplied.
  JITOPS_DEVICE void close_tile() {
    job_.write(out_, softmax_, tile(tiles_ - 1), warp_, own().out[warp_ % 4]);
    __syncwarp();  // or the compiler takes the whole loop for divergent
    softmax_.restart<Job::kUnitVaries>(job_.unit(tile(tiles_)));
  }

  const Job job_;
  SharedFor<Job>& shared_;
  const int warp_, group_;
  const Turns<Job::kGroups> turns_;
  uint32_t step_ = 0, tiles_ = 0;
  int blocks_left_, key_;
  Range plain_;
  OnlineSoftmax softmax_;
  NarrowFragment<Element, kHeadQK> queries_;
  NarrowFragment<Element, kEarlyKeys> weights_;
  NarrowFragment<Element, kBlockKeys / 2> late_weights_{};
  Fragment<kHeadV> out_;
};

}  // namespace attention::forward
