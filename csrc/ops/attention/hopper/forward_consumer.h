// The warpgroups that multiply in the forward on Hopper, for dense and for paged attention.
//
// A Job says how the two differ. It has
//   kGroups                           how many warpgroups there are, each with 64 of a tile's rows
//   kValueStages                      how many blocks of values there is room for
//   takes_turns()                     whether they start their products one after another
//   Tile                              what the producer tells them, with its `last_key` and `blocks`
//   await_loads()                     what must follow the wait for a loaded buffer
//   unit(tile), kUnitVaries           what a score of 1 stands for, and whether tiles may differ in that
//   change(dots, tile, group, key, step)  what all blocks need done to their dot products
//   plain_starts(tile, group)         the first keys of the blocks that need no more
//   score(dots, tile, group, key)     makes scores of any other block
//   draw(tile, group, step), drop(weights, drawn)  which weights dropout keeps, and zeroing the others
//   close(softmax, tile)              what write() will need of the softmax, which then goes on
//   write(out, closed, tile, warp, staging)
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

// For a Job that neither changes all blocks nor drops any weights.
struct PlainJob {
  static constexpr int kValueStages = kStages;

  template <class... Unused>
  JITOPS_DEVICE void change(const Unused&...) const {}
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
  static constexpr int kWarps = 4 * Job::kGroups;

  HeadTile<kWarpgroupRows, kHeadQK> q[Job::kGroups];
  HeadTile<kBlockKeys, kHeadQK> k[kStages];
  HeadTile<kBlockKeys, kHeadV> v[Job::kValueStages];
  Staging out[kWarps];
  // Each arrives with its queries. Its blocks of keys go from the last down. After the last tile there are 0.
  typename Job::Tile tiles[kTileSlots];
  Pipeline<1> queries[Job::kGroups];
  Pipeline<kStages> keys;
  Pipeline<Job::kValueStages> values;
  Barrier landed;  // this and the next are the producer's own
  int claimed[2];

  JITOPS_DEVICE void init(int query_writers, int key_writers, int groups = Job::kGroups) {
    static_assert(sizeof(SharedFor) <= kSharedBytes);
    landed.init(1);
    for (auto& pipeline : queries) pipeline.init(query_writers, 4);
    keys.init(key_writers, 4 * groups), values.init(key_writers, 4 * groups);
    publish_shared();
  }
};

// The blocks of all tiles form one stream. Each step multiplies the queries by new keys and the last step's
// weights by their values, and the softmax of the former runs beside the latter, across tiles too.
template <class Job>
class Consumer {
 public:
  JITOPS_DEVICE Consumer(const Job& job, SharedFor<Job>& shared, int warp)
      : job_(job), shared_(shared), warp_(warp), group_(warp / 4), turns_(group_) {}

  JITOPS_DEVICE void run() {
    if (!open_tile()) return;
    softmax_.set_scale<Job::kUnitVaries>(job_.unit(tile(0)));
    {
      BlockScores scores;
      start_scores(scores);
      if (job_.takes_turns()) turns_.pass();
      const auto drawn = draw();
      finish_scores<0>(scores);
      softmax_.begin(scores);
      job_.drop(scores, drawn);
      weights_ = narrow<Element>(scores);
      out_.clear();
    }
    for (;;) {
      while (blocks_left_) {
        BlockScores scores;
        RowPair correction;
        start_scores(scores), start_output();
        const auto drawn = draw();
        finish_scores<1>(scores);
        const bool moved = softmax_.extend(scores, correction);
        job_.drop(scores, drawn);
        finish_output(scores);
        if (moved) out_.scale_rows(correction);
        weights_ = narrow<Element>(scores);
      }
      ++tiles_;
      if (!open_tile()) break;
      BlockScores scores;
      start_scores(scores), start_output();
      const auto closed = job_.close(softmax_, tile(tiles_ - 1));
      const auto drawn = draw();
      finish_scores<1>(scores);
      if (Job::kUnitVaries) softmax_.set_scale<Job::kUnitVaries>(job_.unit(tile(tiles_)));
      softmax_.begin(scores);
      job_.drop(scores, drawn);
      finish_output(scores);
      weights_ = narrow<Element>(scores);
      write(closed);
      out_.clear();
    }
    multiply_add(out_, weights_, loaded_values());
    await_products(out_);
    write(job_.close(softmax_, tile(tiles_ - 1)));
  }

 private:
  using Tile = typename Job::Tile;

  JITOPS_DEVICE const Tile& tile(uint32_t index) const { return shared_.tiles[index % kTileSlots]; }

  JITOPS_DEVICE auto loaded_values() {
    const auto values = shared_.v[shared_.values.await(step_ - 1)].template view<kBlockKeys, kHeadV>();
    job_.await_loads();
    return values;
  }

  JITOPS_DEVICE bool open_tile() {
    shared_.queries[group_].await(tiles_);
    const Tile& next = tile(tiles_);
    blocks_left_ = uniform(next.blocks);
    if (!blocks_left_) return false;
    key_ = uniform(next.last_key);
    const Range plain = job_.plain_starts(next, group_);
    plain_ = {uniform(plain.begin), uniform(plain.end)};
    return true;
  }

  JITOPS_DEVICE void start_scores(BlockScores& scores) {
    const auto keys = shared_.k[shared_.keys.await(step_)].template view<kBlockKeys, kHeadQK>();
    job_.await_loads();
    if (job_.takes_turns()) turns_.take();
    multiply(scores, shared_.q[group_].template view<kWarpgroupRows, kHeadQK>(), transposed(keys));
  }

  JITOPS_DEVICE void start_output() {
    multiply_add(out_, weights_, loaded_values());
    if (job_.takes_turns()) turns_.pass();
  }

  JITOPS_DEVICE auto draw() const { return job_.draw(tile(tiles_), group_, step_); }

  template <int Running>
  JITOPS_DEVICE void finish_scores(BlockScores& scores) {
    await_products<Running>(scores);
    shared_.keys.release(step_++);
    if (--blocks_left_ == 0) shared_.queries[group_].release(tiles_);
    job_.change(scores, tile(tiles_), group_, key_, step_ - 1);
    if (key_ < plain_.begin || key_ >= plain_.end) job_.score(scores, tile(tiles_), group_, key_);
    key_ -= kBlockKeys;
  }

  JITOPS_DEVICE void finish_output(BlockScores& new_weights) {
    compute_now(new_weights);
    await_products(out_);
    shared_.values.release(step_ - 2);
  }

  // Of the tile before the open one.
  template <class Closed>
  JITOPS_DEVICE void write(Closed closed) {
    job_.write(out_, closed, tile(tiles_ - 1), warp_, shared_.out[warp_]);
    __syncwarp();  // or the compiler takes the whole loop for divergent
  }

  const Job job_;
  SharedFor<Job>& shared_;
  const int warp_, group_;
  const Turns<Job::kGroups> turns_;
  uint32_t step_ = 0, tiles_ = 0;
  int blocks_left_, key_;
  Range plain_;
  OnlineSoftmax softmax_;
  NarrowFragment<Element, kBlockKeys> weights_;
  Fragment<kHeadV> out_;
};

}  // namespace attention::forward
