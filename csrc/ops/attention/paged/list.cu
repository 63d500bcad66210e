// Lists the pieces of all prefilling sequences, so that the kernel that does them only has to claim the next.
//
// A tile with more than twice a block's fair share of all the work is split evenly, so there are no more
// parts than blocks. They come first in the list, and then the whole tiles.
#include "listed.h"
#include "walk.h"

namespace attention::paged {

class Lister {
 public:
  JITOPS_DEVICE explicit Lister(const Plan& plan) : plan_(plan), list_(plan.list) {}

  JITOPS_DEVICE void run(int wave, int waves) {
    const int lane = threadIdx.x;
    auto weigh = [&](const Sequence& sequence) { return weight_of(sequence); };
    int listed = 0;
    JITOPS_NO_UNROLL
    for (pass_ = plan_.parts.slots ? kMeasuring : kWhole; pass_ <= kWhole; ++pass_) {
      Walk walk;
      walk.begin(plan_, weigh);
      if (pass_ == kMeasuring) {
        const float fair =
            float(walk.total()) * jitops::approximate_reciprocal(list_.blocks) * (1 + 0x1p-20f);
        part_keys_ = larger(int(fminf(fair, kUnbounded)) + 1, kLeastPrefillPart);
        continue;
      }
      // Only wrong offsets make more than there is room for.
      const int count = walk.total() < list_.capacity - listed ? int(walk.total()) : list_.capacity - listed;
      const int turn = pass_ == kParts ? waves - 1 - wave : wave;
      JITOPS_NO_UNROLL
      for (int first = turn * list_.per_wave; first < count; first += waves * list_.per_wave) {
        // The lanes list adjacent pieces, a sequence at a time.
        JITOPS_NO_UNROLL
        for (int place = first, end = smaller(first + list_.per_wave, count); place < end;) {
          const Walk::Found found = walk.find(plan_, place, weigh);
          const Sequence sequence(plan_, found.sequence);
          const int64_t left = found.start + weight_of(sequence) - place;
          const int own = place + lane;
          place = left < end - place ? place + int(left) : end;
          if (own < place)
            list_.pieces[listed + own] = Listed::of(plan_, piece_at(sequence, own, own - int(found.start)));
        }
      }
      for (int slot = count + wave; pass_ == kParts && !lane && slot < plan_.parts.slots; slot += waves)
        plan_.parts.records[slot].count = 0;
      listed += count;
    }
    if (!lane && !wave) *list_.counts = {listed, uint32_t(list_.blocks)};
  }

 private:
  enum { kMeasuring, kParts, kWhole };

  JITOPS_DEVICE int tiles_of(const Sequence& sequence) const {
    return list_.tile_rows.quotient(sequence.rows + list_.tile_rows.value - 1);
  }

  // The most that a tile has.
  JITOPS_DEVICE int keys_of(const Sequence& sequence) const {
    const Range seen = sequence.seen_keys(plan_);
    return clamp(seen.end - seen.begin, 0, plan_.p.left + plan_.p.right + list_.tile_rows.value);
  }

  JITOPS_DEVICE int parts_of(const Sequence& sequence) const {
    const int parts = larger(small_quotient(keys_of(sequence), part_keys_), 1);
    return plan_.p.splits ? smaller(parts, plan_.p.splits) : parts;
  }

  JITOPS_DEVICE int64_t weight_of(const Sequence& sequence) const {
    if (sequence.rows <= plan_.decode_rows) return 0;
    const int64_t tiles = int64_t(tiles_of(sequence)) * plan_.p.key_heads;
    if (pass_ == kMeasuring) return tiles * keys_of(sequence);
    const int parts = parts_of(sequence);
    return (parts > 1) == (pass_ == kParts) ? tiles * parts : 0;
  }

  JITOPS_DEVICE Piece piece_at(const Sequence& sequence, int place, int within) const {
    const int count = pass_ == kParts ? parts_of(sequence) : 1, index = within % count;
    const int tiles = tiles_of(sequence), heads = plan_.p.key_heads;
    const Ranked tile = rank_in_sections(tiles * heads - 1 - within / count, tiles, heads, 2 * list_.blocks);
    Piece piece = Piece::of(plan_, sequence, tile.column, tile.rank, list_.tile_rows.value);
    if (count == 1) return piece;
    const int keys = larger(piece.keys.end - piece.keys.begin, 0);
    const int length = ((keys + count - 1) / count + list_.step - 1) & -list_.step;
    const int first = piece.keys.begin + index * length;
    const Part part =
        piece.become_part({count, index, place - index, place - index, 1}, {first, first + length});
    plan_.parts.records[piece.slot] = part;
    return piece;
  }

  const Plan& plan_;
  const List& list_;
  int pass_, part_keys_ = kUnbounded;
};

extern "C" __global__ void __launch_bounds__(jitops::kWaveSize) list(Plan plan) {
  jitops::await_previous_kernel();
  Lister(plan).run(blockIdx.x, gridDim.x);
}

}  // namespace attention::paged
