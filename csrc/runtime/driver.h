// The CUDA driver and the HIP runtime behind one interface. Both are found at run time, so the launcher
// builds with no GPU toolkit; tests/csrc/test_abi.py holds the layouts and constants here against the
// vendors' headers.
#pragma once

#include <jitops/abi.h>
#include <stddef.h>

enum { CUDA_MULTIPROCESSOR_COUNT = 16, CUDA_MAX_DYNAMIC_SHARED = 8, CUDA_PROGRAMMATIC_SERIALIZATION = 6 };
enum {
  CUDA_POINTER_MEMORY_TYPE = 2,
  CUDA_POINTER_ON_DEVICE = 3,
  CUDA_HOST_MEMORY = 1,
  CUDA_NOT_SUPPORTED = 801
};
enum { HIP_MULTIPROCESSOR_COUNT = 63, HIP_COPY_ANY_WAY = 4, HIP_NOT_SUPPORTED = 801 };
enum { HIP_BUFFER_POINTER = 1, HIP_BUFFER_SIZE = 2, HIP_EXTRA_END = 3 };

// CUlaunchAttribute.
typedef struct {
  int id;
  int padding;
  union {
    int integer;
    void* alignment;
    char bytes[64];
  } value;
} CudaLaunchAttribute;

// CUlaunchConfig.
typedef struct {
  unsigned grid[3];
  unsigned block[3];
  unsigned shared_bytes;
  void* stream;
  CudaLaunchAttribute* attributes;
  unsigned attribute_count;
} CudaLaunchConfig;

typedef struct {
  void* handle;
  uint32_t shared_limit;  // the most dynamic shared memory that it has been allowed so far
} DriverKernel;

typedef struct Driver Driver;

typedef struct {
  const Driver* driver;  // null for the host
  int ordinal;
  int multiprocessors;
  int cuda_device;
  void* cuda_context;
} Device;

// Functions that return int give the vendor's status, 0 for success.
struct Driver {
  // Finds the entry points in a library from dlopen. Returns the name of a missing one, or null.
  const char* (*attach)(void* library);
  int (*open)(Device* device);
  // Makes the device current. Sets `previous` to what `leave` takes, or to -1 if it was current already.
  int (*enter)(const Device* device, int* previous);
  int (*leave)(int previous);
  int (*synchronize)(void);
  int (*load_object)(const void* image, void** object);
  int (*find_kernel)(void* object, const char* symbol, void** handle);
  int (*launch)(const Device* device, DriverKernel* kernel, const JitopsLaunch* launch, void* stream,
                void** arguments);
  const char* (*explain)(int status);
  int (*allocate)(size_t bytes, void** memory);
  int (*release)(void* memory);
  int (*await_stream)(void* stream);
  // Queues a copy between any two of the host and the device.
  int (*copy)(void* to, const void* from, size_t bytes, void* stream);
  // Whether host memory is pinned, so that the current device can use it at the same address.
  int (*is_pinned)(const void* memory);
  // These two are null for CUDA.
  int (*launch_packed)(DriverKernel* kernel, const JitopsLaunch* launch, void* stream, void* arguments,
                       size_t bytes);
  int (*attribute)(const Device* device, int attribute, int* value);
};

extern const Driver cuda_driver, hip_driver;

// For a Driver's `attach`: stores an entry point in the field of `api` that has its name. Few calls need the
// optional ones, and an emulator may lack them.
#define ATTACH_OPTIONAL(api, library, name) (*(void**)& api.name = dlsym(library, #name))
#define ATTACH(api, library, name) \
  if (!ATTACH_OPTIONAL(api, library, name)) return #name
