// A call into an exported library: it views the tensors, asks the table, and runs the export that it chose.
#include <stdlib.h>
#include <string.h>

#include "request.h"

struct Owned {
  Owned* next;
  int is_result;  // `bytes` is a NewTensor
  _Alignas(16) char bytes[];
};

typedef struct {
  Viewed tensor;
  int64_t shape[JITOPS_CXX_MAX_DIMS];
} NewTensor;

static void* own(Request* request, size_t bytes, int is_result) {
  Owned* owned = malloc(sizeof *owned + bytes);
  if (!owned) return NULL;
  owned->next = request->owned, owned->is_result = is_result;
  request->owned = owned;
  return owned->bytes;
}

void* take_for_call(Request* request, size_t bytes) {
  void* memory = own(request, bytes, 0);
  if (!memory) say_subject(request, -1, -1), say(request, "out of memory");
  return memory;
}

static int workspace(Call* call, size_t bytes, void** memory) {
  const JitopsCxxContext* context = ((Request*)call)->context;
  if (!context->workspace) return JITOPS_OK;
  *memory = context->workspace(context->user, bytes, call->abi.device, context->stream);
  if (!*memory)
    return call_fails(&call->abi, JITOPS_MEMORY_ERROR, "no workspace of %zu bytes: the allocator gave null",
                      bytes);
  if ((uintptr_t)*memory % JITOPS_WORKSPACE_ALIGNMENT)
    return call_fails(&call->abi, JITOPS_VALUE_ERROR, "the allocator's workspace must be aligned to %d bytes",
                      JITOPS_WORKSPACE_ALIGNMENT);
  return JITOPS_OK;
}

static int allocate(Call* call, const int64_t* shape, int ndim, JitopsDType dtype,
                    const JitopsTensor** tensor) {
  Request* request = (Request*)call;
  const JitopsCxxContext* context = request->context;
  if (!context->results)
    return call_fails(&call->abi, JITOPS_VALUE_ERROR,
                      "it allocates a tensor, so the context needs `results`");
  if (ndim > JITOPS_CXX_MAX_DIMS)
    return call_fails(&call->abi, JITOPS_VALUE_ERROR, "cannot allocate a tensor of %d dimensions", ndim);
  NewTensor* made = own(request, sizeof *made, 1);
  size_t bytes = (dtype.bits * dtype.lanes + 7) / 8;
  int failed = !made;
  for (int i = 0; i < ndim && !failed; ++i)
    failed = __builtin_mul_overflow(bytes, made->shape[i] = shape[i], &bytes);
  void* data =
      failed || !bytes ? NULL : context->results(context->user, bytes, call->abi.device, context->stream);
  if (failed || (bytes && !data))
    return call_fails(&call->abi, JITOPS_MEMORY_ERROR, "no memory for a tensor");
  int type = request->first ? request->first->device_type : ON_CPU;
  made->tensor.view = (JitopsTensor){data, type, call->abi.device, ndim, dtype, made->shape};
  fill_strides(&made->tensor);
  *tensor = &made->tensor.view;
  return JITOPS_OK;
}

static void set_waiting(Call* call, int is_waiting) {}

static const Caller cxx_caller = {workspace, allocate, set_waiting};

static int hand_over_tensor(Request* request) {
  JitopsCxxAnswer* answer = request->answer;
  for (const Owned* owned = request->owned; owned; owned = owned->next) {
    if (!owned->is_result || (const void*)owned->bytes != answer->value.tensor) continue;
    answer->tensor = *answer->value.tensor;
    memcpy(answer->shape, answer->tensor.shape, answer->tensor.ndim * sizeof *answer->shape);
    answer->tensor.shape = answer->shape, answer->tensor.strides = NULL;
    return JITOPS_OK;
  }
  say_subject(request, -1, -1);
  say(request, "an export may return only a tensor from jitops::new_tensor");
  return JITOPS_ERROR;
}

// The generator has seen that the part has it.
static const JitopsExport* export_of(Variant* variant, const Library* library, const char* name) {
  const JitopsExport* export = __atomic_load_n(&variant->export, __ATOMIC_ACQUIRE);
  if (export) return export;
  for (export = library->exports; strcmp(export->name, name);) export = export->next;
  __atomic_store_n(&variant->export, export, __ATOMIC_RELEASE);
  return export;
}

static int run_first_willing(Request* request) {
  const Function* function = request->function;
  int status = JITOPS_OK;
  for (const Row* row = function->rows; row != function->rows + function->row_count; ++row) {
    Variant* variant = applies(request, row) ? first_fitting(request, row) : NULL;
    if (!variant) continue;
    request->module = variant->part->module;
    Library* library;
    if ((status = find_library(request, variant->part, &library))) return status;
    if (request->is_mixed && (status = check_mixed(request, library))) return status;
    request->base.caller = &cxx_caller;
    request->base.on_host = !library->device.driver;
    status = library_run(library, export_of(variant, library, function->export), request->context->stream, 0,
                         request->values + function->choosing_count, &request->answer->value, &request->base);
    if (status == JITOPS_DECLINED) continue;
    if (status) break;
    char result = function->kinds[0];
    return result == JITOPS_KIND_TENSOR || result == JITOPS_KIND_MUT_TENSOR ? hand_over_tensor(request)
                                                                            : JITOPS_OK;
  }
  return status ? explain_failure(request, status) : refuse(request);
}

int call_function(const Function* function, const JitopsCxxContext* context, const JitopsValue* arguments,
                  JitopsCxxAnswer* answer) {
  Request request;  // large, so left uninitialised
  request.function = function;
  request.context = context;
  request.answer = answer;
  request.module = function->rows[function->row_count - 1].variants->part->module;
  request.owned = NULL;
  answer->message[0] = 0;
  int status = view_tensors(&request, arguments);
  if (!status) status = find_place(&request);
  if (!status) status = read_facts(&request);
  if (!status) status = run_first_willing(&request);
  for (Owned* owned; (owned = request.owned); free(owned)) request.owned = owned->next;
  return status;
}
