// The extension module jitops._launcher. jitops/_launcher.pyi describes its functions.
#include <string.h>

#include "launcher.h"

struct Hooks hooks;

static PyObject* configure(PyObject* module, PyObject* arguments) {
  if (!PyArg_ParseTuple(arguments, "OOOOOOOOOOOUO!", &hooks.error, &hooks.launch_error,
                        &hooks.unusable_tensor, &hooks.export_array, &hooks.device_of_managed,
                        &hooks.unpickled_self, &hooks.declined, &hooks.workspace, &hooks.empty,
                        &hooks.hold_pinned, &hooks.pack_dtype, &hooks.dynamo_name, &PyTuple_Type,
                        &hooks.hook_setter_path))
    return NULL;
  Py_INCREF(arguments);  // keeps them all
  Py_RETURN_NONE;
}

static PyObject* open_library(PyObject* module, PyObject* arguments) {
  const char *path, *backend, *problem;
  unsigned long long driver_library;
  int ordinal, synchronous;
  if (!PyArg_ParseTuple(arguments, "ysKip", &path, &backend, &driver_library, &ordinal, &synchronous))
    return NULL;
  if (ordinal < 0 || ordinal >= JITOPS_MAX_DEVICES)
    return PyErr_Format(PyExc_ValueError, "device %d is past the limit of %d devices", ordinal,
                        JITOPS_MAX_DEVICES);
  const Driver* driver = !strcmp(backend, "cuda")  ? &cuda_driver
                         : !strcmp(backend, "hip") ? &hip_driver
                                                   : NULL;
  const char* missing = driver ? driver->attach((void*)(uintptr_t)driver_library) : NULL;
  if (missing) return PyErr_Format(PyExc_OSError, "the GPU driver is too old: it lacks %s", missing);
  Library* library = library_open(path, driver, ordinal, &problem);
  if (!library) return PyErr_Format(PyExc_OSError, "%s", problem);
  library->synchronous = synchronous;
  return PyCapsule_New(library, LIBRARY_CAPSULE, NULL);
}

static PyObject* signatures(PyObject* module, PyObject* capsule) {
  const Library* library = PyCapsule_GetPointer(capsule, LIBRARY_CAPSULE);
  PyObject* found = library ? PyDict_New() : NULL;
  if (!found) return NULL;
  for (const JitopsExport* export = library->exports; export && found; export = export->next) {
    PyObject* signature = PyUnicode_DecodeLatin1(export->signature, strlen(export->signature), NULL);
    if (!signature || PyDict_SetItemString(found, export->name, signature)) Py_CLEAR(found);
    Py_XDECREF(signature);
  }
  return found;
}

static PyMethodDef functions[] = {
    {"configure", configure, METH_VARARGS, NULL},
    {"open_library", open_library, METH_VARARGS, NULL},
    {"signatures", signatures, METH_O, NULL},
    {"make_export", make_export, METH_VARARGS, NULL},
    {"configure_guard", configure_guard, METH_VARARGS, NULL},
    {"is_plain", (PyCFunction)(void (*)(void))is_plain, METH_FASTCALL, NULL},
    {NULL, NULL, 0, NULL},
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "jitops._launcher", NULL, -1, functions};

PyMODINIT_FUNC PyInit__launcher(void) {
  // It does not declare Py_MOD_GIL_NOT_USED, so a free-threaded Python turns the GIL on for it.
  PyObject* module = PyModule_Create(&definition);
  if (module && PyModule_AddIntConstant(module, "MAX_ARGUMENTS", JITOPS_MAX_ARGUMENTS)) Py_CLEAR(module);
  return module;
}
