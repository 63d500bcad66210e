// An op library on one device: running its exports and loading its code objects. Knows nothing of Python.
#pragma once

#include <pthread.h>

#include "driver.h"

typedef struct LoadedObject LoadedObject;

// As dlsym.
typedef void* (*FindSymbol)(void* handle, const char* name);

// Never freed: a launched kernel or a captured graph may use its code at any later time.
typedef struct {
  void* handle;
  FindSymbol find;
  const JitopsExport* exports;
  const JitopsNames* names;
  const char* (*take_error)(void);
  Device device;
  int synchronous;  // every call waits for the device
  pthread_mutex_t objects_lock;
  LoadedObject* objects;
} Library;

typedef struct Call Call;
typedef struct Block Block;

// What the program that calls an export does for it. An int is a JITOPS status.
typedef struct {
  // As JitopsHost's. If it leaves `memory` null, the runtime allocates, and the call waits for the device.
  int (*workspace)(Call* call, size_t bytes, void** memory);
  // As JitopsHost's.
  int (*allocate)(Call* call, const int64_t* shape, int ndim, JitopsDType dtype, const JitopsTensor** tensor);
  // Told before and after the call blocks on its stream.
  void (*set_waiting)(Call* call, int is_waiting);
} Caller;

struct Call {
  JitopsCall abi;  // first, so that a JitopsCall* leads back here
  // The caller sets these two before library_run.
  const Caller* caller;
  int on_host;  // the tensors are in the host's memory, as they are for an emulated GPU too
  Library* library;
  Block* blocks;  // the workspace that the runtime allocated itself
};

// `driver` is null for the host. On failure, returns null and sets `problem`.
Library* library_open(const char* path, const Driver* driver, int ordinal, const char** problem);
// The same for code that is in the process already, on a device that is open.
Library* library_adopt(void* handle, FindSymbol find, const Device* device, const char** problem);

// Runs an export with the library's device current. Returns a JITOPS status.
// If it `waits`, all of the device's work ends before the export starts, and again before this returns.
int library_run(Library* library, const JitopsExport* export, void* stream, int waits,
                const JitopsValue* arguments, JitopsValue* result, Call* call);

// Whether the library's GPU can use this memory of the host's.
int library_sees(const Library* library, const void* memory);

// Writes the call's message, and returns `status`.
__attribute__((format(printf, 3, 4))) int call_fails(JitopsCall* call, int status, const char* format, ...);

// workspace.c
int take_workspace(JitopsCall* call, uint64_t bytes, void** memory);
void release_own_workspace(Call* call);
