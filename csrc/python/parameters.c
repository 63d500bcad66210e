// The names and defaults that JITOPS_EXPORT gives, and calls that use them.
#include "export.h"

static PyObject* number_of(char kind, JitopsValue value) {
  return kind == JITOPS_KIND_FLOAT || kind == JITOPS_KIND_FLOATS ? PyFloat_FromDouble(value.real)
         : kind == JITOPS_KIND_BOOL                              ? PyBool_FromLong(value.integer)
                                                                 : PyLong_FromLongLong(value.integer);
}

// As a Python object, so that it is checked and converted as any argument is.
static PyObject* default_of(const JitopsParameter* parameter, char parameter_kind) {
  switch (parameter->kind) {
    case JITOPS_KIND_NONE:
      return item_kind(parameter_kind) ? PyTuple_New(0) : Py_NewRef(Py_None);
    case JITOPS_KIND_TEXT:
      return PyUnicode_FromString(parameter->value.text);
    case JITOPS_KIND_DTYPE:
      return PyCapsule_New((void*)&parameter->value.dtype, DTYPE_CAPSULE, NULL);
  }
  if (!item_kind(parameter->kind)) return number_of(parameter->kind, parameter->value);
  PyObject* items = PyTuple_New(parameter->count);
  for (int i = 0; i < parameter->count && items; ++i) {
    PyObject* item = number_of(parameter->kind, parameter->value.given[i]);
    if (!item || PyTuple_SetItem(items, i, item)) Py_CLEAR(items);
  }
  return items;
}

static int read_parameter(const Binding* binding, Py_ssize_t i, const JitopsParameter* parameter,
                          PyObject* names) {
  PyObject* name = PyUnicode_InternFromString(parameter->name);
  if (!name || PyTuple_SetItem(names, i, name)) return -1;
  if (!parameter->kind) return 0;
  PyObject* position = PyLong_FromSsize_t(i);
  PyObject* value = position ? default_of(parameter, binding->native->signature[i + 1]) : NULL;
  int failed = !value || PyDict_SetItem(binding->defaults, position, value);
  Py_XDECREF(position), Py_XDECREF(value);
  return -failed;
}

// Sets the binding's defaults, and the export's names unless a stub gave it some.
int read_parameters(Export* export, Binding* binding) {
  const JitopsNames* named = binding->library->names;
  while (named && named->of != binding->native) named = named->next;
  if (!(binding->defaults = PyDict_New())) return -1;
  if (!named) return 0;
  PyObject* names = PyTuple_New(binding->parameter_count);
  for (Py_ssize_t i = 0; i < binding->parameter_count && names; ++i)
    if (read_parameter(binding, i, &named->parameters[i], names)) Py_CLEAR(names);
  if (!names) return Py_DECREF(binding->defaults), -1;
  PyObject* unused = names;
  if (!PyTuple_Size(export->parameter_names))
    unused = export->parameter_names, export->parameter_names = names;
  Py_DECREF(unused);
  return 0;
}

static int match_keyword(const Binding* binding, Arguments* arguments, Py_ssize_t index) {
  const Export* export = arguments->export;
  PyObject* keyword = PyTuple_GetItem(arguments->keywords, index - arguments->positional);
  Py_ssize_t position = PySequence_Index(export->parameter_names, keyword);
  if (position < 0 || position >= binding->parameter_count) {
    PyErr_Clear();
    PyErr_Format(PyExc_TypeError, "%U has no parameter %R, only %R", export->label, keyword,
                 export->parameter_names);
    return -1;
  }
  if (arguments->by_position[position])
    return PyErr_Format(PyExc_TypeError, "%U got %R twice", export->label, keyword), -1;
  arguments->by_position[position] = &arguments->all[index];
  return 0;
}

static int match_default(const Binding* binding, Arguments* arguments, Py_ssize_t position) {
  PyObject* key = PyLong_FromSsize_t(position);
  if (!key) return -1;
  PyObject* value = PyDict_GetItem(binding->defaults, key);
  Py_DECREF(key);
  if (value) return (arguments->by_position[position] = add_default(arguments, value)) ? 0 : -1;
  PyErr_Format(PyExc_TypeError, "%U is missing the argument %R", arguments->export->label,
               PyTuple_GetItem(arguments->export->parameter_names, position));
  return -1;
}

// Fills by_position.
int match_parameters(const Binding* binding, Arguments* arguments) {
  const Export* export = arguments->export;
  int is_named = PyTuple_Size(export->parameter_names) == binding->parameter_count;
  if (!is_named && arguments->passed > arguments->positional)
    return PyErr_Format(PyExc_TypeError,
                        "%U takes no keyword arguments, since its JITOPS_EXPORT names no parameters",
                        export->label),
           -1;
  if (arguments->positional > binding->parameter_count ||
      (!is_named && arguments->passed != binding->parameter_count))
    return PyErr_Format(PyExc_TypeError, "%U takes %zd arguments, not %zd", export->label,
                        binding->parameter_count, arguments->passed),
           -1;
  for (Py_ssize_t i = 0; i < binding->parameter_count; ++i)
    arguments->by_position[i] = i < arguments->positional ? &arguments->all[i] : NULL;
  for (Py_ssize_t i = arguments->positional; i < arguments->passed; ++i)
    if (match_keyword(binding, arguments, i)) return -1;
  for (Py_ssize_t i = arguments->positional; i < binding->parameter_count; ++i)
    if (!arguments->by_position[i] && match_default(binding, arguments, i)) return -1;
  return 0;
}
