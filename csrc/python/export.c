// A module's export as a Python function: it picks the library for the arguments' device, runs the export and
// returns its result.
#include "export.h"

#include <string.h>

static int add_binding(Export* export, Binding found) {
  found.native = found.library->exports;
  while (found.native && strcmp(found.native->name, export->method.ml_name))
    found.native = found.native->next;
  if (!found.native) return PyErr_Format(hooks.error, "cannot bind %U", export->label), -1;
  found.parameter_count = strlen(found.native->signature) - 1;
  if (read_parameters(export, &found)) return -1;
  Binding* binding = PyMem_Malloc(sizeof *binding);
  if (!binding) return Py_DECREF(found.defaults), PyErr_NoMemory(), -1;
  Py_INCREF(found.arch), Py_INCREF(found.current_stream);
  found.next = export->bindings;
  *binding = found;
  export->bindings = binding;
  return 0;
}

COLD static int bind(Export* export, int32_t device_type, int32_t device_id) {
  PyObject *resolved = call_untraced(export->resolve, "(ii)", device_type, device_id), *capsule;
  Binding found = {device_type, device_id};
  if (resolved && PyArg_ParseTuple(resolved, "OUO", &capsule, &found.arch, &found.current_stream))
    found.library = PyCapsule_GetPointer(capsule, LIBRARY_CAPSULE);
  int failed = !found.library || add_binding(export, found);
  Py_XDECREF(resolved);
  return failed;
}

static const Binding* view_and_bind(Export* export, Arguments* arguments, PyObject* const* objects) {
  for (;;) {
    if (view_arguments(arguments, objects)) return NULL;
    int32_t type = arguments->first ? arguments->first->view.device_type : DLPACK_CPU;
    int32_t id = arguments->first ? arguments->first->view.device_id : 0;
    for (const Binding* binding = export->bindings; binding; binding = binding->next)
      if (binding->device_type == type && binding->device_id == id) return binding;
    // Views are not kept over a build, during which other threads run.
    release_arguments(arguments);
    if (bind(export, type, id)) return NULL;
  }
}

static PyObject* to_python(const PythonCall* call, char kind, JitopsValue result) {
  switch (kind) {
    case JITOPS_KIND_NONE:
      return Py_NewRef(Py_None);
    case JITOPS_KIND_BOOL:
      return PyBool_FromLong(result.integer);
    case JITOPS_KIND_INT:
      return PyLong_FromLongLong(result.integer);
    case JITOPS_KIND_FLOAT:
      return PyFloat_FromDouble(result.real);
    default:
      return allocated_object(call, result.tensor);
  }
}

static PyObject* run(const Binding* binding, Arguments* arguments) {
  JitopsValue values[JITOPS_MAX_ARGUMENTS], result;
  if (convert_arguments(binding, arguments, values)) return NULL;
  void* stream = NULL;
  int waits = binding->library->synchronous, on_host = binding->device_type == DLPACK_CPU;
  if (!on_host && place_on_gpu(binding, arguments, &stream, &waits)) return NULL;

  PythonCall call;
  call.base.caller = &python_caller;
  call.base.on_host = on_host;
  call.arguments = arguments;
  call.has_loans = 0;
  // A launch is too short to be worth handing over the GIL, as the host's own work is not.
  int launches_only = binding->library->device.driver && !waits;
  call.thread = launches_only ? NULL : PyEval_SaveThread();
  int status = library_run(binding->library, binding->native, stream, waits, values, &result, &call.base);
  if (call.thread) PyEval_RestoreThread(call.thread);

  PyObject* returned = status ? raise_failure(binding, &call, status)
                              : to_python(&call, binding->native->signature[0], result);
  if (call.has_loans) return_loans(&call);
  if (arguments->has_host_arrays && returned && hold_pinned(arguments)) Py_CLEAR(returned);
  return returned;
}

static PyObject* call_export(PyObject* self, PyObject* const* objects, Py_ssize_t positional,
                             PyObject* keywords) {
  Export* export = (Export*)self;
  Arguments arguments;  // large, so left uninitialised
  arguments.export = export;
  arguments.positional = positional;
  arguments.keywords = keywords;
  arguments.passed = positional + (keywords ? PyTuple_Size(keywords) : 0);
  if (arguments.passed > JITOPS_MAX_ARGUMENTS)
    return PyErr_Format(PyExc_TypeError, "%U: an export takes at most %d arguments", export->label,
                        JITOPS_MAX_ARGUMENTS);
  const Binding* binding = view_and_bind(export, &arguments, objects);
  PyObject* result = binding ? run(binding, &arguments) : NULL;
  if (arguments.has_owners) release_arguments(&arguments);
  return result;
}

static void destroy_export(PyObject* self) {
  Export* export = (Export*)self;
  while (export->bindings) {
    Binding* binding = export->bindings;
    export->bindings = binding->next;
    Py_DECREF(binding->arch), Py_DECREF(binding->current_stream), Py_DECREF(binding->defaults);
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
  export->method =
      (PyMethodDef){utf8_name, (PyCFunction)(void (*)(void))call_export, METH_FASTCALL | METH_KEYWORDS, NULL};
  export->label = Py_NewRef(label);
  export->name = Py_NewRef(name);
  export->parameter_names = Py_NewRef(names);
  export->resolve = Py_NewRef(resolve);
  export->again = Py_NewRef(again);
  PyObject* function = PyCFunction_NewEx(&export->method, &export->base, NULL);
  Py_DECREF(&export->base);
  return function;
}
