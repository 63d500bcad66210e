// Decides whether a call of an op may skip torch's dispatcher.
#include "launcher.h"

static struct {
  PyObject* tensor_type;
  PyObject* parameter_type;
  PyObject* probes;  // each says whether some mode, trace or transform is active
  PyObject* is_grad_enabled;
  PyObject* forward_ad;  // the globals of torch.autograd.forward_ad
  PyObject* dual_level_name;
  PyObject* requires_grad_name;
} torch;

PyObject* configure_guard(PyObject* module, PyObject* arguments) {
  if (!PyArg_ParseTuple(arguments, "OOO!OO!U", &torch.tensor_type, &torch.parameter_type, &PyTuple_Type,
                        &torch.probes, &torch.is_grad_enabled, &PyDict_Type, &torch.forward_ad,
                        &torch.dual_level_name))
    return NULL;
  Py_INCREF(arguments);  // keeps them all
  if (!(torch.requires_grad_name = PyUnicode_InternFromString("requires_grad"))) return NULL;
  Py_RETURN_NONE;
}

// Returns 1 if it does, 0 if not, or -1 with an exception set.
static int needs_dispatcher(PyObject* const* tensors, Py_ssize_t count, Py_ssize_t required, int for_grad) {
  int needed = 0;
  for (Py_ssize_t i = 0, probes = PyTuple_Size(torch.probes); i < probes && !needed; ++i)
    needed = take_truth(PyObject_CallNoArgs(PyTuple_GetItem(torch.probes, i)));
  if (needed) return needed;
  PyObject* dual_level = PyDict_GetItem(torch.forward_ad, torch.dual_level_name);
  if (!dual_level || PyLong_AsLong(dual_level) >= 0) return 1;
  int recording = for_grad ? take_truth(PyObject_CallNoArgs(torch.is_grad_enabled)) : 0;
  if (recording < 0) return -1;
  for (Py_ssize_t i = 0; i < count && !needed; ++i) {
    PyObject *tensor = tensors[i], *type = (PyObject*)Py_TYPE(tensor);
    if (tensor == Py_None && i >= required) continue;
    if (type != torch.tensor_type && type != torch.parameter_type) return 1;
    if (recording) needed = take_truth(PyObject_GetAttr(tensor, torch.requires_grad_name));
  }
  return needed;
}

static PyObject* skips_dispatcher(PyObject* const* arguments, Py_ssize_t count, int for_grad) {
  int needed =
      count ? needs_dispatcher(arguments + 1, count - 1, PyLong_AsSsize_t(arguments[0]), for_grad) : 1;
  return needed < 0 ? NULL : PyBool_FromLong(!needed);
}

PyObject* is_plain(PyObject* module, PyObject* const* arguments, Py_ssize_t count) {
  return skips_dispatcher(arguments, count, 1);
}

PyObject* is_plain_but_for_grad(PyObject* module, PyObject* const* arguments, Py_ssize_t count) {
  return skips_dispatcher(arguments, count, 0);
}
