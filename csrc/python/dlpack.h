// The parts of DLPack 1.x that the launcher uses. tests/csrc/test_abi.py holds them against its own header.
#pragma once

#include <jitops/abi.h>

enum { DLPACK_CPU = 1, DLPACK_CUDA = 2, DLPACK_CUDA_HOST = 3, DLPACK_ROCM = 10, DLPACK_ROCM_HOST = 11 };
enum { DLPACK_CUDA_MANAGED = 13 };
enum { DLPACK_UINT = 1, DLPACK_COMPLEX = 5 };
enum { DLPACK_READ_ONLY = 1, DLPACK_IS_COPIED = 2 };

typedef struct {
  uint32_t major, minor;
} DlpackVersion;

// DLManagedTensorVersioned. The older DLManagedTensor starts with its tensor.
typedef struct DlpackManaged {
  DlpackVersion version;
  void* manager;
  void (*deleter)(struct DlpackManaged* self);
  uint64_t flags;
  JitopsTensor tensor;
} DlpackManaged;

// DLPackExchangeAPI.
typedef struct {
  DlpackVersion version;
  void* previous;
  int (*allocate)(JitopsTensor* like, DlpackManaged** managed, void* context,
                  void (*set_error)(void* context, const char* kind, const char* message));
  int (*managed_from_object)(void* object, DlpackManaged** managed);
  void* managed_to_object;
  int (*view_of_object)(void* object, JitopsTensor* view);
  int (*current_stream)(int32_t device_type, int32_t device_id, void** stream);
} DlpackExchange;
