// Stands in for libcuda on a machine with one sm_90 of 100 multiprocessors, and reports launches by name.
#include <stdio.h>
#include <string.h>

int cuInit(int flags) { return 0; }
int cuDriverGetVersion(int* version) { return *version = 99000, 0; }
int cuDeviceGetCount(int* count) { return *count = 1, 0; }
int cuDeviceGet(int* device, int ordinal) { return *device = ordinal, 0; }
int cuDeviceGetAttribute(int* value, int attribute) {
  return *value = attribute == 75 ? 9 : attribute == 76 ? 0 : 100, 0;
}
int cuDevicePrimaryCtxRetain(long* context) { return *context = 1, 0; }
int cuCtxGetCurrent(long* context) { return *context = 1, 0; }
int cuCtxGetDevice(int* device) { return *device = 0, 0; }
int cuCtxPushCurrent_v2(void) { return 0; }
int cuCtxPopCurrent_v2(void) { return 0; }
int cuCtxSynchronize(void) { return 0; }
int cuLibraryLoadData(long* library) { return *library = 1, 0; }
int cuLibraryGetKernel(char** kernel, long library, const char* name) { return *kernel = strdup(name), 0; }
int cuKernelSetAttribute(void) { return 0; }
int cuTensorMapEncodeTiled(void) { return 0; }
int cuMemAlloc_v2(long* memory, size_t bytes) {
  return *memory = 1 << 20, printf("%zu ", bytes), fflush(stdout), 0;
}
int cuMemFree_v2(void) { return 0; }
int cuLaunchKernelEx(const void* config, const char* name) { return printf("%s ", name), fflush(stdout), 0; }
int cuGetErrorString(void) { return 1; }
