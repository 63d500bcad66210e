// Turns each argument into the JitopsValue that its parameter's kind asks for.
#include <string.h>

#include "export.h"

// What the functions below return beside 0 and -1.
enum { WRONG_TYPE = 1 };

static const char* expectation(int kind) {
  switch (kind) {
    case JITOPS_KIND_BOOL:
      return "a bool";
    case JITOPS_KIND_INT:
      return "an int";
    case JITOPS_KIND_FLOAT:
      return "a float";
    case JITOPS_KIND_TEXT:
      return "a str";
    case JITOPS_KIND_DTYPE:
      return "a dtype";
    case JITOPS_KIND_INTS:
      return "a list of ints";
    case JITOPS_KIND_FLOATS:
      return "a list of floats";
    case JITOPS_KIND_TENSORS:
    case JITOPS_KIND_MUT_TENSORS:
      return "a list of tensors";
    case JITOPS_KIND_OPTIONAL_TENSOR:
    case JITOPS_KIND_OPTIONAL_MUT_TENSOR:
      return "a tensor or None";
    default:
      return "a tensor";
  }
}

COLD static int wrong_type(const Arguments* arguments, const Argument* argument, int kind) {
  return argument_error(arguments, argument, PyExc_TypeError, "must be %s%s, not %R",
                        expectation(kind & ~JITOPS_KIND_OR_NONE),
                        kind & JITOPS_KIND_OR_NONE ? " or None" : "", Py_TYPE(argument->array.object));
}

// After one of Python's own conversions returned what may mean an error.
COLD static int check_conversion(const Arguments* arguments, const Argument* argument) {
  if (!PyErr_Occurred()) return 0;
  if (!PyErr_ExceptionMatches(PyExc_TypeError)) return blame_argument(arguments, argument, PyExc_ValueError);
  return PyErr_Clear(), WRONG_TYPE;
}

static int is_numpy_bool(PyObject* object) {
  PyObject* numpy = PyDict_GetItemString(PyImport_GetModuleDict(), "numpy");
  PyObject* type = numpy ? PyObject_GetAttrString(numpy, "bool_") : NULL;
  if (!type) return PyErr_Clear(), 0;
  Py_DECREF(type);
  return (PyObject*)Py_TYPE(object) == type;
}

// 0 and 1 will do too.
COLD static int to_bool(const Arguments* arguments, const Argument* argument, JitopsValue* value) {
  PyObject* object = argument->array.object;
  int is_numpys = !PyLong_Check(object) && is_numpy_bool(object);
  value->integer = is_numpys ? PyObject_IsTrue(object) : PyLong_AsLongLong(object);
  if (value->integer == 0 || value->integer == 1) return 0;
  return check_conversion(arguments, argument) < 0 ? -1 : WRONG_TYPE;
}

static int to_dtype(const Arguments* arguments, const Argument* argument, JitopsValue* value) {
  static PyObject* known;  // each dtype's bytes
  PyObject* object = argument->array.object;
  if (PyCapsule_IsValid(object, DTYPE_CAPSULE))
    return value->dtype = *(JitopsDType*)PyCapsule_GetPointer(object, DTYPE_CAPSULE), 0;
  if (!known && !(known = PyDict_New())) return -1;
  PyObject* packed = PyDict_GetItem(known, object);
  if (!packed) {
    if (!(packed = call_untraced(hooks.pack_dtype, "(O)", object)))
      return check_conversion(arguments, argument);
    int outcome = packed == Py_None ? WRONG_TYPE : PyDict_SetItem(known, object, packed);
    Py_DECREF(packed);
    if (outcome) return outcome;
  }
  memcpy(&value->dtype, PyBytes_AsString(packed), sizeof value->dtype);
  return 0;
}

static int to_text(const Arguments* arguments, Argument* argument, JitopsValue* value) {
  if (!PyUnicode_Check(argument->array.object)) return WRONG_TYPE;
  Py_ssize_t size;
  const char* text = PyUnicode_AsUTF8AndSize(argument->array.object, &size);
  if (!text) return check_conversion(arguments, argument);
  argument->span = (JitopsSpan){text, size};
  return value->span = &argument->span, 0;
}

COLD static int refuse_write(const Arguments* arguments, const Argument* argument) {
  return argument_error(arguments, argument, PyExc_ValueError, "is %s, and the op writes it: %R",
                        argument->array.flags & DLPACK_READ_ONLY ? "read-only" : "handed over as a copy",
                        Py_TYPE(argument->array.object));
}

static inline int to_tensor(const Arguments* arguments, const Argument* argument, int is_written,
                            JitopsValue* value) {
  if (argument->form != ARRAY) return WRONG_TYPE;
  value->tensor = &argument->array.view;
  return is_written && argument->array.flags & (DLPACK_READ_ONLY | DLPACK_IS_COPIED)
             ? refuse_write(arguments, argument)
             : 0;
}

static int to_rarer_kind(const Arguments* arguments, Argument* argument, int kind, JitopsValue* value);

// A tensor is never a number here: reading it would wait for the GPU.
static INLINE int to_value(const Arguments* arguments, Argument* argument, int kind, JitopsValue* value) {
  PyObject* object = argument->array.object;
  if (kind == JITOPS_KIND_TENSOR) return to_tensor(arguments, argument, 0, value);
  if (kind == JITOPS_KIND_MUT_TENSOR) return to_tensor(arguments, argument, 1, value);
  if (kind == JITOPS_KIND_OPTIONAL_TENSOR || kind == JITOPS_KIND_OPTIONAL_MUT_TENSOR) {
    if (object == Py_None) return value->tensor = NULL, 0;
    return to_tensor(arguments, argument, kind == JITOPS_KIND_OPTIONAL_MUT_TENSOR, value);
  }
  if (argument->form == OTHER) {
    if (kind == JITOPS_KIND_FLOAT)
      return (value->real = PyFloat_AsDouble(object)) != -1 ? 0 : check_conversion(arguments, argument);
    if (kind == JITOPS_KIND_INT)
      return (value->integer = PyLong_AsLongLong(object)) != -1 ? 0 : check_conversion(arguments, argument);
    if (kind == JITOPS_KIND_BOOL)
      return PyBool_Check(object) ? (value->integer = object == Py_True, 0)
                                  : to_bool(arguments, argument, value);
  }
  return to_rarer_kind(arguments, argument, kind, value);
}

static INLINE int convert(const Arguments* arguments, Argument* argument, int kind, JitopsValue* value) {
  int outcome = to_value(arguments, argument, kind, value);
  return outcome == WRONG_TYPE ? wrong_type(arguments, argument, kind) : outcome;
}

static int to_list(const Arguments* arguments, Argument* list, int kind, JitopsValue* value) {
  if (list->form != LIST) return WRONG_TYPE;
  JitopsValue* values = (JitopsValue*)list->span.data;
  for (Py_ssize_t i = 0; i < list->span.size; ++i)
    if (convert(arguments, &list->items[i], item_kind(kind), &values[i])) return -1;
  return value->span = &list->span, 0;
}

NOINLINE static int to_rarer_kind(const Arguments* arguments, Argument* argument, int kind,
                                  JitopsValue* value) {
  if (kind & JITOPS_KIND_OR_NONE) {
    value->given = argument->array.object == Py_None ? NULL : &argument->given;
    return value->given ? to_value(arguments, argument, kind & ~JITOPS_KIND_OR_NONE, &argument->given) : 0;
  }
  if (kind == JITOPS_KIND_HOST_TENSOR || kind == JITOPS_KIND_MUT_HOST_TENSOR) {
    if (argument->form == ARRAY && argument->array.view.device_type != DLPACK_CPU)
      return argument_error(arguments, argument, PyExc_ValueError,
                            "must be in the host's memory, not on a GPU");
    return to_tensor(arguments, argument, kind == JITOPS_KIND_MUT_HOST_TENSOR, value);
  }
  if (item_kind(kind)) return to_list(arguments, argument, kind, value);
  if (argument->form != OTHER) return WRONG_TYPE;
  return kind == JITOPS_KIND_TEXT    ? to_text(arguments, argument, value)
         : kind == JITOPS_KIND_DTYPE ? to_dtype(arguments, argument, value)
                                     : WRONG_TYPE;
}

NOINLINE static int convert_matched(const Binding* binding, Arguments* arguments, JitopsValue* values) {
  if (match_parameters(binding, arguments)) return -1;
  for (Py_ssize_t i = 0; i < binding->parameter_count; ++i)
    if (convert(arguments, arguments->by_position[i], (unsigned char)binding->native->signature[i + 1],
                &values[i]))
      return -1;
  return 0;
}

int convert_arguments(const Binding* binding, Arguments* arguments, JitopsValue* values) {
  if (arguments->positional != binding->parameter_count || arguments->keywords)
    return convert_matched(binding, arguments, values);
  Argument* argument = arguments->all;
  for (const char* kind = binding->native->signature + 1; *kind; ++kind)
    if (convert(arguments, argument++, (unsigned char)*kind, values++)) return -1;
  return 0;
}
