#include <dlfcn.h>

#include "driver.h"

static struct {
  int (*cuDeviceGet)(int*, int);
  int (*cuDeviceGetAttribute)(int*, int, int);
  int (*cuDevicePrimaryCtxRetain)(void**, int);
  int (*cuCtxGetCurrent)(void**);
  int (*cuCtxGetDevice)(int*);
  int (*cuCtxPushCurrent_v2)(void*);
  int (*cuCtxPopCurrent_v2)(void**);
  int (*cuCtxSynchronize)(void);
  int (*cuLibraryLoadData)(void**, const void*, void*, void*, unsigned, void*, void*, unsigned);
  int (*cuLibraryGetKernel)(void**, void*, const char*);
  int (*cuKernelSetAttribute)(int, int, void*, int);
  int (*cuLaunchKernelEx)(const CudaLaunchConfig*, void*, void**, void**);
  int (*cuGetErrorString)(int, const char**);
  int (*cuMemAlloc_v2)(void**, size_t);
  int (*cuMemFree_v2)(void*);
  int (*cuStreamSynchronize)(void*);
  int (*cuMemcpyAsync)(void*, const void*, size_t, void*);
  int (*cuPointerGetAttribute)(void*, int, const void*);
} cuda;

static const char* attach(void* library) {
  ATTACH(cuda, library, cuDeviceGet);
  ATTACH(cuda, library, cuDeviceGetAttribute);
  ATTACH(cuda, library, cuDevicePrimaryCtxRetain);
  ATTACH(cuda, library, cuCtxGetCurrent);
  ATTACH(cuda, library, cuCtxGetDevice);
  ATTACH(cuda, library, cuCtxPushCurrent_v2);
  ATTACH(cuda, library, cuCtxPopCurrent_v2);
  ATTACH(cuda, library, cuCtxSynchronize);
  ATTACH(cuda, library, cuLibraryLoadData);
  ATTACH(cuda, library, cuLibraryGetKernel);
  ATTACH(cuda, library, cuKernelSetAttribute);
  ATTACH(cuda, library, cuLaunchKernelEx);
  ATTACH(cuda, library, cuGetErrorString);
  ATTACH_OPTIONAL(cuda, library, cuMemAlloc_v2);
  ATTACH_OPTIONAL(cuda, library, cuMemFree_v2);
  ATTACH_OPTIONAL(cuda, library, cuStreamSynchronize);
  ATTACH_OPTIONAL(cuda, library, cuMemcpyAsync);
  ATTACH_OPTIONAL(cuda, library, cuPointerGetAttribute);
  return NULL;
}

static int open_device(Device* device) {
  int status = cuda.cuDeviceGet(&device->cuda_device, device->ordinal);
  if (!status) status = cuda.cuDevicePrimaryCtxRetain(&device->cuda_context, device->cuda_device);
  if (status) return status;
  return cuda.cuDeviceGetAttribute(&device->multiprocessors, CUDA_MULTIPROCESSOR_COUNT, device->cuda_device);
}

// Any context of the right device stays current, be it a green one or the user's own.
static int enter(const Device* device, int* previous) {
  void* context;
  int current;
  *previous = -1;
  if (!cuda.cuCtxGetCurrent(&context) && context == device->cuda_context) return 0;
  if (!cuda.cuCtxGetDevice(&current) && current == device->cuda_device) return 0;
  int status = cuda.cuCtxPushCurrent_v2(device->cuda_context);
  if (!status) *previous = 0;
  return status;
}

static int leave(int previous) {
  void* popped;
  return cuda.cuCtxPopCurrent_v2(&popped);
}

static int synchronize(void) { return cuda.cuCtxSynchronize(); }

static int load_object(const void* image, void** object) {
  return cuda.cuLibraryLoadData(object, image, NULL, NULL, 0, NULL, NULL, 0);
}

static int find_kernel(void* object, const char* symbol, void** handle) {
  return cuda.cuLibraryGetKernel(handle, object, symbol);
}

static int allow_shared(const Device* device, DriverKernel* kernel, uint32_t bytes) {
  // Serialised, or a smaller request could overtake a larger one and lower the limit again.
  static char busy;
  int status = 0;
  while (__atomic_test_and_set(&busy, __ATOMIC_ACQUIRE)) {
  }
  if (bytes > kernel->shared_limit) {
    status = cuda.cuKernelSetAttribute(CUDA_MAX_DYNAMIC_SHARED, bytes, kernel->handle, device->cuda_device);
    if (!status) __atomic_store_n(&kernel->shared_limit, bytes, __ATOMIC_RELEASE);
  }
  __atomic_clear(&busy, __ATOMIC_RELEASE);
  return status;
}

static int launch(const Device* device, DriverKernel* kernel, const JitopsLaunch* launch, void* stream,
                  void** arguments) {
  if (launch->shared_bytes > __atomic_load_n(&kernel->shared_limit, __ATOMIC_ACQUIRE)) {
    int status = allow_shared(device, kernel, launch->shared_bytes);
    if (status) return status;
  }
  CudaLaunchAttribute overlap = {.id = CUDA_PROGRAMMATIC_SERIALIZATION, .value.integer = 1};
  CudaLaunchConfig config = {
      .grid = {launch->grid[0], launch->grid[1], launch->grid[2]},
      .block = {launch->block[0], launch->block[1], launch->block[2]},
      .shared_bytes = launch->shared_bytes,
      .stream = stream,
      .attributes = &overlap,
      .attribute_count = launch->overlap ? 1 : 0,
  };
  return cuda.cuLaunchKernelEx(&config, kernel->handle, arguments, NULL);
}

static const char* explain(int status) {
  const char* text;
  return cuda.cuGetErrorString(status, &text) ? "unknown CUDA error" : text;
}

static int allocate(size_t bytes, void** memory) {
  return cuda.cuMemAlloc_v2 ? cuda.cuMemAlloc_v2(memory, bytes) : CUDA_NOT_SUPPORTED;
}

static int release(void* memory) { return cuda.cuMemFree_v2(memory); }

static int await_stream(void* stream) {
  return cuda.cuStreamSynchronize ? cuda.cuStreamSynchronize(stream) : synchronize();
}

static int copy(void* to, const void* from, size_t bytes, void* stream) {
  return cuda.cuMemcpyAsync ? cuda.cuMemcpyAsync(to, from, bytes, stream) : CUDA_NOT_SUPPORTED;
}

static int is_pinned(const void* memory) {
  unsigned type = 0;
  void* on_device = NULL;
  return cuda.cuPointerGetAttribute && !cuda.cuPointerGetAttribute(&type, CUDA_POINTER_MEMORY_TYPE, memory) &&
         type == CUDA_HOST_MEMORY &&
         !cuda.cuPointerGetAttribute(&on_device, CUDA_POINTER_ON_DEVICE, memory) && on_device == memory;
}

const Driver cuda_driver = {attach, open_device, enter,    leave,   synchronize,  load_object, find_kernel,
                            launch, explain,     allocate, release, await_stream, copy,        is_pinned};
