// Stands in for libcuda on a machine with an sm_80 and an sm_90, and reports what it is asked to do.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

int PyGILState_Check(void) __attribute__((weak));

static long current = 0, pushed_over;
static unsigned shared_limit = 48 * 1024;
static void* pinned;

void pin(void* memory) { pinned = memory; }

int cuInit(int flags) { return 0; }
int cuDriverGetVersion(int* version) { return *version = DRIVER_VERSION, 0; }
int cuDeviceGetCount(int* count) { return *count = 2, 0; }
int cuDeviceGet(int* device, int ordinal) { return *device = ordinal, 0; }
int cuDeviceGetAttribute(int* value, int attribute, int device) {
  return *value = attribute == 75 ? 8 + device : attribute == 76 ? 0 : 100, 0;
}
int cuDevicePrimaryCtxRetain(long* context, int device) { return *context = device, 0; }
int cuCtxGetCurrent(long* context) { return *context = current, 0; }
int cuCtxGetDevice(int* device) { return *device = current, 0; }
int cuCtxPushCurrent_v2(long context) { return pushed_over = current, current = context, 0; }
int cuCtxPopCurrent_v2(long* context) { return current = pushed_over, 0; }
int cuCtxSynchronize(void) { return printf("wait for %ld\n", current), 0; }
int cuPointerGetAttribute(void* answer, int attribute, void* address) {
  enum { DEVICE_POINTER = 3, DEVICE_ORDINAL = 9 };
  if (attribute != DEVICE_ORDINAL && address != pinned) return 1;
  if (attribute == DEVICE_POINTER) return *(void**)answer = address, 0;
  return *(int*)answer = 1, 0;  // the second GPU, or the memory type of the host
}
int cuMemAlloc_v2(void** memory, size_t bytes) {
  return printf("allocate %zu\n", bytes), posix_memalign(memory, 256, bytes);
}
int cuMemFree_v2(void* memory) { return printf("free\n"), free(memory), 0; }
int cuMemcpyAsync(void* to, const void* from, size_t bytes, long stream) {
  return printf("copy %zu on %ld\n", bytes, stream), memcpy(to, from, bytes), 0;
}
int cuStreamSynchronize(long stream) {
  return printf("await %ld %s the GIL\n", stream,
                PyGILState_Check && PyGILState_Check() ? "with" : "without"),
         0;
}
int cuLibraryLoadData(long* library, const unsigned char* elf) {
  *library = elf[8] >= 8 ? elf[49] : elf[48];
  return printf("load sm_%ld\n", *library), 0;
}
int cuLibraryGetKernel(long* kernel, long library) { return *kernel = library, 0; }
int cuKernelSetAttribute(int attribute, int bytes) { return shared_limit = bytes, 0; }
int cuLaunchKernelEx(const unsigned* config, long kernel) {
  if (config[6] > shared_limit) return 1;
  return printf("launch sm_%ld on %ld\n", kernel, current), 0;
}
int cuGetErrorString(int status, const char** text) { return 1; }
