// What Python does for an export while it runs. The export may have been started without the GIL.
#include "export.h"

struct Allocated {
  Array array;  // owns its object
  Allocated* next;
};

static void enter_python(PythonCall* call) {
  if (call->thread) PyEval_RestoreThread(call->thread);
  if (call->has_loans) return;
  call->has_loans = 1;
  call->error = call->kept = NULL;
  call->allocated = NULL;
  call->held_count = 0;
}

// A pending exception is set aside, since the export may catch the failure and go on.
static int leave_python(PythonCall* call) {
  int failed = PyErr_Occurred() != NULL;
  if (failed) {
    PyObject *type, *traceback;
    Py_CLEAR(call->error);
    PyErr_Fetch(&type, &call->error, &traceback);
    PyErr_NormalizeException(&type, &call->error, &traceback);
    Py_XDECREF(type), Py_XDECREF(traceback);
  }
  if (call->thread) PyEval_SaveThread();
  return failed ? call_fails(&call->base.abi, JITOPS_CALLER_ERROR, "the caller's allocator failed")
                : JITOPS_OK;
}

static void ignore_error(void* context, const char* kind, const char* message) {}

// Null if it fails. The exchange API cannot tell which error that was, so the slower way then tries again.
static char* through_exchange(PythonCall* call, int64_t bytes) {
  const Array* like = call->arguments->first;
  if (!like->exchange || !like->exchange->allocate || call->held_count == MAX_HELD) return NULL;
  JitopsTensor wanted = {NULL, like->view.device_type, like->view.device_id, 1, {DLPACK_UINT, 8, 1}, &bytes};
  DlpackManaged* managed;
  if (like->exchange->allocate(&wanted, &managed, NULL, ignore_error)) return NULL;
  call->held[call->held_count++] = managed;
  return (char*)managed->tensor.data + managed->tensor.byte_offset;
}

// Null if the array's library has no allocator that we know, or with an exception set.
static char* through_callback(PythonCall* call, int64_t bytes) {
  PyObject* taken = call_untraced(hooks.workspace, "(OL)", call->arguments->first->object, (long long)bytes);
  if (!taken) return NULL;
  if (!call->kept) call->kept = PyList_New(0);
  int failed = !call->kept || PyList_Append(call->kept, taken);
  Py_DECREF(taken);
  return failed ? NULL : PyLong_AsVoidPtr(PyTuple_GetItem(taken, 1));
}

static int workspace(Call* base, size_t bytes, void** memory) {
  if (base->on_host) return JITOPS_OK;
  PythonCall* call = (PythonCall*)base;
  enter_python(call);
  // torch aligns a GPU's memory well enough.
  size_t slack = call->arguments->first->is_torchs ? 0 : JITOPS_WORKSPACE_ALIGNMENT - 1;
  char* start = through_exchange(call, bytes + slack);
  if (!start) start = through_callback(call, bytes + slack);
  *memory = (void*)(((uintptr_t)start + slack) & ~slack);
  return leave_python(call);
}

// Null with an exception set.
static Array* new_array(PythonCall* call, const int64_t* shape, int ndim, JitopsDType dtype) {
  const Array* like = call->arguments->first;
  PyObject* sizes = PyList_New(ndim);
  if (!sizes) return NULL;
  for (int i = 0; i < ndim; ++i) PyList_SetItem(sizes, i, PyLong_FromLongLong(shape[i]));
  PyObject* object = PyErr_Occurred()
                         ? NULL
                         : call_untraced(hooks.empty, "(OOO(iii))", like ? like->object : Py_None,
                                         call->base.on_host ? Py_True : Py_False, sizes, dtype.code,
                                         dtype.bits, dtype.lanes);
  Py_DECREF(sizes);
  if (!object) return NULL;
  Allocated* allocated = PyMem_Malloc(sizeof *allocated);
  if (!allocated) return Py_DECREF(object), PyErr_NoMemory(), NULL;
  *allocated = (Allocated){{.object = object}, call->allocated};
  call->allocated = allocated;
  return view_array(&allocated->array) < 0 ? NULL : &allocated->array;
}

static int allocate(Call* base, const int64_t* shape, int ndim, JitopsDType dtype,
                    const JitopsTensor** tensor) {
  PythonCall* call = (PythonCall*)base;
  enter_python(call);
  const Array* array = new_array(call, shape, ndim, dtype);
  *tensor = array ? &array->view : NULL;
  return leave_python(call);
}

static void set_waiting(Call* base, int is_waiting) {
  PythonCall* call = (PythonCall*)base;
  if (call->thread) return;
  if (is_waiting)
    call->waiting_thread = PyEval_SaveThread();
  else
    PyEval_RestoreThread(call->waiting_thread);
}

const Caller python_caller = {workspace, allocate, set_waiting};

PyObject* allocated_object(const PythonCall* call, const JitopsTensor* view) {
  for (const Allocated* each = call->has_loans ? call->allocated : NULL; each; each = each->next)
    if (&each->array.view == view) return Py_NewRef(each->array.object);
  return PyErr_Format(hooks.error, "%U: an export may return only a tensor from jitops::new_tensor",
                      call->arguments->export->label);
}

// These allocators hand freed memory only to later work on the same stream.
void return_loans(PythonCall* call) {
  // A deleter may run Python code, which must not find the call's exception pending.
  PyObject *type, *exception, *traceback;
  PyErr_Fetch(&type, &exception, &traceback);
  while (call->allocated) {
    Allocated* allocated = call->allocated;
    call->allocated = allocated->next;
    Py_XDECREF(allocated->array.owner), Py_DECREF(allocated->array.object);
    PyMem_Free(allocated);
  }
  for (int i = 0; i < call->held_count; ++i)
    if (call->held[i]->deleter) call->held[i]->deleter(call->held[i]);
  Py_XDECREF(call->kept), Py_XDECREF(call->error);
  PyErr_Restore(type, exception, traceback);
}
