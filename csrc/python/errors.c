// The exceptions of a call, with the argument that they concern under the name that the user gave it.
#include "export.h"

// Positions count from 0 here.
static PyObject* name_at(const Export* export, Py_ssize_t position) {
  if (position < PyTuple_Size(export->parameter_names))
    return Py_NewRef(PyTuple_GetItem(export->parameter_names, position));
  return PyUnicode_FromFormat("argument %zd", position + 1);
}

static PyObject* name_in_call(const Arguments* arguments, Py_ssize_t index) {
  if (index < arguments->positional) return name_at(arguments->export, index);
  if (index < arguments->passed)
    return Py_NewRef(PyTuple_GetItem(arguments->keywords, index - arguments->positional));
  Py_ssize_t position = 0;
  while (arguments->by_position[position] != &arguments->all[index]) ++position;
  return name_at(arguments->export, position);
}

// Null with no exception if it is not of this call, as a view that the export made itself is not.
PyObject* name_of(const Arguments* arguments, const Argument* argument) {
  for (Py_ssize_t i = 0; i < arguments->count; ++i) {
    const Argument* each = &arguments->all[i];
    if (each == argument) return name_in_call(arguments, i);
    for (Py_ssize_t item = 0; each->form == LIST && item < each->span.size; ++item) {
      if (&each->items[item] != argument) continue;
      PyObject* list = name_in_call(arguments, i);
      PyObject* name = list ? PyUnicode_FromFormat("%U[%zd]", list, item) : NULL;
      Py_XDECREF(list);
      return name;
    }
  }
  return NULL;
}

int argument_error(const Arguments* arguments, const Argument* argument, PyObject* exception,
                   const char* format, ...) {
  va_list values;
  va_start(values, format);
  PyObject* problem = PyUnicode_FromFormatV(format, values);
  va_end(values);
  PyObject* name = problem ? name_of(arguments, argument) : NULL;
  if (name) PyErr_Format(exception, "%U: %S %U", arguments->export->label, name, problem);
  Py_XDECREF(problem), Py_XDECREF(name);
  return -1;
}

// Restates the pending exception, a producer's or Python's.
int blame_argument(const Arguments* arguments, const Argument* argument, PyObject* exception) {
  if (!PyErr_ExceptionMatches(PyExc_Exception)) return -1;
  PyObject *type, *cause, *traceback;
  PyErr_Fetch(&type, &cause, &traceback);
  PyErr_NormalizeException(&type, &cause, &traceback);
  // torch appends a C++ backtrace.
  PyObject* text = PyObject_Str(cause);
  PyObject* lines = text ? PyObject_CallMethod(text, "partition", "s", "\n") : NULL;
  if (lines) argument_error(arguments, argument, exception, "cannot be used: %S", PyTuple_GetItem(lines, 0));
  Py_XDECREF(lines), Py_XDECREF(text), Py_XDECREF(type), Py_XDECREF(cause), Py_XDECREF(traceback);
  return -1;
}

static const char* device_name(const JitopsTensor* view) {
  int32_t type = view->device_type;
  return type == DLPACK_CPU ? "cpu" : type == DLPACK_CUDA || type == DLPACK_ROCM ? "cuda" : "another device";
}

int wrong_device(const Arguments* arguments, const Argument* argument, const Array* before, PyObject* hint) {
  const JitopsTensor *view = &argument->array.view, *other = &before->view;
  return argument_error(arguments, argument, PyExc_ValueError,
                        "is on %s:%d, but the tensors before it are on %s:%d%V", device_name(view),
                        view->device_id, device_name(other), other->device_id, hint, "");
}

PyObject* raise_failure(const Binding* binding, const PythonCall* call, int status) {
  const Export* export = call->arguments->export;
  const JitopsCall* abi = &call->base.abi;
  if (status == JITOPS_CALLER_ERROR && call->has_loans && call->error)
    return PyErr_SetObject((PyObject*)Py_TYPE(call->error), call->error), NULL;
  if (status == JITOPS_LAUNCH_ERROR)
    return PyErr_Format(hooks.launch_error, "%U on %U: %s", export->label, binding->arch, abi->message);
  PyObject* exception = status == JITOPS_VALUE_ERROR    ? PyExc_ValueError
                        : status == JITOPS_TYPE_ERROR   ? PyExc_TypeError
                        : status == JITOPS_MEMORY_ERROR ? PyExc_MemoryError
                        : status == JITOPS_DECLINED     ? hooks.declined
                                                        : hooks.error;
  PyObject* name = abi->culprit.position ? name_at(export, abi->culprit.position - 1)
                   : abi->culprit.tensor ? name_of(call->arguments, (const Argument*)abi->culprit.tensor)
                                         : NULL;
  PyErr_Format(exception, "%U: %V%s%s", export->label, name, "", name ? ": " : "", abi->message);
  Py_XDECREF(name);
  return NULL;
}
