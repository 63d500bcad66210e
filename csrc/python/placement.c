// A call on a GPU: the stream that it runs on, and the host's arrays that it uses.
#include "export.h"

static int stream_of(const Binding* binding, const Array* array, void** stream) {
  if (!array->exchange) return *stream = array->stream, 0;
  if (binding->current_stream == Py_None || !array->is_torchs)
    return array->exchange->current_stream(binding->device_type, binding->device_id, stream);
  PyObject* address = call_untraced(binding->current_stream, "(i)", binding->device_id);
  if (!address) return -1;
  *stream = PyLong_AsVoidPtr(address);
  Py_DECREF(address);
  return PyErr_Occurred() ? -1 : 0;
}

static int is_on_host(const Array* array) { return array->view.device_type == DLPACK_CPU; }

COLD static int refuse_pageable(const Arguments* arguments, const Argument* pageable) {
  PyObject* name = name_of(arguments, pageable);
  PyObject* hint = name ? PyUnicode_FromFormat(", and %U is not in pinned memory", name) : NULL;
  // An Argument starts with its Array.
  const Argument* on_gpu = (const Argument*)arguments->first;
  Cursor cursor = {0};
  const Argument* earlier;
  while ((earlier = next_array(arguments, &cursor)) != pageable && earlier != on_gpu) {
  }
  if (hint) wrong_device(arguments, earlier == on_gpu ? pageable : on_gpu, &earlier->array, hint);
  Py_XDECREF(name), Py_XDECREF(hint);
  return -1;
}

// Sets `waits` if an array's library cannot know of the op's work: it would read or free the array under it.
int place_on_gpu(const Binding* binding, const Arguments* arguments, void** stream, int* waits) {
  if (stream_of(binding, arguments->first, stream)) return -1;
  if (!arguments->has_two_sources) return 0;
  Cursor cursor = {0};
  for (const Argument* argument; (argument = next_array(arguments, &cursor));) {
    const Array* array = &argument->array;
    if (is_on_host(array)) {
      if (!is_empty(&array->view) && !library_sees(binding->library, array->view.data))
        return refuse_pageable(arguments, argument);
      continue;
    }
    if (array->exchange && array->exchange == arguments->first->exchange) continue;
    if (!array->exchange && array->stream_is_unknown) *waits = 1;
    void* other;
    if (stream_of(binding, array, &other)) return -1;
    if (other != *stream)
      return argument_error(arguments, argument, PyExc_ValueError,
                            "belongs to a library whose current stream differs");
  }
  return 0;
}

int hold_pinned(const Arguments* arguments) {
  if (!arguments->first->is_torchs) return 0;
  Cursor cursor = {0};
  for (const Argument* argument; (argument = next_array(arguments, &cursor));) {
    const Array* array = &argument->array;
    if (!is_on_host(array) || !array->is_torchs || is_empty(&array->view)) continue;
    PyObject* none = call_untraced(hooks.hold_pinned, "(OO)", array->object, arguments->first->object);
    if (!none) return -1;
    Py_DECREF(none);
  }
  return 0;
}
