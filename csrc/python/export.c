// A module's export as a Python function: it converts the arguments, picks the library for their device and
// turns the outcome into a result or an exception.
#include <string.h>

#include "launcher.h"

typedef struct Binding {
  int32_t device_type, device_id;
  Library* library;
  const JitopsExport* native;
  Py_ssize_t parameter_count;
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

typedef struct {
  Py_ssize_t count;
  PyObject* const* objects;
  char is_array[JITOPS_MAX_ARGUMENTS];
  Array arrays[JITOPS_MAX_ARGUMENTS];
  Py_ssize_t viewed;  // how many of `arrays` may hold a reference
  const Array* first;
} Arguments;

static int argument_error(const Export* export, Py_ssize_t index, PyObject* exception, const char* format,
                          ...) {
  va_list values;
  va_start(values, format);
  PyObject* problem = PyUnicode_FromFormatV(format, values);
  va_end(values);
  if (!problem) return -1;
  if (index < PyTuple_Size(export->parameter_names))
    PyErr_Format(exception, "%U: %S %U", export->label, PyTuple_GetItem(export->parameter_names, index),
                 problem);
  else
    PyErr_Format(exception, "%U: argument %zd %U", export->label, index + 1, problem);
  Py_DECREF(problem);
  return -1;
}

// Restates the pending exception, a producer's or Python's, with the argument that it concerns.
static int blame_argument(const Export* export, Py_ssize_t index, PyObject* exception) {
  if (!PyErr_ExceptionMatches(PyExc_Exception)) return -1;
  PyObject *type, *cause, *traceback;
  PyErr_Fetch(&type, &cause, &traceback);
  PyErr_NormalizeException(&type, &cause, &traceback);
  // torch appends a C++ backtrace.
  PyObject* text = PyObject_Str(cause);
  PyObject* lines = text ? PyObject_CallMethod(text, "partition", "s", "\n") : NULL;
  if (lines) argument_error(export, index, exception, "cannot be used: %S", PyTuple_GetItem(lines, 0));
  Py_XDECREF(lines), Py_XDECREF(text), Py_XDECREF(type), Py_XDECREF(cause), Py_XDECREF(traceback);
  return -1;
}

static int wrong_type(const Export* export, Py_ssize_t index, PyObject* object, const char* expected) {
  return argument_error(export, index, PyExc_TypeError, "must be %s, not %R", expected, Py_TYPE(object));
}

static const char* device_name(const JitopsTensor* view) {
  int32_t type = view->device_type;
  return type == DLPACK_CPU ? "cpu" : type == DLPACK_CUDA || type == DLPACK_ROCM ? "cuda" : "another device";
}

static int view_arrays(const Export* export, Arguments* arguments) {
  for (Py_ssize_t i = 0; i < arguments->count; ++i) {
    PyObject* object = arguments->objects[i];
    Array* array = &arguments->arrays[i];
    array->owner = NULL;
    arguments->viewed = i + 1;
    int scalar =
        object == Py_None || PyFloat_CheckExact(object) || PyLong_CheckExact(object) || PyBool_Check(object);
    int found = scalar ? 0 : array_from_object(object, array);
    if (found < 0) return blame_argument(export, i, hooks.unusable_tensor);
    arguments->is_array[i] = found;
    if (!found) continue;
    if (!arguments->first) arguments->first = array;
    const JitopsTensor *first = &arguments->first->view, *view = &array->view;
    if (view->device_type != first->device_type || view->device_id != first->device_id)
      return argument_error(export, i, PyExc_ValueError,
                            "is on %s:%d, but the tensors before it are on %s:%d", device_name(view),
                            view->device_id, device_name(first), first->device_id);
  }
  return 0;
}

static void release_arrays(Arguments* arguments) {
  for (Py_ssize_t i = 0; i < arguments->viewed; ++i) Py_XDECREF(arguments->arrays[i].owner);
  arguments->viewed = 0;
  arguments->first = NULL;
}

static int bind(Export* export, int32_t device_type, int32_t device_id) {
  PyObject* resolved = call_untraced(export->resolve, "(ii)", device_type, device_id);
  PyObject *capsule, *arch, *current_stream;
  Library* library = NULL;
  if (resolved && PyArg_ParseTuple(resolved, "OUO", &capsule, &arch, &current_stream))
    library = PyCapsule_GetPointer(capsule, LIBRARY_CAPSULE);
  if (library) {
    const JitopsExport* native = library->exports;
    while (native && strcmp(native->name, export->method.ml_name)) native = native->next;
    Binding* binding = native ? PyMem_Malloc(sizeof *binding) : NULL;
    if (binding) {
      *binding = (Binding){device_type,
                           device_id,
                           library,
                           native,
                           strlen(native->signature) - 1,
                           Py_NewRef(arch),
                           Py_NewRef(current_stream),
                           export->bindings};
      export->bindings = binding;
    } else {
      PyErr_Format(hooks.error, "cannot bind %U", export->label);
    }
  }
  Py_XDECREF(resolved);
  return PyErr_Occurred() ? -1 : 0;
}

static const Binding* view_and_bind(Export* export, Arguments* arguments) {
  for (;;) {
    if (view_arrays(export, arguments)) return NULL;
    int32_t type = arguments->first ? arguments->first->view.device_type : DLPACK_CPU;
    int32_t id = arguments->first ? arguments->first->view.device_id : 0;
    for (const Binding* binding = export->bindings; binding; binding = binding->next)
      if (binding->device_type == type && binding->device_id == id) return binding;
    // Views are not kept over a build, during which other threads run.
    release_arrays(arguments);
    if (bind(export, type, id)) return NULL;
  }
}

static int convert_tensor(const Export* export, const Arguments* arguments, Py_ssize_t i, char kind,
                          JitopsValue* value) {
  int optional = kind == JITOPS_KIND_OPTIONAL_TENSOR || kind == JITOPS_KIND_OPTIONAL_MUT_TENSOR;
  int written = kind == JITOPS_KIND_MUT_TENSOR || kind == JITOPS_KIND_OPTIONAL_MUT_TENSOR;
  value->tensor = NULL;
  if (optional && arguments->objects[i] == Py_None) return 0;
  if (!arguments->is_array[i])
    return wrong_type(export, i, arguments->objects[i], optional ? "a tensor or None" : "a tensor");
  if (written && arguments->arrays[i].flags & (DLPACK_READ_ONLY | DLPACK_IS_COPIED))
    return argument_error(
        export, i, PyExc_ValueError, "is %s, and the op writes it: %R",
        arguments->arrays[i].flags & DLPACK_READ_ONLY ? "read-only" : "handed over as a copy",
        Py_TYPE(arguments->objects[i]));
  value->tensor = &arguments->arrays[i].view;
  return 0;
}

static int convert(const Export* export, const Arguments* arguments, Py_ssize_t i, char kind,
                   JitopsValue* value) {
  PyObject* object = arguments->objects[i];
  const char* expected;
  // A tensor is never a scalar here: reading it would wait for the GPU.
  int scalar = !arguments->is_array[i];
  switch (kind) {
    case JITOPS_KIND_BOOL:
      expected = "a bool";
      if (scalar) value->integer = PyLong_AsLongLong(object);
      scalar = scalar && (value->integer == 0 || value->integer == 1);
      break;
    case JITOPS_KIND_INT:
      expected = "an int";
      if (scalar && (value->integer = PyLong_AsLongLong(object)) != -1) return 0;
      break;
    case JITOPS_KIND_FLOAT:
      expected = "a float";
      if (scalar && (value->real = PyFloat_AsDouble(object)) != -1) return 0;
      break;
    default:
      return convert_tensor(export, arguments, i, kind, value);
  }
  if (!PyErr_Occurred()) return scalar ? 0 : wrong_type(export, i, object, expected);
  if (!PyErr_ExceptionMatches(PyExc_TypeError)) return blame_argument(export, i, PyExc_ValueError);
  PyErr_Clear();
  return wrong_type(export, i, object, expected);
}

static int stream_of(const Binding* binding, const Array* array, void** stream) {
  if (!array->exchange) return *stream = array->stream, 0;
  if (binding->current_stream == Py_None || !array->is_torchs)
    return array->exchange->current_stream(binding->device_type, binding->device_id, stream);
  PyObject* address = call_untraced(binding->current_stream, "(i)", binding->device_id);
  if (!address) return -1;
  *stream = PyLong_AsVoidPtr(address);
  Py_DECREF(address);
  return PyErr_Occurred() ? -1 : 0;
}

// Sets `waits` if an array's library cannot know of the op's work: it would read or free the array under it.
static int choose_stream(const Export* export, const Binding* binding, const Arguments* arguments,
                         void** stream, int* waits) {
  *stream = NULL;
  if (binding->device_type == DLPACK_CPU) return 0;
  if (stream_of(binding, arguments->first, stream)) return -1;
  for (Py_ssize_t i = 0; i < arguments->count; ++i) {
    const Array* array = &arguments->arrays[i];
    if (!arguments->is_array[i] || (array->exchange && array->exchange == arguments->first->exchange))
      continue;
    if (!array->exchange && array->stream_is_unknown) *waits = 1;
    void* other;
    if (stream_of(binding, array, &other)) return -1;
    if (other != *stream)
      return argument_error(export, i, PyExc_ValueError, "belongs to a library whose current stream differs");
  }
  return 0;
}

static void raise_failure(const Export* export, const Binding* binding, const PythonCall* call, int status) {
  const char* message = call->base.abi.message;
  PyObject* exception = status == JITOPS_VALUE_ERROR    ? PyExc_ValueError
                        : status == JITOPS_TYPE_ERROR   ? PyExc_TypeError
                        : status == JITOPS_MEMORY_ERROR ? PyExc_MemoryError
                        : status == JITOPS_DECLINED     ? hooks.declined
                                                        : hooks.error;
  if (status == JITOPS_CALLER_ERROR && call->error)
    PyErr_SetObject((PyObject*)Py_TYPE(call->error), call->error);
  else if (status == JITOPS_LAUNCH_ERROR)
    PyErr_Format(hooks.launch_error, "%U on %U: %s", export->label, binding->arch, message);
  else
    PyErr_Format(exception, "%U: %s", export->label, message);
}

static PyObject* run(const Export* export, const Binding* binding, const Arguments* arguments) {
  const char* signature = binding->native->signature;
  if (arguments->count != binding->parameter_count)
    return PyErr_Format(PyExc_TypeError, "%U takes %zd arguments, not %zd", export->label,
                        binding->parameter_count, arguments->count);
  JitopsValue values[JITOPS_MAX_ARGUMENTS], result;
  for (Py_ssize_t i = 0; i < arguments->count; ++i)
    if (convert(export, arguments, i, signature[i + 1], &values[i])) return NULL;
  void* stream;
  int waits = binding->library->synchronous;
  if (choose_stream(export, binding, arguments, &stream, &waits)) return NULL;

  PythonCall call;
  call.base.caller = &python_caller;
  call.base.on_host = binding->device_type == DLPACK_CPU;
  call.like = arguments->first;
  call.error = call.kept = NULL;
  call.held_count = 0;
  // A launch is too short to be worth handing over the GIL, as the host's own work is not.
  int launches_only = binding->library->device.driver && !waits;
  call.thread = launches_only ? NULL : PyEval_SaveThread();
  int status = library_run(binding->library, binding->native, stream, waits, values, &result, &call.base);
  if (call.thread) PyEval_RestoreThread(call.thread);
  if (status != JITOPS_OK) raise_failure(export, binding, &call, status);
  if (call.held_count || call.kept || call.error) release_borrowed(&call);
  if (status != JITOPS_OK) return NULL;
  switch (signature[0]) {
    case JITOPS_KIND_BOOL:
      return PyBool_FromLong(result.integer);
    case JITOPS_KIND_INT:
      return PyLong_FromLongLong(result.integer);
    case JITOPS_KIND_FLOAT:
      return PyFloat_FromDouble(result.real);
    default:
      return Py_NewRef(Py_None);
  }
}

static PyObject* call_export(PyObject* self, PyObject* const* objects, Py_ssize_t count) {
  Export* export = (Export*)self;
  if (count > JITOPS_MAX_ARGUMENTS)
    return PyErr_Format(PyExc_TypeError, "%U: an export takes at most %d arguments", export->label,
                        JITOPS_MAX_ARGUMENTS);
  Arguments arguments;  // large, so left uninitialised
  arguments.count = count;
  arguments.objects = objects;
  arguments.viewed = 0;
  arguments.first = NULL;
  const Binding* binding = view_and_bind(export, &arguments);
  PyObject* result = binding ? run(export, binding, &arguments) : NULL;
  release_arrays(&arguments);
  return result;
}

static void destroy_export(PyObject* self) {
  Export* export = (Export*)self;
  while (export->bindings) {
    Binding* binding = export->bindings;
    export->bindings = binding->next;
    Py_DECREF(binding->arch), Py_DECREF(binding->current_stream);
    PyMem_Free(binding);
  }
  Py_DECREF(export->label), Py_DECREF(export->name), Py_DECREF(export->parameter_names);
  Py_DECREF(export->resolve), Py_DECREF(export->again);
  PyObject* type = (PyObject*)Py_TYPE(self);
  PyObject_Free(self);
  Py_DECREF(type);
}

static PyObject* reduce_export(PyObject* self, PyObject* unused) {
  const Export* export = (Export*)self;
  if (export->again == Py_None) return PyErr_Format(PyExc_TypeError, "cannot pickle %U", export->label);
  return PyTuple_Pack(2, hooks.unpickled_self, export->again);
}

static PyTypeObject* export_type(void) {
  static PyMethodDef methods[] = {{"__reduce__", reduce_export, METH_NOARGS, NULL}, {NULL, NULL, 0, NULL}};
  static PyType_Slot slots[] = {{Py_tp_dealloc, destroy_export}, {Py_tp_methods, methods}, {0, NULL}};
  static PyType_Spec spec = {"jitops._launcher.Export", sizeof(Export), 0,
                             Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION, slots};
  static PyObject* type;
  if (!type) type = PyType_FromSpec(&spec);
  return (PyTypeObject*)type;
}

PyObject* make_export(PyObject* module, PyObject* arguments) {
  PyObject *label, *name, *names, *resolve, *again = Py_None;
  if (!PyArg_ParseTuple(arguments, "UUO!O|O", &label, &name, &PyTuple_Type, &names, &resolve, &again))
    return NULL;
  const char* utf8_name = PyUnicode_AsUTF8AndSize(name, NULL);
  PyTypeObject* type = utf8_name ? export_type() : NULL;
  Export* export = type ? (Export*)PyType_GenericAlloc(type, 0) : NULL;
  if (!export) return NULL;
  // A built-in function is the callable that the interpreter reaches fastest.
  export->method = (PyMethodDef){utf8_name, (PyCFunction)(void (*)(void))call_export, METH_FASTCALL, NULL};
  export->label = Py_NewRef(label);
  export->name = Py_NewRef(name);
  export->parameter_names = Py_NewRef(names);
  export->resolve = Py_NewRef(resolve);
  export->again = Py_NewRef(again);
  PyObject* function = PyCFunction_NewEx(&export->method, &export->base, NULL);
  Py_DECREF(&export->base);
  return function;
}
