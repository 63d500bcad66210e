// How each kernel divides its work on this arch. The host and the kernels both read it.
//
// A block holds some rows of one side, queries or keys, and the other side's rows stream past in steps.
// Its threads form teams, each with its own share of the held rows: a wave where there is a matrix
// instruction, and else a single thread.
#pragma once

#include <jitops/tiles/sizes.h>

#include "../sequences.h"

namespace attention::portable {

using namespace jitops::tiles;

enum class Pass { kForward, kGradQueries, kGradKeys };

struct Shape {
  int teams, team_rows, step;
  int resident;                    // blocks that should fit a multiprocessor, which caps their registers
  bool held_in_registers = false;  // with mma.sync, which otherwise reads them from shared memory each step
};
// A row for each variant's head sizes, from narrow to wide, and in it a Shape for each Pass.
using Shapes = Shape[4][3];
inline constexpr int kSizeClass = kHeadQK < 256 ? kHeadQK / 64 - 1 : 3;

#if defined(JITOPS_TILES_MMA)

// 255 registers cannot hold both gradients of 16 of the widest keys.
inline constexpr bool kSplitsKeyGradients = kHeadQK == 256;

// clang-format off
#if JITOPS_SM >= 90 && JITOPS_SM < 120
// The fastest on an H100.
inline constexpr int kSharedKiB = 227;
inline constexpr Shapes kShapes = {
    {{4, 32, 48, 3},       {4, 32, 32, 3},       {4, 32, 48, 2}},
    {{4, 32, 48, 2},       {4, 32, 32, 2},       {4, 16, 48, 2}},
    {{4, 32, 32, 2},       {4, 16, 32, 2, true}, {4, 16, 48, 2}},
    {{8, 16, 64, 1},       {8, 16, 32, 1},       {8, 16, 32, 1}}};
#elif JITOPS_SM == 80 || JITOPS_SM == 87
// These two tables keep 8 warps on a multiprocessor wherever their shared memory allows.
inline constexpr int kSharedKiB = 163;
inline constexpr Shapes kShapes = {
    {{4, 32, 64, 2, true}, {4, 32, 64, 2},       {4, 32, 48, 2}},
    {{4, 32, 32, 2},       {4, 16, 32, 2, true}, {4, 16, 32, 2}},
    {{8, 32, 32, 1},       {8, 16, 32, 1, true}, {8, 16, 32, 1}},
    {{8, 16, 32, 1},       {4, 16, 32, 1},       {4, 16, 32, 1}}};
#else
inline constexpr int kSharedKiB = 99;
inline constexpr Shapes kShapes = {
    {{4, 32, 48, 2, true}, {4, 16, 48, 2, true}, {4, 16, 48, 2, true}},
    {{8, 16, 32, 1, true}, {4, 16, 48, 1, true}, {4, 16, 48, 1}},
    {{8, 16, 32, 1, true}, {4, 16, 32, 1, true}, {4, 16, 32, 1}},
    {{4, 16, 32, 1},       {4, 16, 16, 1},       {2, 16, 16, 1}}};
#endif
// Smaller tiles leave registers for the extras.
inline constexpr Shapes kGeneralShapes = {
    {{4, 16, 64, 3}, {4, 16, 32, 4}, {4, 16, 32, 3}},
    {{4, 32, 32, 2}, {4, 16, 32, 2}, {4, 16, 32, 2}},
    {{4, 16, 32, 2}, {4, 16, 32, 2}, {4, 16, 16, 2}},
    {{4, 16, 32, 2}, kShapes[3][1],  kShapes[3][2]}};
// clang-format on

constexpr Shape shape_of(Pass pass, bool general) {
  return (general ? kGeneralShapes : kShapes)[kSizeClass][int(pass)];
}

#elif defined(JITOPS_TILES_MFMA)

inline constexpr bool kSplitsKeyGradients = false;

// Large tiles that spill no registers, chosen from the compiler's output. They have not been timed.
inline constexpr int kSharedKiB = JITOPS_GFX == 0x950 ? 160 : 64, kLongStep = JITOPS_GFX == 0x950 ? 64 : 32;
// clang-format off
inline constexpr Shapes kShapes = {
    {{4, 32, 64, 2},        {4, 32, 64, 2}, {4, 32, 32, 2}},
    {{4, 32, kLongStep, 2}, {4, 32, 32, 2}, {4, 16, 32, 2}},
    {{4, 32, 32, 2},        {4, 16, 32, 2}, {4, 16, 32, 2}},
    {{4, 16, 32, 2},        {4, 16, 32, 2}, {4, 16, 32, 1}}};
// clang-format on

constexpr Shape shape_of(Pass pass, bool general) {
  return general ? Shape{4, 16, 32, 1} : kShapes[kSizeClass][int(pass)];
}

#else

inline constexpr int kSharedKiB = 48;
inline constexpr bool kSplitsKeyGradients = false;

constexpr Shape shape_of(Pass, bool) { return {JITOPS_WAVE_SIZE, 1, 16, 1}; }

#endif

// A step that is copied directly needs a stage of its own, and any other waits in registers.
inline constexpr int kStages = kCopiesDirectly ? 2 : 1;

// Of one staged row.
inline constexpr int kBytesQK = kStagedBytes<Element, 1, kHeadQK>, kBytesV = kStagedBytes<Element, 1, kHeadV>;

// What the backward needs to know of a query's whole row of scores.
struct alignas(8) RowTotals {
  float offset;  // see offset_of_lse()
  float delta;   // the row's sum of probability * its gradient, less the LSE's gradient
};
// The scratch has them for whole tiles of this many queries, head after head.
inline constexpr int kTotalsTile = 128;
constexpr int64_t scratch_rows(const Problem& p) {
  return tile_count(p.queries, p.batch, kTotalsTile) * p.heads * kTotalsTile;
}

// Each pass has two kernels. The general one serves every call. The other is faster, and takes only aligned
// rows, a usual scale and no extras.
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

  // Shared memory has the stream's stages, then any held rows.
  static constexpr int kStageBytes = kStep * (kBytesQK + kBytesV + (kHoldsKeys ? sizeof(RowTotals) : 0));
  static constexpr int kHeldQKAt = kStages * kStageBytes;
  static constexpr int kHeldVAt = kHeldQKAt + kRoomBytes<Element, kRows, kHeadQK>;
  static constexpr int kSharedBytes =
      kHeldVAt + (kPass == Pass::kForward ? 0 : kRoomBytes<Element, kRows, kHeadV>);
  static_assert(kSharedBytes <= kSharedKiB * 1024);
};

// The blocks of a pass. A strand is one head of one batch entry, or of all the packed sequences.
struct Grid {
  int64_t strands, tiles;  // the latter of each strand
  int64_t bundle;          // how many strands advance together
  int64_t first_block;     // of this launch
};

}  // namespace attention::portable
