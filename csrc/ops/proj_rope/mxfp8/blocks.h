// How MXFP8's blocks are spread over lanes.
#pragma once

#include <jitops/dtype.h>

namespace mxfp8 {

using Code = jitops::float8_e4m3fn;

inline constexpr int kBlock = 32;
// A lane moves this many neighbouring elements at once.
inline constexpr int kRun = 8;
inline constexpr int kLanesPerBlock = kBlock / kRun;

// A team of lanes holds a strip of kBlock rows, each lane one run of every fourth row.
inline constexpr int kTeam = 32;
inline constexpr int kLanesAcross = kTeam / kLanesPerBlock;
inline constexpr int kStripWidth = kLanesAcross * kRun;

}  // namespace mxfp8
