// Hopper's own instructions: the copy engine (TMA), barriers in shared memory, products by a warpgroup
// (wgmma) and clusters. docs/tiles.md is the reference. Host code includes <jitops/sm90/tensor_map.h>.
#pragma once

#include <jitops/gpu.h>
#include <jitops/sm90/cluster.h>
#include <jitops/sm90/copy.h>
#include <jitops/sm90/multiply.h>
