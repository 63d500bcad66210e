// Python arrays as DLPack views.
#include "launcher.h"

// What is known of a Python type, found once.
typedef struct ArrayType {
  PyObject* type;
  int is_array;
  const DlpackExchange* exchange;  // null where only __dlpack__ is on offer
  PyObject* is_neg;                // torch's lazy views; null for other libraries
  PyObject* is_conj;
  PyCFunction is_neg_in_c;  // asked of every tensor, so called directly where it can be
  struct ArrayType* next;
} ArrayType;

static PyObject* optional_attribute(PyObject* object, const char* name) {
  PyObject* value = PyObject_GetAttrString(object, name);
  if (!value) PyErr_Clear();
  return value;
}

static ArrayType describe(PyObject* object) {
  PyObject* type = (PyObject*)Py_TYPE(object);
  ArrayType described = {Py_NewRef(type), PyObject_HasAttrString(type, "__dlpack__")};
  PyObject* capsule = optional_attribute(type, "__dlpack_c_exchange_api__");
  if (capsule && PyCapsule_IsValid(capsule, "dlpack_exchange_api")) {
    const DlpackExchange* exchange = PyCapsule_GetPointer(capsule, "dlpack_exchange_api");
    if (exchange->version.major == 1 && exchange->view_of_object) described.exchange = exchange;
  }
  Py_XDECREF(capsule);
  described.is_neg = optional_attribute(type, "is_neg");
  described.is_conj = optional_attribute(type, "is_conj");
  PyObject* bound = described.is_neg ? optional_attribute(object, "is_neg") : NULL;
  if (bound && PyCFunction_Check(bound) && PyCFunction_GetFlags(bound) == METH_NOARGS)
    described.is_neg_in_c = PyCFunction_GetFunction(bound);
  Py_XDECREF(bound);
  return described;
}

// In the order in which they were met. They are never freed, since a program passes few types.
static ArrayType* known_types;

COLD static const ArrayType* add_type(PyObject* object) {
  ArrayType* added = PyMem_Malloc(sizeof *added);
  if (!added) return PyErr_NoMemory(), NULL;
  *added = describe(object);
  ArrayType** end = &known_types;
  while (*end) end = &(*end)->next;
  return *end = added;
}

static const ArrayType* array_type(PyObject* object) {
  for (const ArrayType* known = known_types; known; known = known->next)
    if (known->type == (PyObject*)Py_TYPE(object)) return known;
  return add_type(object);
}

static int refuse(const char* reason) { return PyErr_SetString(PyExc_ValueError, reason), -1; }

// The capsule stays unconsumed, so its own destructor releases the array.
NOINLINE static int view_through_capsule(PyObject* object, Array* array) {
  PyObject *capsule, *stream;
  int type_code;
  array->owner = call_untraced(hooks.export_array, "(O)", object);
  if (!array->owner || !PyArg_ParseTuple(array->owner, "OOii", &capsule, &stream, &array->flags, &type_code))
    return -1;
  array->stream_is_unknown = stream == Py_None;
  array->stream = array->stream_is_unknown ? NULL : PyLong_AsVoidPtr(stream);
  if (PyErr_Occurred()) return -1;
  if (PyCapsule_IsValid(capsule, "dltensor_versioned")) {
    const DlpackManaged* managed = PyCapsule_GetPointer(capsule, "dltensor_versioned");
    if (managed->version.major != 1) return refuse("it uses a DLPack version other than 1");
    array->view = managed->tensor;
    array->flags |= managed->flags;
  } else {
    const JitopsTensor* view = PyCapsule_GetPointer(capsule, "dltensor");
    if (!view) return -1;
    array->view = *view;
  }
  if (type_code >= 0) array->view.dtype.code = type_code;
  return 0;
}

// The exchange API's plain view has no flags.
NOINLINE static int ask_for_flags(PyObject* object, Array* array) {
  if (!array->exchange || !array->exchange->managed_from_object) return 0;
  DlpackManaged* managed;
  if (array->exchange->managed_from_object(object, &managed)) return -1;
  array->flags = managed->flags;
  if (managed->deleter) managed->deleter(managed);
  return 0;
}

// DLPack gives managed memory a device_id of 0, whichever GPU its library works on.
COLD static int place_managed(JitopsTensor* view) {
  PyObject* ordinal =
      call_untraced(hooks.device_of_managed, "(K)", (unsigned long long)(uintptr_t)view->data);
  if (!ordinal) return -1;
  view->device_type = DLPACK_CUDA;
  view->device_id = PyLong_AsLong(ordinal);
  Py_DECREF(ordinal);
  return 0;
}

static int normalise(Array* array) {
  JitopsTensor* view = &array->view;
  if (!view->data && !is_empty(view))
    return refuse("it has no memory, as fake tensors and wrapper subclasses have none; use @jitops.op");
  view->data = (char*)view->data + view->byte_offset;
  view->byte_offset = 0;
  if (!view->strides) {
    if (view->ndim > MAX_FILLED_STRIDES) return refuse("it has more than 8 dimensions and no strides");
    int64_t stride = 1;
    for (int i = view->ndim - 1; i >= 0; --i) array->strides[i] = stride, stride *= view->shape[i];
    view->strides = array->strides;
  }
  if (view->device_type == DLPACK_CPU) return view->device_id = 0;
  if (view->device_type == DLPACK_CUDA || view->device_type == DLPACK_ROCM) return 0;
  if (view->device_type == DLPACK_CUDA_MANAGED) return place_managed(view);
  if (view->device_type == DLPACK_CUDA_HOST || view->device_type == DLPACK_ROCM_HOST)
    view->device_type = DLPACK_CPU, view->device_id = 0;
  return 0;
}

static int fill(Array* array) {
  PyObject* object = array->object;
  const ArrayType* type = array_type(object);
  if (!type) return -1;
  array->exchange = type->exchange;
  array->flags = 0;
  array->is_torchs = type->is_neg != NULL;
  if (!type->is_array && !type->exchange) return 0;
  if (type->exchange ? type->exchange->view_of_object(object, &array->view)
                     : view_through_capsule(object, array))
    return -1;
  int lazy = type->is_neg_in_c ? take_truth(type->is_neg_in_c(object, NULL))
             : type->is_neg    ? ask(type->is_neg, object)
                               : ask_for_flags(object, array);
  if (!lazy && type->is_conj && array->view.dtype.code == DLPACK_COMPLEX) lazy = ask(type->is_conj, object);
  if (lazy > 0) return refuse("its memory does not hold its values; pass x.resolve_neg().resolve_conj()");
  return lazy || normalise(array) ? -1 : 1;
}

int view_array(Array* array) {
  array->owner = NULL;
  int found = fill(array);
  if (found < 0) Py_CLEAR(array->owner);
  return found;
}
