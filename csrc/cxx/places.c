// Opens a device at its first call, as jitops/devices does for Python, and a part on that device.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <link.h>
#include <stdio.h>
#include <string.h>

#include "request.h"

enum { CUDA_MAJOR = 75, CUDA_MINOR = 76 };  // attributes of the compute capability
enum { HIP_NAME_BYTES = 256, HIP_PROPERTIES_BYTES = 8192 };

static pthread_mutex_t opening = PTHREAD_MUTEX_INITIALIZER;
static Place host, cuda_places[JITOPS_MAX_DEVICES], hip_places[JITOPS_MAX_DEVICES];

COLD static int cannot_open(Request* request, const char* what, const char* reason) {
  say_subject(request, -1, -1);
  say(request, "%s: %s", what, reason);
  return JITOPS_ERROR;
}

// Calls of other threads may be using the entry points, so they are found only once.
static int attach(Request* request, const Driver* driver, void* library, void** attached) {
  if (!library) return cannot_open(request, "cannot load the GPU's driver", dlerror());
  const char* lacking = driver->attach(library);
  if (lacking) return cannot_open(request, "the GPU's driver is too old, and lacks a function", lacking);
  return *attached = library, JITOPS_OK;
}

static int describe_cuda(Request* request, Place* place) {
  static void* library;
  if (!library && attach(request, &cuda_driver, dlopen("libcuda.so.1", RTLD_NOW), &library))
    return JITOPS_ERROR;
  int (*start)(unsigned) = dlsym(library, "cuInit");
  int (*version)(int*) = dlsym(library, "cuDriverGetVersion");
  int (*attribute)(int*, int, int) = dlsym(library, "cuDeviceGetAttribute");
  int major, minor, status = start(0);
  if (!status) status = version(&place->runtime_major);
  if (!status) status = cuda_driver.open(&place->device);
  if (!status) status = attribute(&major, CUDA_MAJOR, place->device.cuda_device);
  if (!status) status = attribute(&minor, CUDA_MINOR, place->device.cuda_device);
  if (status) return cannot_open(request, "cannot use the GPU", cuda_driver.explain(status));
  place->runtime_major /= 1000;
  snprintf(place->arch_name, sizeof place->arch_name, "sm_%d%d", major, minor);
  return JITOPS_OK;
}

static int note_hip_runtime(struct dl_phdr_info* loaded, size_t size, void* path) {
  const char* slash = strrchr(loaded->dlpi_name, '/');
  if (strncmp(slash ? slash + 1 : loaded->dlpi_name, "libamdhip64", strlen("libamdhip64"))) return 0;
  return *(const char**)path = loaded->dlpi_name, 1;
}

// The caller's memory and streams belong to the runtime that it has loaded, whatever that is called.
static int describe_hip(Request* request, Place* place) {
  static void* library;
  if (!library) {
    const char* path = "libamdhip64.so";
    dl_iterate_phdr(note_hip_runtime, &path);
    if (attach(request, &hip_driver, dlopen(path, RTLD_NOW), &library)) return JITOPS_ERROR;
  }
  int (*version)(int*) = dlsym(library, "hipRuntimeGetVersion");
  int (*describe)(void*, int) = dlsym(library, "hipGetDevicePropertiesR0600");
  if (!version || !describe) return cannot_open(request, "cannot use the GPU", "HIP is older than 6.0");
  _Alignas(16) char properties[HIP_PROPERTIES_BYTES] = {0};
  int status = version(&place->runtime_major);
  if (!status) status = describe(properties, place->device.ordinal);
  if (!status) status = hip_driver.open(&place->device);
  if (status) return cannot_open(request, "cannot use the GPU", hip_driver.explain(status));
  place->runtime_major /= 10000000;
  // gcnArchName moves between versions of hipDeviceProp_t, but always follows `name`.
  const char* end = properties + sizeof properties - 1;
  for (const char* at = properties + HIP_NAME_BYTES; (at = memmem(at, end - at, "gfx", 3)); ++at) {
    int digits = strspn(at + 3, "0123456789abcdef");
    if (digits < 3) continue;
    snprintf(place->arch_name, sizeof place->arch_name, "gfx%.*s", digits > 4 ? 4 : digits, at + 3);
    return JITOPS_OK;
  }
  return cannot_open(request, "cannot use the GPU", "the HIP runtime gives no arch for it");
}

static int index_of(const char* arch) {
  for (int i = 0; exported_archs[i]; ++i)
    if (!strcmp(exported_archs[i], arch)) return i;
  return -1;
}

static int describe_host(Place* place) {
  strcpy(place->arch_name, index_of("cpu") < 0 && index_of("cpu_wave64") >= 0 ? "cpu_wave64" : "cpu");
  return JITOPS_OK;
}

COLD static int open_place(Request* request, Place* place, int type, int ordinal) {
  pthread_mutex_lock(&opening);
  int status = JITOPS_OK;
  if (!place->is_open) {
    const Driver* driver = type == ON_CUDA ? &cuda_driver : type == ON_ROCM ? &hip_driver : NULL;
    place->device = (Device){.driver = driver, .ordinal = ordinal, .multiprocessors = 1};
    status = type == ON_CUDA   ? describe_cuda(request, place)
             : type == ON_ROCM ? describe_hip(request, place)
                               : describe_host(place);
    place->arch = index_of(place->arch_name);
    __atomic_store_n(&place->is_open, !status, __ATOMIC_RELEASE);
  }
  pthread_mutex_unlock(&opening);
  return status;
}

int find_place(Request* request) {
  int type = request->first ? request->first->device_type : ON_CPU;
  int ordinal = request->first ? request->first->device_id : 0;
  if (ordinal < 0 || ordinal >= JITOPS_MAX_DEVICES) {
    say_subject(request, -1, -1);
    say(request, "a device's index must be from 0 to %d, not %d", JITOPS_MAX_DEVICES - 1, ordinal);
    return JITOPS_VALUE_ERROR;
  }
  Place* place = type == ON_CUDA ? &cuda_places[ordinal] : type == ON_ROCM ? &hip_places[ordinal] : &host;
  request->place = place;
  if (__atomic_load_n(&place->is_open, __ATOMIC_ACQUIRE)) return JITOPS_OK;
  return open_place(request, place, type, ordinal);
}

static void* find_symbol(void* part, const char* name) {
  const Symbol* symbol = ((const Part*)part)->symbols;
  while (symbol->name && strcmp(symbol->name, name)) ++symbol;
  return symbol->address;
}

COLD static int open_part(Request* request, Part* part, Library** library) {
  const Place* place = request->place;
  // CUDA's driver runs what older toolkits built. A HIP runtime has no such promise across major versions.
  int is_hip = place->device.driver == &hip_driver;
  if (part->runtime_major > place->runtime_major || (is_hip && part->runtime_major != place->runtime_major)) {
    say_subject(request, -1, -1);
    say(request, "it needs %s %d, and this machine runs %d", is_hip ? "HIP" : "CUDA", part->runtime_major,
        place->runtime_major);
    return JITOPS_CXX_NOT_BUILT;
  }
  Library** kept = &part->libraries[place->device.ordinal];
  const char* problem;
  pthread_mutex_lock(&opening);
  if (!(*library = *kept)) {
    *library = library_adopt(part, find_symbol, &place->device, &problem);
    __atomic_store_n(kept, *library, __ATOMIC_RELEASE);
  }
  pthread_mutex_unlock(&opening);
  return *library ? JITOPS_OK : cannot_open(request, "cannot use the library", problem);
}

int find_library(Request* request, Part* part, Library** library) {
  *library = __atomic_load_n(&part->libraries[request->place->device.ordinal], __ATOMIC_ACQUIRE);
  return *library ? JITOPS_OK : open_part(request, part, library);
}
