// How the decode on mma.sync divides its work. The host and the kernel both read it.
#pragma once

#include "../portable/tiling.h"

namespace attention::paged::mma {

// A block is one warp, with a ring of steps in shared memory, as they are stored.
struct Tiling {
  // Rows lie in panels of one cache line. Padding would part a line's copy into more reads of L2.
  static constexpr int kLine = 128;
  static constexpr int kKeyPanels = (kHeadQK * sizeof(Stored) + kLine - 1) / kLine;
  static constexpr int kValuePanels = (kHeadV * sizeof(Stored) + kLine - 1) / kLine;
  static constexpr int kRows = 16, kThreads = 32, kStep = kKeyPanels + kValuePanels <= 2 ? 32 : 16;
  static constexpr int kStages = 2;
  // A stage has keys, values, and each lane's entry of the page table for the stage's next use.
  static constexpr int kPanelBytes = kStep * kLine;
  static constexpr int kValuesAt = kKeyPanels * kPanelBytes,
                       kEntriesAt = kValuesAt + kValuePanels * kPanelBytes;
  static constexpr int kStageBytes = kEntriesAt + kThreads * sizeof(int32_t),
                       kSharedBytes = kStages * kStageBytes;
  static constexpr int kFitting = (portable::kSharedKiB + 1) * 1024 / (kSharedBytes + 1024);
  static constexpr int kResident = kFitting < 8 ? kFitting : 8;
  static constexpr int kTileCost = 2, kLeastShare = 2;  // in steps
};

}  // namespace attention::paged::mma
