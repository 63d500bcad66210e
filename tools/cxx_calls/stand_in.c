// Stands in for libcuda with one sm_90. It does no work, so what remains of a call is the library's own.
#include <stddef.h>

static size_t launches;

int cuInit(void) { return 0; }
int cuDriverGetVersion(int* version) { return *version = 99000, 0; }
int cuDeviceGet(int* device) { return *device = 0, 0; }
int cuDeviceGetAttribute(int* value, int attribute) {
  return *value = attribute == 75 ? 9 : attribute == 76 ? 0 : 132, 0;
}
int cuDevicePrimaryCtxRetain(long* context) { return *context = 1, 0; }
int cuCtxGetCurrent(long* context) { return *context = 1, 0; }
int cuMemAlloc_v2(long* memory) { return *memory = 1L << 40, 0; }
int cuLibraryGetKernel(long* kernel) { return *kernel = 1, 0; }
int cuLaunchKernelEx(void) { return ++launches, 0; }
int cuStreamBeginCapture_v2(void) { return launches = 0; }
int cuGraphGetNodes(void* graph, void* nodes, size_t* count) { return *count = launches, 0; }

#define IDLE(name) \
  int name(void) { return 0; }
IDLE(cuCtxGetDevice)
IDLE(cuCtxPushCurrent_v2)
IDLE(cuCtxPopCurrent_v2)
IDLE(cuCtxSynchronize)
IDLE(cuLibraryLoadData)
IDLE(cuKernelSetAttribute)
IDLE(cuTensorMapEncodeTiled)
IDLE(cuMemsetD8_v2)
IDLE(cuStreamCreate)
IDLE(cuStreamSynchronize)
IDLE(cuStreamEndCapture)
IDLE(cuGetErrorString)
