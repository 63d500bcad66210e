// Stands in for CUDA's header on HIP and the cpu archs.
#pragma once

#include "cuda_runtime.h"
