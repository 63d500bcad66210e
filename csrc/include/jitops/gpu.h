// One kernel source for CUDA, HIP and the cpu archs: waves, vectors, number formats and launches.
#pragma once

#include <jitops/convert.h>
#include <jitops/vector.h>
#include <jitops/wave.h>

// A code object has no host side, and compiles faster without one.
#if !defined(JITOPS_CODE_OBJECT)
#include <jitops/launch.h>
#endif
