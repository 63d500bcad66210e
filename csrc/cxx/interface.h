// The C interface between an exported library and its header. Programs use the header's C++ functions.
#ifndef JITOPS_CXX_INTERFACE_1_H_
#define JITOPS_CXX_INTERFACE_1_H_

#include <jitops/abi.h>
#include <stddef.h>

#define JITOPS_CXX_MAX_DIMS 16  // of a tensor that an export allocates, or that comes without strides

// Beside the statuses of abi.h: the library was not exported with code for this device.
enum { JITOPS_CXX_NOT_BUILT = 64 };

// Gives `bytes` of memory on a device, or null if it cannot.
typedef void* (*JitopsCxxAllocator)(void* user, size_t bytes, int device, void* stream);

typedef struct {
  void* stream;
  JitopsCxxAllocator workspace;
  void* user;
  JitopsCxxAllocator results;
} JitopsCxxContext;

typedef struct {
  JitopsValue value;
  JitopsTensor tensor;  // a result of that kind. Its shape is the next field.
  int64_t shape[JITOPS_CXX_MAX_DIMS];
  char message[1024];
} JitopsCxxAnswer;

// Arguments are as in abi.h, except that a tensor may be any DLTensor, every kind of optional tensor is
// `tensor` or null, and a list holds tensors by value.
typedef int JitopsCxxFunction(const JitopsCxxContext* context, const JitopsValue* arguments,
                              JitopsCxxAnswer* answer);

#endif  // JITOPS_CXX_INTERFACE_1_H_
