// What the Python-facing parts of the launcher share.
#pragma once

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "../runtime/library.h"
#include "dlpack.h"

#define LIBRARY_CAPSULE "jitops.library"

// These keep rare work out of the functions that every call runs.
#define COLD __attribute__((cold, noinline))
#define NOINLINE __attribute__((noinline))
#define INLINE __attribute__((always_inline)) inline

// Set once, by configure().
extern struct Hooks {
  PyObject* error;              // jitops.Error
  PyObject* launch_error;       // jitops.LaunchError
  PyObject* unusable_tensor;    // the ValueError for an array that gives no usable view
  PyObject* export_array;       // jitops.loader.arrays.export, for types without the exchange API
  PyObject* device_of_managed;  // jitops.devices.of_managed_memory
  PyObject* unpickled_self;     // what an export's __self__ is pickled as
  PyObject* declined;           // the ValueError of an export that leaves a call to another library
  PyObject* workspace;          // jitops.loader.allocators.workspace
  PyObject* empty;              // jitops.loader.allocators.empty
  PyObject* hold_pinned;        // jitops.loader.allocators.hold_pinned
  PyObject* pack_dtype;         // jitops.loader.element_types.pack
  PyObject* dynamo_name;        // these two are described in jitops/base/torch_private.py
  PyObject* hook_setter_path;
} hooks;

enum { MAX_FILLED_STRIDES = 8 };

typedef struct {
  JitopsTensor view;
  PyObject* object;  // borrowed
  const DlpackExchange* exchange;
  PyObject* owner;        // keeps the view of a plain __dlpack__ array alive; else null
  void* stream;           // the stream of such an array
  int stream_is_unknown;  // and `stream` is the default one
  int flags;              // DLPack's
  int is_torchs;
  int64_t strides[MAX_FILLED_STRIDES];  // for producers that give none for compact arrays
} Array;

// arrays.c. Fills in an array from its `object`. Returns 1, or 0 if that is no array, or -1 with an exception
// set. Only after a 1 may it have an owner.
int view_array(Array* array);

// untraced.c. As PyObject_CallFunction, with a format in parentheses.
PyObject* call_untraced(PyObject* function, const char* format, ...);

// export.c
PyObject* make_export(PyObject* module, PyObject* arguments);

// guard.c
PyObject* configure_guard(PyObject* module, PyObject* arguments);
PyObject* is_plain(PyObject* module, PyObject* const* arguments, Py_ssize_t count);

static inline int is_empty(const JitopsTensor* view) {
  int empty = 0;
  for (int i = 0; i < view->ndim; ++i) empty |= view->shape[i] == 0;
  return empty;
}

// Takes the reference that a call returned. Gives its truth, or -1 with an exception set.
static inline int take_truth(PyObject* answer) {
  if (!answer) return -1;
  int truth = answer == Py_False ? 0 : PyObject_IsTrue(answer);
  Py_DECREF(answer);
  return truth;
}

// `method` is an unbound method of the object's type. Returns as take_truth does.
static inline int ask(PyObject* method, PyObject* object) {
  return take_truth(PyObject_CallFunctionObjArgs(method, object, NULL));
}
