// The sizes that depend on how this arch multiplies matrices. Host code may include this too.
//
// A team is the threads that multiply together: a wave where there is a matrix instruction, and else a
// single thread.
#pragma once

#include <jitops/dtype.h>

#if JITOPS_SM >= 80
#define JITOPS_TILES_MMA 1
#elif JITOPS_GFX == 0x942 || JITOPS_GFX == 0x950
#define JITOPS_TILES_MFMA 1
#endif

namespace jitops::tiles {

// kLanesPerRow lanes of a team share each row of a tile.
// Staged<Element> is what an element becomes in shared memory, and kPadding of them follow each row there,
// which spreads the rows over the banks.
// With kCopiesDirectly, rows go from global to shared memory in the background, and through no register.
#if defined(JITOPS_TILES_MMA)
inline constexpr int kTeamSize = 32, kLanesPerRow = 4, kPadding = 8;
inline constexpr bool kCopiesDirectly = true;
template <class Element>
using Staged = Element;
#elif defined(JITOPS_TILES_MFMA)
inline constexpr int kTeamSize = 64, kLanesPerRow = 4, kPadding = 16;
inline constexpr bool kCopiesDirectly = false;
template <class Element>
using Staged = Element;
#else
inline constexpr int kTeamSize = 1, kLanesPerRow = 1, kPadding = 0;
inline constexpr bool kCopiesDirectly = false;
template <class Element>
using Staged = float;
#endif

// A block whose teams share out `Rows` rows. A wave takes `WaveRows` of them, and a lone thread takes one.
template <int Rows, int WaveRows = 16>
struct Block {
  static_assert(WaveRows % 16 == 0 && Rows % WaveRows == 0,
                "a wave's rows must be a multiple of 16, and must divide the block's");
  static constexpr int kRows = Rows, kTeamRows = kTeamSize == 1 ? 1 : WaveRows;
  static constexpr int kThreads = kRows / kTeamRows * kTeamSize;
};

// The shared memory of a StagedRows<Element, Rows, Width>.
template <class Element, int Rows, int Width>
inline constexpr int kStagedBytes = Rows * (Width + kPadding) * sizeof(Staged<Element>);

// The shared memory of the Rooms of teams that have `Rows` rows in all. Only mma.sync needs any.
template <class Element, int Rows, int Width>
inline constexpr int kRoomBytes = kCopiesDirectly ? kStagedBytes<Element, Rows, Width> : 0;

// The shared memory of a StagedTile<Element, Rows, Columns>, each of whose rows has kTilePadding more.
inline constexpr int kTilePadding = 8;
template <class Element, int Rows, int Columns>
inline constexpr int kStagedTileBytes = Rows * (Columns + kTilePadding) * sizeof(Element);

}  // namespace jitops::tiles
