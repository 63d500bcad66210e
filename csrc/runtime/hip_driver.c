#include <dlfcn.h>

#include "driver.h"

static struct {
  int (*hipDeviceGetAttribute)(int*, int, int);
  int (*hipGetDevice)(int*);
  int (*hipSetDevice)(int);
  int (*hipDeviceSynchronize)(void);
  int (*hipModuleLoadData)(void**, const void*);
  int (*hipModuleGetFunction)(void**, void*, const char*);
  int (*hipModuleLaunchKernel)(void*, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned,
                               void*, void**, void**);
  int (*hipGetLastError)(void);
  const char* (*hipGetErrorString)(int);
  int (*hipMalloc)(void**, size_t);
  int (*hipFree)(void*);
  int (*hipStreamSynchronize)(void*);
  int (*hipMemcpyAsync)(void*, const void*, size_t, int, void*);
  int (*hipHostGetDevicePointer)(void**, const void*, unsigned);
} hip;

static const char* attach(void* library) {
  ATTACH(hip, library, hipDeviceGetAttribute);
  ATTACH(hip, library, hipGetDevice);
  ATTACH(hip, library, hipSetDevice);
  ATTACH(hip, library, hipDeviceSynchronize);
  ATTACH(hip, library, hipModuleLoadData);
  ATTACH(hip, library, hipModuleGetFunction);
  ATTACH(hip, library, hipModuleLaunchKernel);
  ATTACH(hip, library, hipGetLastError);
  ATTACH(hip, library, hipGetErrorString);
  ATTACH_OPTIONAL(hip, library, hipMalloc);
  ATTACH_OPTIONAL(hip, library, hipFree);
  ATTACH_OPTIONAL(hip, library, hipStreamSynchronize);
  ATTACH_OPTIONAL(hip, library, hipMemcpyAsync);
  ATTACH_OPTIONAL(hip, library, hipHostGetDevicePointer);
  return NULL;
}

static int attribute(const Device* device, int attribute, int* value) {
  return hip.hipDeviceGetAttribute(value, attribute, device->ordinal);
}

static int open_device(Device* device) {
  return attribute(device, HIP_MULTIPROCESSOR_COUNT, &device->multiprocessors);
}

static int enter(const Device* device, int* previous) {
  int current;
  *previous = -1;
  int status = hip.hipGetDevice(&current);
  if (status || current == device->ordinal) return status;
  *previous = current;
  return hip.hipSetDevice(device->ordinal);
}

static int leave(int previous) { return hip.hipSetDevice(previous); }

static int synchronize(void) { return hip.hipDeviceSynchronize(); }

static int load_object(const void* image, void** object) { return hip.hipModuleLoadData(object, image); }

static int find_kernel(void* object, const char* symbol, void** handle) {
  return hip.hipModuleGetFunction(handle, object, symbol);
}

static int start(DriverKernel* kernel, const JitopsLaunch* launch, void* stream, void** arguments,
                 void** extra) {
  const uint32_t *grid = launch->grid, *block = launch->block;
  return hip.hipModuleLaunchKernel(kernel->handle, grid[0], grid[1], grid[2], block[0], block[1], block[2],
                                   launch->shared_bytes, stream, arguments, extra);
}

static int launch(const Device* device, DriverKernel* kernel, const JitopsLaunch* launch, void* stream,
                  void** arguments) {
  return start(kernel, launch, stream, arguments, NULL);
}

static int launch_packed(DriverKernel* kernel, const JitopsLaunch* launch, void* stream, void* arguments,
                         size_t bytes) {
  void* extra[] = {(void*)HIP_BUFFER_POINTER, arguments, (void*)HIP_BUFFER_SIZE, &bytes,
                   (void*)HIP_EXTRA_END};
  return start(kernel, launch, stream, NULL, extra);
}

// torch shares this runtime, and would blame its own next launch for an error left pending.
static const char* explain(int status) {
  hip.hipGetLastError();
  return hip.hipGetErrorString(status);
}

static int allocate(size_t bytes, void** memory) {
  return hip.hipMalloc ? hip.hipMalloc(memory, bytes) : HIP_NOT_SUPPORTED;
}

static int release(void* memory) { return hip.hipFree(memory); }

static int await_stream(void* stream) {
  return hip.hipStreamSynchronize ? hip.hipStreamSynchronize(stream) : synchronize();
}

static int copy(void* to, const void* from, size_t bytes, void* stream) {
  return hip.hipMemcpyAsync ? hip.hipMemcpyAsync(to, from, bytes, HIP_COPY_ANY_WAY, stream)
                            : HIP_NOT_SUPPORTED;
}

static int is_pinned(const void* memory) {
  void* on_device = NULL;
  if (hip.hipHostGetDevicePointer && hip.hipHostGetDevicePointer(&on_device, memory, 0))
    return hip.hipGetLastError(), 0;
  return on_device == memory;
}

const Driver hip_driver = {attach,      open_device, enter,         leave,    synchronize, load_object,
                           find_kernel, launch,      explain,       allocate, release,     await_stream,
                           copy,        is_pinned,   launch_packed, attribute};
