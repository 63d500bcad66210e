// Looks at a call's arguments before their parameters are known: finds the arrays, and with them the device.
#include "export.h"

static int view_list(Arguments* arguments, Argument* list);

COLD static int note_other_device(Arguments* arguments, const Argument* argument) {
  const Array *first = arguments->first, *array = &argument->array;
  if (first->view.device_type == DLPACK_CPU)
    arguments->first = array;
  else if (array->view.device_type != DLPACK_CPU)
    return wrong_device(arguments, argument, first, NULL);
  arguments->has_host_arrays = arguments->has_two_sources = 1;
  return 0;
}

static INLINE int view(Arguments* arguments, Argument* argument, PyObject* object, int is_item) {
  Array* array = &argument->array;
  array->object = object;
  argument->form = OTHER;
  if (object == Py_None || PyFloat_CheckExact(object) || PyLong_CheckExact(object) || PyBool_Check(object))
    return 0;
  int found = view_array(array);
  if (found < 0) return blame_argument(arguments, argument, hooks.unusable_tensor);
  if (!found)
    return !is_item && (PyList_Check(object) || PyTuple_Check(object)) ? view_list(arguments, argument) : 0;
  argument->form = ARRAY;
  if (!array->exchange) arguments->has_owners = arguments->has_two_sources = 1;
  const Array* first = arguments->first;
  if (!first) return arguments->first = array, 0;
  if (array->exchange != first->exchange) arguments->has_two_sources = 1;
  int is_beside =
      array->view.device_type == first->view.device_type && array->view.device_id == first->view.device_id;
  return is_beside ? 0 : note_other_device(arguments, argument);
}

// The items are kept in a tuple, since another thread may change a list.
static int view_list(Arguments* arguments, Argument* list) {
  PyObject* objects = PySequence_Tuple(list->array.object);
  if (!objects) return -1;
  Py_ssize_t count = PyTuple_Size(objects);
  list->items = PyMem_Malloc(count * (sizeof(Argument) + sizeof(JitopsValue)));
  if (!list->items) return Py_DECREF(objects), PyErr_NoMemory(), -1;
  list->form = LIST;
  list->array.owner = objects;
  list->span = (JitopsSpan){list->items + count, 0};
  arguments->has_owners = 1;
  for (Py_ssize_t i = 0; i < count; ++i) {
    list->span.size = i + 1;
    if (view(arguments, &list->items[i], PyTuple_GetItem(objects, i), 1)) return -1;
  }
  return 0;
}

int view_arguments(Arguments* arguments, PyObject* const* objects) {
  arguments->first = NULL;
  arguments->has_owners = arguments->has_host_arrays = arguments->has_two_sources = 0;
  arguments->count = 0;
  for (Py_ssize_t i = 0, passed = arguments->passed; i < passed; ++i) {
    arguments->count = i + 1;
    if (view(arguments, &arguments->all[i], objects[i], 0)) return -1;
  }
  return 0;
}

Argument* add_default(Arguments* arguments, PyObject* object) {
  Argument* argument = &arguments->all[arguments->count++];
  return view(arguments, argument, object, 0) ? NULL : argument;
}

static void release(Argument* argument) {
  if (argument->form == LIST) {
    for (Py_ssize_t i = 0; i < argument->span.size; ++i) release(&argument->items[i]);
    PyMem_Free(argument->items);
  }
  if (argument->form != OTHER) Py_XDECREF(argument->array.owner);
}

void release_arguments(Arguments* arguments) {
  for (Py_ssize_t i = 0; i < arguments->count; ++i) release(&arguments->all[i]);
  arguments->has_owners = 0;
}

const Argument* next_array(const Arguments* arguments, Cursor* cursor) {
  while (cursor->index < arguments->count) {
    const Argument* argument = &arguments->all[cursor->index];
    if (argument->form == LIST && cursor->item < argument->span.size)
      argument = &argument->items[cursor->item++];
    else
      *cursor = (Cursor){cursor->index + 1, 0};
    if (argument->form == ARRAY) return argument;
  }
  return NULL;
}
