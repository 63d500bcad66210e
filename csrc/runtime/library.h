// An op library on one device: running its exports and loading its code objects. Knows nothing of Python.
#pragma once

#include <pthread.h>

#include "driver.h"

typedef struct LoadedObject LoadedObject;

// Never freed: a launched kernel or a captured graph may use its code at any later time.
typedef struct {
  void* handle;
  const JitopsExport* exports;
  const char* (*take_error)(void);
  Device device;
  int synchronous;  // every call waits for the device
  pthread_mutex_t objects_lock;
  LoadedObject* objects;
} Library;

typedef struct {
  JitopsCall abi;  // first, so that a JitopsCall* leads back here
  Library* library;
} Call;

// `driver` is null for the host. On failure, returns null and sets `problem`.
Library* library_open(const char* path, const Driver* driver, int ordinal, const char** problem);

// Runs an export with the library's device current. Returns a JITOPS status.
// If it `waits`, all of the device's work ends before the export starts, and again before this returns.
int library_run(Library* library, const JitopsExport* export, void* stream, int waits,
                const JitopsValue* arguments, JitopsValue* result, Call* call);
