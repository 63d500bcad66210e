// What the parts of an export's call share. Functions that return int give 0, or -1 with an exception set.
#pragma once

#include "launcher.h"

#define DTYPE_CAPSULE "jitops.dtype"  // a default's JitopsDType

// An export's library on one device.
typedef struct Binding {
  int32_t device_type, device_id;
  Library* library;
  const JitopsExport* native;
  Py_ssize_t parameter_count;
  PyObject* defaults;  // a dict by position
  PyObject* arch;
  PyObject* current_stream;  // overrides the stream that torch's exchange API gives, or None
  struct Binding* next;
} Binding;

// The __self__ of an export's function.
typedef struct {
  PyObject base;
  PyMethodDef method;
  PyObject* label;  // module.export, for messages
  PyObject* name;
  PyObject* parameter_names;  // a tuple, empty if unknown
  PyObject* resolve;          // (device type, index) -> (library, arch, current_stream)
  PyObject* again;            // a picklable (callable, arguments) that gives the export again, or None
  Binding* bindings;
} Export;

// An argument, or an item of one that is a list.
typedef struct Argument {
  Array array;  // first, so that a view leads back here. Every form has its `object`.
  enum { OTHER, ARRAY, LIST } form;
  struct Argument* items;  // a list's. Their JitopsValues follow them, and array.owner keeps their objects.
  JitopsSpan span;         // the size is that of `items`, or of a text
  JitopsValue given;
} Argument;

// The library, and so the signature, depends on the arrays' device. So arguments are viewed first, in the
// order of the call, and only then matched with parameters.
typedef struct {
  const Export* export;
  Py_ssize_t positional;
  PyObject* keywords;                           // a tuple, or null
  Py_ssize_t passed;                            // by position or keyword
  Py_ssize_t count;                             // of `all` that are viewed so far; the defaults come last
  const Array* first;                           // the first on a GPU, or else the first at all
  char has_owners;                              // release_arguments has work to do
  char has_host_arrays;                         // beside those on a GPU
  char has_two_sources;                         // not all arrays came through the exchange API of `first`
  Argument* by_position[JITOPS_MAX_ARGUMENTS];  // only in a call with keywords or defaults
  Argument all[JITOPS_MAX_ARGUMENTS];
} Arguments;

typedef struct Allocated Allocated;
enum { MAX_HELD = 8 };

typedef struct {
  Call base;  // first, so that a Call* leads back here
  const Arguments* arguments;
  PyThreadState* thread;  // null if the call holds the GIL
  PyThreadState* waiting_thread;
  int has_loans;         // the fields below mean nothing until the export asks for memory
  PyObject* error;       // what a JITOPS_CALLER_ERROR stands for
  PyObject* kept;        // a list of the workspaces that Python allocated, or null
  Allocated* allocated;  // the tensors of jitops::new_tensor
  int held_count;
  DlpackManaged* held[MAX_HELD];  // the workspaces that the exchange API allocated
} PythonCall;

// arguments.c
int view_arguments(Arguments* arguments, PyObject* const* objects);
Argument* add_default(Arguments* arguments, PyObject* object);  // null with an exception set
void release_arguments(Arguments* arguments);
typedef struct {
  Py_ssize_t index, item;
} Cursor;
// Each array in turn, those in lists too, and then null. The cursor starts as {0}.
const Argument* next_array(const Arguments* arguments, Cursor* cursor);

// parameters.c
int read_parameters(Export* export, Binding* binding);
int match_parameters(const Binding* binding, Arguments* arguments);

// convert.c
int convert_arguments(const Binding* binding, Arguments* arguments, JitopsValue* values);

// placement.c
int place_on_gpu(const Binding* binding, const Arguments* arguments, void** stream, int* waits);
int hold_pinned(const Arguments* arguments);

// caller.c
extern const Caller python_caller;
PyObject* allocated_object(const PythonCall* call, const JitopsTensor* view);
void return_loans(PythonCall* call);

// errors.c. All but the first raise.
PyObject* name_of(const Arguments* arguments, const Argument* argument);
COLD int argument_error(const Arguments* arguments, const Argument* argument, PyObject* exception,
                        const char* format, ...);
COLD int blame_argument(const Arguments* arguments, const Argument* argument, PyObject* exception);
COLD int wrong_device(const Arguments* arguments, const Argument* argument, const Array* before,
                      PyObject* hint);
COLD PyObject* raise_failure(const Binding* binding, const PythonCall* call, int status);

// The kind of a list's items, or 0 if this is not a list's kind.
static inline char item_kind(int kind) {
  return kind == JITOPS_KIND_INTS          ? JITOPS_KIND_INT
         : kind == JITOPS_KIND_FLOATS      ? JITOPS_KIND_FLOAT
         : kind == JITOPS_KIND_TENSORS     ? JITOPS_KIND_TENSOR
         : kind == JITOPS_KIND_MUT_TENSORS ? JITOPS_KIND_MUT_TENSOR
                                           : 0;
}
