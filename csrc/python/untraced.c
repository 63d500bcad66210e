// Calling Python out of torch.compile's sight. After a graph break it compiles every frame that starts, a
// callback's too, and would make a constant of the stream that it saw first. A wrapper in Python would be
// such a frame itself.
#include "launcher.h"

// Dynamo's function that swaps this thread's frame hook. Null until Dynamo is imported, or on an exception.
static PyObject* hook_setter(void) {
  static PyObject* setter;
  if (setter) return setter;
  PyObject* dynamo = PyDict_GetItem(PyImport_GetModuleDict(), hooks.dynamo_name);
  if (!dynamo || dynamo == Py_None) return NULL;
  PyObject* found = PyImport_ImportModule("torch");
  for (Py_ssize_t i = 0; i < PyTuple_Size(hooks.hook_setter_path) && found; ++i) {
    PyObject* parent = found;
    found = PyObject_GetAttr(parent, PyTuple_GetItem(hooks.hook_setter_path, i));
    Py_DECREF(parent);
  }
  if (!found && PyErr_ExceptionMatches(PyExc_AttributeError)) PyErr_Clear();
  return setter = found;
}

PyObject* call_untraced(PyObject* function, const char* format, ...) {
  PyObject* setter = hook_setter();
  if (!setter && PyErr_Occurred()) return NULL;
  PyObject* hook = setter ? PyObject_CallFunctionObjArgs(setter, Py_None, NULL) : Py_NewRef(Py_None);
  if (!hook) return NULL;
  va_list values;
  va_start(values, format);
  PyObject* arguments = Py_VaBuildValue(format, values);
  va_end(values);
  PyObject* result = arguments ? PyObject_CallObject(function, arguments) : NULL;
  Py_XDECREF(arguments);
  if (hook != Py_None) {
    PyObject *type, *exception, *traceback;
    PyErr_Fetch(&type, &exception, &traceback);
    PyObject* none = PyObject_CallFunctionObjArgs(setter, hook, NULL);
    if (!none) Py_CLEAR(result);
    Py_XDECREF(none);
    if (type) PyErr_Restore(type, exception, traceback);
  }
  Py_DECREF(hook);
  return result;
}
