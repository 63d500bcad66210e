// The least that a C extension can do to call bare.cu with two torch tensors. It checks nothing of them.
#include <ATen/dlpack.h>
#include <Python.h>

extern "C" int scale(void* out, const void* x, float factor, int64_t count, void* stream);

static PyObject* call(PyObject*, PyObject* const* arguments, Py_ssize_t) {
  static auto* api = static_cast<DLPackExchangeAPI*>(PyCapsule_GetPointer(
      PyObject_GetAttrString(arguments[0], "__dlpack_c_exchange_api__"), "dlpack_exchange_api"));
  DLTensor out, x;
  void* stream;
  if (api->dltensor_from_py_object_no_sync(arguments[0], &out) ||
      api->dltensor_from_py_object_no_sync(arguments[1], &x) ||
      api->current_work_stream(x.device.device_type, x.device.device_id, &stream))
    return nullptr;
  if (scale(out.data, x.data, PyFloat_AsDouble(arguments[2]), x.shape[0], stream))
    return PyErr_Format(PyExc_RuntimeError, "the launch failed");
  Py_RETURN_NONE;
}

static PyMethodDef methods[] = {{"scale", reinterpret_cast<PyCFunction>(call), METH_FASTCALL}, {}};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "bare_launcher", nullptr, -1, methods};

PyMODINIT_FUNC PyInit_bare_launcher() { return PyModule_Create(&definition); }
