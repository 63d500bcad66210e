// Put ahead of each .cu and .hip source, which thus speaks the device language with no include of its own.
#pragma once

#if defined(JITOPS_CPU)
#include <jitops/cuda/cpu.h>
#elif defined(JITOPS_HIP)
#include <jitops/cuda/hip.h>
#endif

// Lets the launcher ask the GPU runtime whether a launch failed.
#if !defined(JITOPS_CPU) && !defined(JITOPS_CODE_OBJECT)
extern "C" inline __attribute__((used, visibility("default"))) const char* jitops_take_error() {
#if defined(JITOPS_HIP)
  hipError_t error = hipGetLastError();
  return error == hipSuccess ? nullptr : hipGetErrorString(error);
#else
  cudaError_t error = cudaGetLastError();
  return error == cudaSuccess ? nullptr : cudaGetErrorString(error);
#endif
}
#endif
