// Stands in for libamdhip64 on a machine with one gfx950. It launches nothing.
#include <string.h>

int hipRuntimeGetVersion(int* version) { return *version = RUNTIME_VERSION, 0; }
int hipGetDeviceCount(int* count) { return *count = 1, 0; }
int hipGetDevicePropertiesR0600(char* properties, int device) {
  if (device) return 101;
  return strcpy(properties + 1160, "gfx950:sramecc+:xnack-"), 0;
}
int hipDeviceGetAttribute(int* value, int attribute, int device) { return *value = 256, 0; }
int hipGetDevice(int* device) { return *device = 0, 0; }
int hipSetDevice(int device) { return 0; }
int hipDeviceSynchronize(void) { return 0; }
int hipModuleLoadData(void) { return 1; }
int hipModuleGetFunction(void) { return 1; }
int hipModuleLaunchKernel(void) { return 1; }
int hipGetLastError(void) { return 0; }
const char* hipGetErrorString(int status) { return "not in the stand-in"; }
