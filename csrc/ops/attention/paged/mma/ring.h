// A warp's keys and values on their way through shared memory, several steps ahead of their use.
#pragma once

#include <jitops/tiles.h>

#include "../pages.h"
#include "../runs.h"
#include "tiling.h"

namespace attention::paged::mma {

using namespace jitops::tiles;
using T = Tiling;

// Where a byte of a row lies in a step's keys or values. The xor spreads each eight rows over the banks.
JITOPS_DEVICE int place_of(unsigned row, unsigned byte) {
  return byte / T::kLine * T::kPanelBytes + row * T::kLine + (byte % T::kLine ^ row % 8 * 16);
}

// The same for a row and a byte that are further on by constants, where adding those carries no bit.
// NVRTC's addresses have 64 bits, and only a sum of as many becomes an instruction's offset.
JITOPS_DEVICE int64_t further(uint32_t place, int rows, int bytes) {
  return int64_t(place ^ (bytes % T::kLine ^ rows % 8 * 16)) +
         (bytes / T::kLine * T::kPanelBytes + rows * T::kLine);
}

class Ring {
 public:
  // The page table comes through the ring too. A load to a register would wait behind all of the ring's own.
  JITOPS_DEVICE Ring(const Plan& plan, const Piece& piece)
      : p_(plan.p),
        whole_chunks_(plan.whole_chunks),
        policy_(eviction_policy(plan)),
        finder_(plan, piece),
        key_(piece.keys.begin),
        end_(piece.keys.end) {
    __syncwarp();  // the last piece is done with the ring
    repeat<T::kStages>([&](int i) { request_entry(shared_at(i * T::kStageBytes), key_ + i * T::kStep); });
  }

  JITOPS_DEVICE void fill() {
    if (p_.pages.table) await_copies();
    JITOPS_NO_UNROLL
    for (int i = 0; i < T::kStages; ++i) refill();
  }

  // The oldest step, which lasts until refill().
  JITOPS_DEVICE const char* await() const {
    asm volatile("cp.async.wait_group %0;" ::"n"(T::kStages - 1) : "memory");
    __syncwarp();
    return shared_at(offset_);
  }

  JITOPS_DEVICE void refill() {
    char* stage = shared_at(offset_);
    __syncwarp();
    if (key_ < end_) {
      const Spot spot = finder_.spot_of(key_ + own_row(), *entry_in(stage));
      const Stored *key = finder_.row_at(p_.k, spot), *value = finder_.row_at(p_.v, spot);
      request_entry(stage, key_ + T::kStages * T::kStep);
      if (whole_chunks_) {
        copy_chunks<T::kKeyPanels>(stage, key, p_.head_qk);
        copy_chunks<T::kValuePanels>(stage + T::kValuesAt, value, p_.head_v);
      } else {
        JITOPS_NO_UNROLL
        for (int i = 0; i < 2; ++i)
          copy_slowly(stage + i * T::kValuesAt, i ? kHeadV : kHeadQK, i ? value : key,
                      i ? p_.head_v : p_.head_qk);
      }
    }
    asm volatile("cp.async.commit_group;" ::: "memory");
    key_ += T::kStep, offset_ = offset_ == T::kSharedBytes - T::kStageBytes ? 0 : offset_ + T::kStageBytes;
  }

 private:
  static JITOPS_DEVICE int own_row() { return threadIdx.x % T::kStep; }
  static JITOPS_DEVICE int32_t* entry_in(char* stage) {
    return reinterpret_cast<int32_t*>(stage + T::kEntriesAt) + threadIdx.x;
  }

  JITOPS_DEVICE void request_entry(char* stage, int key) const {
    key += own_row();
    if (finder_.is_in_table(key)) ValueCopy<int32_t>().start(entry_in(stage), finder_.in_table(key), true);
  }

  // Rows that no other block reads are the first to leave L2, which so keeps the tables and the parts.
  static JITOPS_DEVICE uint64_t eviction_policy(const Plan& plan) {
    uint64_t first, normal;
    asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(first));
    asm("createpolicy.fractional.L2::evict_normal.b64 %0, 1.0;" : "=l"(normal));
    return plan.tile_columns.value == 1 ? first : normal;
  }

  JITOPS_DEVICE void copy(char* to, const char* from, bool exists) const {
    asm volatile(
        "{.reg .pred p; setp.eq.b32 p, %2, 0;"
        "cp.async.cg.shared.global.L2::cache_hint.L2::128B [%0], [%1], 16, p, %3;}" ::"r"(
            uint32_t(__cvta_generic_to_shared(to))),
        "l"(from), "r"(int(exists)), "l"(policy_));
  }

  template <int Panels>
  JITOPS_DEVICE void copy_chunks(char* to, const Stored* own, int width) const {
    const int row = threadIdx.x / 8, first = threadIdx.x % 8 * 16,
              bytes_left = width * sizeof(Stored) - first;
    repeat<T::kStep / 4>([&](int pass) {
      const auto* from = reinterpret_cast<const char*>(row_of_lane(own, row + 4 * pass));
      repeat<Panels>([&](int panel) {
        const int byte = panel * T::kLine;
        copy(to + further(place_of(row, first), 4 * pass, byte), from + first + byte,
             from && byte < bytes_left);
      });
    });
  }

  // Each lane takes a part of its own row: in runs if they are aligned, which only fp8's then are.
  JITOPS_DEVICE void copy_slowly(char* rows, int columns, const Stored* own, int width) const {
    auto to = [&](int column) {
      return reinterpret_cast<Stored*>(rows + place_of(own_row(), column * sizeof(Stored)));
    };
    const int first = threadIdx.x / T::kStep, lanes = T::kThreads / T::kStep;
    if (kIsQuantised && p_.aligned) {
      JITOPS_NO_UNROLL
      for (int i = 8 * first; i < columns; i += 8 * lanes)
        ValueCopy<uint64_t>().start(reinterpret_cast<uint64_t*>(to(i)),
                                    reinterpret_cast<const uint64_t*>(own + i), own && i < width);
    } else {
      JITOPS_NO_UNROLL
      for (int i = first; i < columns; i += lanes) *to(i) = own && i < width ? own[i] : Stored{};
    }
  }

  const Params& p_;
  const bool whole_chunks_;
  const uint64_t policy_;
  const KeyFinder finder_;
  int key_;  // of the next step to be asked for
  const int end_;
  int offset_ = 0;
};

}  // namespace attention::paged::mma
