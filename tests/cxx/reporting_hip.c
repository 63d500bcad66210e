// Stands in for libamdhip64 on a machine with two gfx950s and a gfx1100. It refuses what a device could not
// run, and reports the launches on any stream but the null one.
#define _GNU_SOURCE
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

// A module and its image, or a function and its name.
typedef struct {
  int device;
  const char* text;
} Handle;

static __thread int current;

static Handle* handle(int device, const char* text) {
  return memcpy(malloc(sizeof(Handle)), &(Handle){device, text}, sizeof(Handle));
}

int hipRuntimeGetVersion(int* version) { return *version = RUNTIME_VERSION, 0; }
int hipGetDevicePropertiesR0600(char* properties, int device) {
  return strcpy(properties + 1160, device < 2 ? "gfx950:sramecc+:xnack-" : "gfx1100"), device > 2;
}
int hipDeviceGetAttribute(int* value, int attribute, int device) { return *value = 256, 0; }
int hipGetDevice(int* device) { return *device = current, 0; }
int hipSetDevice(int device) { return current = device, 0; }
int hipDeviceSynchronize(void) { return 0; }
int hipModuleLoadData(Handle** module, const char* image) {
  enum { AMDGPU = 224, GFX950 = 0x4f };
  *module = handle(current, image);
  return memcmp(image, "\177ELF", 4) || image[18] != (char)AMDGPU || image[48] != GFX950;
}
int hipModuleGetFunction(Handle** function, const Handle* module, const char* name) {
  long sections_at = *(const long*)(module->text + 40);  // their table comes last
  *function = handle(module->device, strdup(name));
  return !memmem(module->text, sections_at, name, strlen(name));
}
int hipModuleLaunchKernel(const Handle* function, int x, int y, int z, int block_x, int block_y, int block_z,
                          int shared_bytes, long stream) {
  if (stream) printf("launch %s on stream %ld\n", function->text, stream);
  return function->device != current;
}
int hipGetLastError(void) { return 0; }
const char* hipGetErrorString(int status) { return "the stand-in refuses"; }
