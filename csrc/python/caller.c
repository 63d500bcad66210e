// What Python does for an export while it runs. The export may have been started without the GIL.
#include "launcher.h"

static void enter_python(PythonCall* call) {
  if (call->thread) PyEval_RestoreThread(call->thread);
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
  const Array* like = call->like;
  if (!like->exchange || !like->exchange->allocate || call->held_count == MAX_HELD) return NULL;
  JitopsTensor wanted = {NULL, like->view.device_type, like->view.device_id, 1, {DLPACK_UINT, 8, 1}, &bytes};
  DlpackManaged* managed;
  if (like->exchange->allocate(&wanted, &managed, NULL, ignore_error)) return NULL;
  call->held[call->held_count++] = managed;
  return (char*)managed->tensor.data + managed->tensor.byte_offset;
}

// Null if the array's library has no allocator that we know, or with an exception set.
static char* through_callback(PythonCall* call, int64_t bytes) {
  PyObject* taken = call_untraced(hooks.workspace, "(OL)", call->like->object, (long long)bytes);
  if (!taken) return NULL;
  if (!call->kept) call->kept = PyList_New(0);
  int failed = !call->kept || PyList_Append(call->kept, taken);
  Py_DECREF(taken);
  return failed ? NULL : PyLong_AsVoidPtr(PyTuple_GetItem(taken, 1));
}

static int workspace(Call* base, size_t bytes, void** memory) {
  PythonCall* call = (PythonCall*)base;
  enter_python(call);
  // torch aligns a GPU's memory well enough.
  size_t slack = call->like->is_torchs ? 0 : JITOPS_WORKSPACE_ALIGNMENT - 1;
  char* start = through_exchange(call, bytes + slack);
  if (!start) start = through_callback(call, bytes + slack);
  *memory = (void*)(((uintptr_t)start + slack) & ~slack);
  return leave_python(call);
}

const Caller python_caller = {workspace};

// These allocators hand freed memory only to later work on the same stream.
void release_borrowed(PythonCall* call) {
  for (int i = 0; i < call->held_count; ++i)
    if (call->held[i]->deleter) call->held[i]->deleter(call->held[i]);
  Py_XDECREF(call->kept), Py_XDECREF(call->error);
}
