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

// Returns 1 if it does, 0 if not, or -1 with an exception set. Gradients are left out of it.
static int needs_dispatcher(PyObject* const* tensors, Py_ssize_t count, Py_ssize_t required) {
  int needed = 0;
  for (Py_ssize_t i = 0, probes = PyTuple_Size(torch.probes); i < probes && !needed; ++i)
    needed = take_truth(PyObject_CallNoArgs(PyTuple_GetItem(torch.probes, i)));
  if (needed) return needed;
  PyObject* dual_level = PyDict_GetItem(torch.forward_ad, torch.dual_level_name);
  if (!dual_level || PyLong_AsLong(dual_level) >= 0) return 1;
  for (Py_ssize_t i = 0; i < count; ++i) {
    PyObject *tensor = tensors[i], *type = (PyObject*)Py_TYPE(tensor);
    if (tensor == Py_None && i >= required) continue;
    if (type != torch.tensor_type && type != torch.parameter_type) return 1;
  }
  return 0;
}

// Returns 1 if it does, 0 if not, or -1 with an exception set.
static int records_gradient(PyObject* const* tensors, Py_ssize_t count) {
  int is_enabled = take_truth(PyObject_CallNoArgs(torch.is_grad_enabled)), records = 0;
  if (is_enabled <= 0) return is_enabled;
  for (Py_ssize_t i = 0; i < count && !records; ++i)
    if (tensors[i] != Py_None) records = take_truth(PyObject_GetAttr(tensors[i], torch.requires_grad_name));
  return records;
}

// Takes the number of tensors that may not be None, then the tensors. Returns True if the call may skip the
// dispatcher, None if it could but for a gradient to record, and else False.
PyObject* is_plain(PyObject* module, PyObject* const* arguments, Py_ssize_t count) {
  int needed = count ? needs_dispatcher(arguments + 1, count - 1, PyLong_AsSsize_t(arguments[0])) : 1;
  if (needed) return needed < 0 ? NULL : Py_NewRef(Py_False);
  int records = records_gradient(arguments + 1, count - 1);
  return records < 0 ? NULL : Py_NewRef(records ? Py_None : Py_True);
}
