// How the portable paged kernels divide their work on this arch. The host and the kernels both read it.
//
// A block's teams share out its rows. Where a head is too wide for one team's registers, they also share out
// its features, in panels: each team multiplies one panel, and those with the same rows sum their dot
// products.
#pragma once

#include "../../portable/tiling.h"
#include "../plan.h"

namespace attention::paged::portable {

using namespace jitops::tiles;
using attention::portable::kSharedKiB;

struct Shape {
  int row_teams, team_rows, panels, step;
  int resident;  // blocks to a multiprocessor
};

inline constexpr int kLatentPanels = 3;

// kNarrow is for a few rows, and kWide for many.
#if defined(JITOPS_TILES_MMA)
// Only latent attention has the narrow one here: any other decodes with mma/decode.cu.
inline constexpr Shape kNarrow{1, 16, kIsLatent ? kLatentPanels : 1, 16, 3};
inline constexpr Shape kWide = kIsLatent       ? Shape{2, 16, kLatentPanels, 32, 1}
                               : kHeadQK > 128 ? Shape{4, 16, 1, 32, 2}
                                               : Shape{4, 32, 1, kHeadQK == 64 ? 64 : 32, 2};
#elif defined(JITOPS_TILES_MFMA)
// They have not been timed. Four waves to a compute unit have 512 registers each, and eight have 256.
inline constexpr Shape kNarrow = kIsLatent        ? Shape{1, 16, kLatentPanels, 32, 1}
                                 : kHeadQK == 256 ? Shape{1, 16, 2, 32, 2}
                                                  : Shape{1, 16, 1, 32, kHeadQK == 64 ? 8 : 4};
inline constexpr Shape kWide = kIsLatent ? Shape{1, 32, kLatentPanels, 32, 1}
                                         : Shape{4, kHeadQK == 64 ? 32 : 16, 1, 32, kHeadQK > 128 ? 1 : 2};
#else
inline constexpr Shape kNarrow{JITOPS_WAVE_SIZE, 1, 1, 16, 16}, kWide{JITOPS_WAVE_SIZE, 1, 1, 16, 8};
#endif

template <bool Wide>
struct Tiling {
  static constexpr Shape kShape = Wide ? kWide : kNarrow;
  static constexpr int kRowTeams = kShape.row_teams, kTeamRows = kShape.team_rows, kPanels = kShape.panels;
  static constexpr int kStep = kShape.step, kRows = kRowTeams * kTeamRows;
  static constexpr int kPanelThreads = kRowTeams * kTeamSize, kThreads = kPanels * kPanelThreads;
  // The last panel of latent values runs on into the rest of the key, whose sums are dropped.
  static constexpr int kWidthQK = kHeadQK / kPanels, kWidthV = kIsLatent ? kWidthQK : kHeadV / kPanels;
  static constexpr int kTileCost = 2, kLeastShare = 6;  // in steps

  // Shared memory has the keys, the values unless they take turns with the keys, the held queries, and the
  // dot products of each panel.
  static constexpr bool kOneStage = kIsLatent || kRowTeams == 1;
  static constexpr int kPanelBytes = kStagedBytes<Element, kStep, kWidthQK>;
  static constexpr int kValuesAt = kOneStage ? 0 : kPanels * kPanelBytes;
  static constexpr int kHeldAt = kValuesAt + kPanels * kPanelBytes;
  static constexpr int kDotsAt = kHeldAt + kPanels * kRoomBytes<Element, kRows, kWidthQK>;
  static constexpr int kClaimAt = kDotsAt + (kPanels > 1 ? kPanels * kRows * kStep * sizeof(float) : 0);
  static constexpr int kSharedBytes = kClaimAt + 16;
  static_assert(kSharedBytes <= kSharedKiB * 1024);

  static constexpr int kFitting = kSharedKiB * 1024 / (kSharedBytes + (kCopiesDirectly ? 1024 : 0));
  static constexpr int kResident = kTeamSize == 1 || kShape.resident < kFitting ? kShape.resident : kFitting;
};

// The second launch bound. CUDA's counts blocks, but HIP's the waves on each of a compute unit's four SIMDs.
template <class T>
#if defined(JITOPS_HIP)
inline constexpr int kOccupancy = (T::kResident * T::kThreads / JITOPS_WAVE_SIZE + 3) / 4;
#else
inline constexpr int kOccupancy = T::kResident;
#endif

}  // namespace attention::paged::portable
