// How each kernel divides its work on this arch. The host and the kernels both read it.
//
// A block holds some rows of one side, queries or keys, and the other side's rows stream past in steps.
// Its threads form teams, each with its own share of the held rows: a wave where there is a matrix
// instruction, and else a single thread.
#pragma once

#include "../params.h"

#if JITOPS_SM >= 80
#define ATTENTION_MMA 1
#elif JITOPS_GFX == 0x942 || JITOPS_GFX == 0x950
#define ATTENTION_MFMA 1
#endif

namespace attention::portable {

enum class Pass { kForward, kGradQueries, kGradKeys };

struct Shape {
  int teams, team_rows, step;
  int resident = 1;               // blocks that should fit a multiprocessor, which caps their registers
  bool held_in_registers = true;  // or else in shared memory, and read again at each step
};

#if defined(ATTENTION_MMA)

using Staged = Element;
inline constexpr int kTeamSize = 32, kStages = 2, kPadding = 8;
inline constexpr bool kStagesHeldRows = true;
// Shared memory for a multiprocessor's blocks, in KiB.
inline constexpr int kSharedKiB = JITOPS_SM == 80 || JITOPS_SM == 87   ? 163
                                  : JITOPS_SM >= 90 && JITOPS_SM < 120 ? 227
                                                                       : 99;
// 255 registers cannot hold both gradients of 16 such keys.
inline constexpr bool kSplitsKeyGradients = kHeadQK + kHeadV > 320;

constexpr Shape shape_of(Pass pass, bool general) {
#if defined(TUNE_FORWARD)
  if (!general)
    return pass == Pass::kForward       ? Shape{TUNE_FORWARD}
           : pass == Pass::kGradQueries ? Shape{TUNE_QUERIES}
                                        : Shape{TUNE_KEYS};
#endif
  const bool forward = pass == Pass::kForward;
  if (kHeadQK == 256) return {kSharedKiB == 99 && !forward ? 2 : 4, 16, 16, 1, false};
  if (general) return {4, 16, kHeadQK == 64 || forward ? 32 : 16, 1, false};
  return {4, 16, 32, 1, false};
}

#elif defined(ATTENTION_MFMA)

using Staged = Element;
inline constexpr int kTeamSize = 64, kStages = 1, kPadding = 16;
inline constexpr bool kStagesHeldRows = false, kSplitsKeyGradients = false;
inline constexpr int kSharedKiB = JITOPS_GFX == 0x950 ? 160 : 64;

constexpr Shape shape_of(Pass pass, bool general) {
  if (general || kHeadQK == 256) return {4, 16, 32};
  return {4, pass == Pass::kForward ? 32 : 16, 32, 2};
}

#else

using Staged = float;
inline constexpr int kTeamSize = 1, kStages = 1, kPadding = 0;
inline constexpr bool kStagesHeldRows = false, kSplitsKeyGradients = false;
inline constexpr int kSharedKiB = 48;

constexpr Shape shape_of(Pass, bool) { return {JITOPS_WAVE_SIZE, 1, 16}; }

#endif

// What the backward needs to know of a query's whole row of scores.
struct alignas(8) RowTotals {
  float offset;  // from a score to its probability's logarithm
  float delta;   // the row's sum of probability * its gradient, less the LSE's gradient
};
// The scratch has them for whole tiles of this many queries, head after head.
inline constexpr int kTotalsTile = 128;

// Each pass has two kernels. The general one serves every call. The other is faster, and takes only aligned
// rows, a positive scale and no extras.
template <Pass ThePass, bool General>
struct Tiling {
  static constexpr Pass kPass = ThePass;
  static constexpr bool kGeneral = General, kHoldsKeys = kPass == Pass::kGradKeys;
  static constexpr Shape kShape = shape_of(kPass, kGeneral);
  static constexpr int kTeamRows = kShape.team_rows, kStep = kShape.step, kResident = kShape.resident;
  static constexpr bool kHeldInRegisters = kShape.held_in_registers;
  static constexpr int kThreads = kShape.teams * kTeamSize, kRows = kShape.teams * kTeamRows;
  // How many blocks share a tile, each for one of its results.
  static constexpr int kParts = kHoldsKeys && kSplitsKeyGradients ? 2 : 1;

  // Shared memory has the stream's stages, then any held rows. Padding spreads rows over the banks.
  static constexpr int kBytesQK = (kHeadQK + kPadding) * sizeof(Staged);
  static constexpr int kBytesV = (kHeadV + kPadding) * sizeof(Staged);
  static constexpr int kStageBytes = kStep * (kBytesQK + kBytesV + (kHoldsKeys ? sizeof(RowTotals) : 0));
  static constexpr int kHeldQKAt = kStages * kStageBytes;
  static constexpr int kHeldVAt = kHeldQKAt + (kStagesHeldRows ? kRows * kBytesQK : 0);
  static constexpr int kSharedBytes =
      kHeldVAt + (kStagesHeldRows && kPass != Pass::kForward ? kRows * kBytesV : 0);
  static_assert(kSharedBytes <= kSharedKiB * 1024);
};

// The blocks of a pass. A strand is one head of one batch entry, or of all the packed sequences.
struct Grid {
  int64_t strands, tiles;  // the latter of each strand
  int64_t bundle;          // how many strands advance together
  int64_t first_block;     // of this launch
};

}  // namespace attention::portable
