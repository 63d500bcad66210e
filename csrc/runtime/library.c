#include "library.h"

#include <dlfcn.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

// One for each symbol of an object, however many jitops::Kernels name it, since they share its limits.
typedef struct Kernel {
  DriverKernel driver;
  struct Kernel* next;
  char symbol[];
} Kernel;

struct LoadedObject {
  const void* image;
  void* object;
  Kernel* kernels;
  LoadedObject* next;
};

Library* library_open(const char* path, const Driver* driver, int ordinal, const char** problem) {
  Device device = {.driver = driver, .ordinal = ordinal, .multiprocessors = 1};
  int status = driver ? driver->open(&device) : 0;
  if (status) return *problem = driver->explain(status), NULL;
  void* handle = dlopen(path, RTLD_NOW | RTLD_LOCAL);
  if (!handle) return *problem = dlerror(), NULL;
  return library_adopt(handle, dlsym, &device, problem);
}

Library* library_adopt(void* handle, FindSymbol find, const Device* device, const char** problem) {
  const JitopsLibrary* (*describe)(void) = find(handle, "jitops_library");
  if (describe && describe()->abi_version != JITOPS_ABI_VERSION)
    return *problem = "it was built for another ABI version than the launcher; reinstall jitops", NULL;
  Library* library = calloc(1, sizeof *library);
  if (!library) return *problem = "out of memory", NULL;
  library->handle = handle;
  library->find = find;
  library->exports = describe ? describe()->exports : NULL;
  const JitopsNames* (*names)(void) = find(handle, "jitops_names");
  library->names = names ? names() : NULL;
  library->take_error = find(handle, "jitops_take_error");
  library->device = *device;
  pthread_mutex_init(&library->objects_lock, NULL);
  return library;
}

int call_fails(JitopsCall* call, int status, const char* format, ...) {
  va_list values;
  va_start(values, format);
  vsnprintf(call->message, sizeof call->message, format, values);
  va_end(values);
  return status;
}

#define launch_error(call, ...) call_fails(call, JITOPS_LAUNCH_ERROR, __VA_ARGS__)

// This and the next need the library's objects_lock. They return null after explaining why in the call.
static LoadedObject* load_once(Call* call, const char* name, const void* image) {
  Library* library = call->library;
  for (LoadedObject* loaded = library->objects; loaded; loaded = loaded->next)
    if (loaded->image == image) return loaded;
  void* object;
  int status = library->device.driver->load_object(image, &object);
  if (status) {
    launch_error(&call->abi, "cannot load code object '%s': %s", name,
                 library->device.driver->explain(status));
    return NULL;
  }
  LoadedObject* loaded = malloc(sizeof *loaded);
  if (!loaded) return launch_error(&call->abi, "out of memory"), NULL;
  *loaded = (LoadedObject){image, object, NULL, library->objects};
  return library->objects = loaded;
}

static Kernel* find_once(Call* call, const char* object_name, LoadedObject* loaded, const char* symbol) {
  for (Kernel* kernel = loaded->kernels; kernel; kernel = kernel->next)
    if (!strcmp(kernel->symbol, symbol)) return kernel;
  const Driver* driver = call->library->device.driver;
  void* handle;
  int status = driver->find_kernel(loaded->object, symbol, &handle);
  if (status) {
    launch_error(&call->abi, "no kernel '%s' in code object '%s': %s", symbol, object_name,
                 driver->explain(status));
    return NULL;
  }
  Kernel* kernel = malloc(sizeof *kernel + strlen(symbol) + 1);
  if (!kernel) return launch_error(&call->abi, "out of memory"), NULL;
  *kernel = (Kernel){{handle, 0}, loaded->kernels};
  strcpy(kernel->symbol, symbol);
  return loaded->kernels = kernel;
}

static int find_kernel(JitopsCall* call, const char* object_name, const char* symbol, void** found) {
  Library* library = ((Call*)call)->library;
  const Driver* driver = library->device.driver;
  char image_symbol[256];
  snprintf(image_symbol, sizeof image_symbol, "jitops_object_%s", object_name);
  const void* image = library->find(library->handle, image_symbol);
  if (!image)
    return launch_error(call, "no code object '%s', for kernel '%s', is embedded", object_name, symbol);
  if (!driver) {
    *found = library->find(library->handle, symbol);
    return *found ? JITOPS_OK : launch_error(call, "no kernel '%s' in code object '%s'", symbol, object_name);
  }
  pthread_mutex_lock(&library->objects_lock);
  LoadedObject* loaded = load_once((Call*)call, object_name, image);
  *found = loaded ? find_once((Call*)call, object_name, loaded, symbol) : NULL;
  pthread_mutex_unlock(&library->objects_lock);
  return *found ? JITOPS_OK : JITOPS_LAUNCH_ERROR;
}

static int launch_status(JitopsCall* call, const Kernel* kernel, int status) {
  const Driver* driver = ((Call*)call)->library->device.driver;
  return status ? launch_error(call, "kernel '%s': %s", kernel->symbol, driver->explain(status)) : JITOPS_OK;
}

static int launch(JitopsCall* call, void* handle, const JitopsLaunch* launch, void** arguments) {
  const Device* device = &((Call*)call)->library->device;
  Kernel* kernel = handle;
  int status = device->driver->launch(device, &kernel->driver, launch, call->stream, arguments);
  return launch_status(call, kernel, status);
}

static int launch_packed(JitopsCall* call, void* handle, const JitopsLaunch* launch, void* arguments,
                         uint32_t bytes) {
  const Driver* driver = ((Call*)call)->library->device.driver;
  if (!driver || !driver->launch_packed) return launch_error(call, "packed arguments are for HIP alone");
  Kernel* kernel = handle;
  int status = driver->launch_packed(&kernel->driver, launch, call->stream, arguments, bytes);
  return launch_status(call, kernel, status);
}

static int device_attribute(JitopsCall* call, int attribute, int* value) {
  const Device* device = &((Call*)call)->library->device;
  const Driver* driver = device->driver;
  if (!driver || !driver->attribute) return launch_error(call, "device attributes are for HIP alone");
  int status = driver->attribute(device, attribute, value);
  return status ? launch_error(call, "attribute %d: %s", attribute, driver->explain(status)) : JITOPS_OK;
}

static int allocate(JitopsCall* call, const int64_t* shape, int32_t ndim, JitopsDType dtype,
                    const JitopsTensor** tensor) {
  return ((Call*)call)->caller->allocate((Call*)call, shape, ndim, dtype, tensor);
}

static int read_back(JitopsCall* abi, void* to, const void* from, uint64_t bytes) {
  Call* call = (Call*)abi;
  const Driver* driver = call->library->device.driver;
  if (driver) {
    // Or the export would go on with what a refused kernel never wrote.
    const char* pending = call->library->take_error ? call->library->take_error() : NULL;
    if (pending) return launch_error(abi, "%s", pending);
    call->caller->set_waiting(call, 1);
    int status = bytes && !call->on_host ? driver->copy(to, from, bytes, abi->stream) : 0;
    if (!status) status = driver->await_stream(abi->stream);
    call->caller->set_waiting(call, 0);
    if (status) return launch_error(abi, "cannot wait for the stream: %s", driver->explain(status));
  }
  if (bytes && call->on_host) memcpy(to, from, bytes);
  return JITOPS_OK;
}

int library_sees(const Library* library, const void* memory) {
  const Driver* driver = library->device.driver;
  int previous;
  if (driver->enter(&library->device, &previous)) return 0;
  int is_pinned = driver->is_pinned(memory);
  if (previous >= 0) driver->leave(previous);
  return is_pinned;
}

static const JitopsHost host = {find_kernel,    launch,   launch_packed, device_attribute,
                                take_workspace, allocate, read_back};

static int run_on_gpu(const JitopsExport* export, int waits, const JitopsValue* arguments,
                      JitopsValue* result, Call* call) {
  const Library* library = call->library;
  const Device* device = &library->device;
  const Driver* driver = device->driver;
  int previous, failure = driver->enter(device, &previous);
  if (failure)
    return launch_error(&call->abi, "cannot use device %d: %s", device->ordinal, driver->explain(failure));
  if (waits) failure = driver->synchronize();
  int status = failure ? JITOPS_OK : export->invoke(&call->abi, arguments, result);
  // Taken even after a failed check, so that the next call is not blamed for it.
  const char* pending = library->take_error ? library->take_error() : NULL;
  if ((waits || call->blocks) && (failure || (failure = driver->synchronize())) && !pending)
    pending = driver->explain(failure);
  if (call->blocks) release_own_workspace(call);
  if (pending && status == JITOPS_OK) status = launch_error(&call->abi, "%s", pending);
  if (previous >= 0) driver->leave(previous);
  return status;
}

int library_run(Library* library, const JitopsExport* export, void* stream, int waits,
                const JitopsValue* arguments, JitopsValue* result, Call* call) {
  const Device* device = &library->device;
  call->library = library;
  call->blocks = NULL;
  call->abi.host = &host;
  call->abi.culprit = (JitopsCulprit){0};
  call->abi.stream = stream;
  call->abi.device = device->ordinal;
  call->abi.multiprocessors = device->multiprocessors;
  if (device->driver) return run_on_gpu(export, waits, arguments, result, call);
  int status = export->invoke(&call->abi, arguments, result);
  if (call->blocks) release_own_workspace(call);
  return status;
}
