// The caller's DLPack tensors, as an export takes them: with strides, with no offset, and on one device.
#include <string.h>

#include "request.h"

static int is_list(int kind) { return kind == JITOPS_KIND_TENSORS || kind == JITOPS_KIND_MUT_TENSORS; }

static int base_kind(const Request* request, int position) {
  return kind_at(request, position) & ~JITOPS_KIND_OR_NONE;
}

static int is_empty(const JitopsTensor* view) {
  for (int i = 0; i < view->ndim; ++i)
    if (!view->shape[i]) return 1;
  return 0;
}

static int share_device(const JitopsTensor* one, const JitopsTensor* other) {
  return one->device_type == other->device_type && one->device_id == other->device_id;
}

COLD static int refuse_tensor(Request* request, const Viewed* tensor, const char* problem) {
  say_subject(request, tensor->position, tensor->item);
  say(request, " %s", problem);
  return JITOPS_VALUE_ERROR;
}

COLD static int wrong_device(Request* request, const Viewed* tensor) {
  refuse_tensor(request, tensor, "is on ");
  say(request, "cuda:%d, but the tensors before it are on cuda:%d", tensor->view.device_id,
      request->first->device_id);
  return JITOPS_VALUE_ERROR;
}

int fill_strides(Viewed* tensor) {
  JitopsTensor* view = &tensor->view;
  if (view->ndim > JITOPS_CXX_MAX_DIMS) return 0;
  uint64_t stride = 1;
  for (int i = view->ndim - 1; i >= 0; --i) tensor->strides[i] = stride, stride *= view->shape[i];
  view->strides = tensor->strides;
  return 1;
}

static int place(Request* request, Viewed* tensor) {
  JitopsTensor* view = &tensor->view;
  int type = view->device_type;
  if (type == ON_CUDA_MANAGED) view->device_type = ON_CUDA;
  if (type == ON_CPU || type == ON_CUDA_HOST || type == ON_ROCM_HOST)
    view->device_type = ON_CPU, view->device_id = 0;
  else if (view->device_type != ON_CUDA && type != ON_ROCM)
    return refuse_tensor(request, tensor, "is not on the CPU, or on a GPU of CUDA or ROCm");
  const JitopsTensor* first = request->first;
  if (first && share_device(view, first)) return JITOPS_OK;
  if (first && first->device_type != ON_CPU && view->device_type != ON_CPU)
    return wrong_device(request, tensor);
  request->is_mixed |= first != NULL;
  if (!first || first->device_type == ON_CPU) request->first = view;
  return JITOPS_OK;
}

static inline int view_one(Request* request, const JitopsTensor* given, int position, int64_t item,
                           Viewed* tensor) {
  JitopsTensor* view = &tensor->view;
  *view = *given;
  tensor->position = position, tensor->item = item;
  if (view->ndim < 0 || (view->ndim && !view->shape))
    return refuse_tensor(request, tensor, "must have a size and a stride for each dimension");
  int64_t sizes = 0;
  for (int i = 0; i < view->ndim; ++i) sizes |= view->shape[i];
  if (sizes < 0) return refuse_tensor(request, tensor, "has a negative size");
  if (!view->data && !is_empty(view)) return refuse_tensor(request, tensor, "has no memory");
  if (!view->strides && !fill_strides(tensor))
    return refuse_tensor(request, tensor, "has more than 16 dimensions and no strides");
  view->data = (char*)view->data + view->byte_offset;
  view->byte_offset = 0;
  return request->first && share_device(view, request->first) ? JITOPS_OK : place(request, tensor);
}

static int view_list(Request* request, int position, JitopsValue* value) {
  int64_t count = value->span->size;
  const JitopsTensor* given = value->span->data;
  JitopsSpan* span = take_for_call(request, sizeof *span + count * (sizeof(JitopsValue) + sizeof(Viewed)));
  if (!span) return JITOPS_MEMORY_ERROR;
  JitopsValue* items = (JitopsValue*)(span + 1);
  Viewed* tensors = (Viewed*)(items + count);
  *span = (JitopsSpan){items, count};
  value->span = span;
  int status = JITOPS_OK;
  for (int64_t i = 0; i < count && !status; ++i) {
    items[i].tensor = &tensors[i].view;
    status = view_one(request, &given[i], position, i, &tensors[i]);
  }
  return status;
}

// All but a tensor or an optional one.
static int view_rarer_kind(Request* request, int position) {
  JitopsValue* value = &request->values[position];
  if (kind_at(request, position) & JITOPS_KIND_OR_NONE) {
    JitopsValue* given = take_for_call(request, sizeof *given);
    if (!given) return JITOPS_MEMORY_ERROR;
    *given = is_list(base_kind(request, position)) ? *value->given : *value;
    value->given = given;
    value = given;
  }
  if (is_list(base_kind(request, position))) return view_list(request, position, value);
  Viewed* tensor = &request->tensors[position];
  int status = view_one(request, value->tensor, position, -1, tensor);
  value->tensor = &tensor->view;
  if (status || tensor->view.device_type == ON_CPU) return status;
  return refuse_tensor(request, tensor, "must be in the host's memory, not on a GPU");
}

int view_tensors(Request* request, const JitopsValue* arguments) {
  const Function* function = request->function;
  if (function->count) memcpy(request->values, arguments, function->count * sizeof *arguments);
  request->first = NULL;
  request->is_mixed = 0;
  for (uint64_t left = function->tensors; left;) {
    int position = take_first(&left), kind = kind_at(request, position), status;
    JitopsValue* value = &request->values[position];
    if (!value->tensor) continue;
    if (kind == JITOPS_KIND_TENSOR || kind == JITOPS_KIND_MUT_TENSOR || kind == JITOPS_KIND_OPTIONAL_TENSOR ||
        kind == JITOPS_KIND_OPTIONAL_MUT_TENSOR) {
      status = view_one(request, value->tensor, position, -1, &request->tensors[position]);
      value->tensor = &request->tensors[position].view;
    } else {
      status = view_rarer_kind(request, position);
    }
    if (status) return status;
  }
  return JITOPS_OK;
}

// The first of the call's tensors that passes a test.
static const Viewed* find(const Request* request, int (*test)(const JitopsTensor*, const void*),
                          const void* with) {
  for (uint64_t left = request->function->tensors; left;) {
    int position = take_first(&left);
    const JitopsValue* value = &request->values[position];
    if (!value->tensor) continue;
    if (kind_at(request, position) & JITOPS_KIND_OR_NONE) value = value->given;
    JitopsSpan items = is_list(base_kind(request, position)) ? *value->span : (JitopsSpan){value, 1};
    for (int64_t i = 0; i < items.size; ++i) {
      const JitopsTensor* view = ((const JitopsValue*)items.data)[i].tensor;
      if (test(view, with)) return (const Viewed*)view;
    }
  }
  return NULL;
}

static int is_same(const JitopsTensor* view, const void* other) { return view == other; }

const Viewed* argument_at(const Request* request, const JitopsTensor* view) {
  return find(request, is_same, view);
}

static int is_pageable(const JitopsTensor* view, const void* library) {
  return view->device_type == ON_CPU && !is_empty(view) && !library_sees(library, view->data);
}

int check_mixed(Request* request, const Library* library) {
  const Viewed* pageable = find(request, is_pageable, library);
  if (!pageable) return JITOPS_OK;
  refuse_tensor(request, pageable, "is on cpu:0, but ");
  say(request, "the call is on cuda:%d, and it is not in pinned memory", request->first->device_id);
  return JITOPS_VALUE_ERROR;
}
