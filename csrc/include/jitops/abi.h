// The C interface between the launcher and an op library. Op authors include <jitops/op.h> instead.
#ifndef JITOPS_ABI_H_
#define JITOPS_ABI_H_

#include <stdint.h>

// Raised by any change to a layout below. Fields may be appended to JitopsCall and JitopsHost without that.
#define JITOPS_ABI_VERSION 1
#define JITOPS_MAX_ARGUMENTS 64
#define JITOPS_MAX_DEVICES 64
#define JITOPS_WORKSPACE_ALIGNMENT 256

// JitopsDType and JitopsTensor are laid out as DLPack's DLDataType and DLTensor. They have names of their
// own so that a source may include dlpack.h as well.
typedef struct {
  uint8_t code;
  uint8_t bits;
  uint16_t lanes;
} JitopsDType;

// The launcher always fills `strides`, and folds `byte_offset` into `data`.
typedef struct {
  void* data;
  int32_t device_type;
  int32_t device_id;
  int32_t ndim;
  JitopsDType dtype;
  const int64_t* shape;
  const int64_t* strides;
  uint64_t byte_offset;
} JitopsTensor;

// Text in UTF-8, or a list of JitopsValues.
typedef struct {
  const void* data;
  int64_t size;
} JitopsSpan;

typedef union JitopsValue {
  const JitopsTensor* tensor;  // null for None
  int64_t integer;             // bools too
  double real;
  JitopsDType dtype;
  const JitopsSpan* span;
  const union JitopsValue* given;  // for a kind with JITOPS_KIND_OR_NONE; null for None
  const char* text;                // only in a JitopsParameter
} JitopsValue;

// The letters of a signature.
enum {
  JITOPS_KIND_NONE = 'v',
  JITOPS_KIND_BOOL = 'b',
  JITOPS_KIND_INT = 'i',
  JITOPS_KIND_FLOAT = 'f',
  JITOPS_KIND_TENSOR = 't',
  JITOPS_KIND_MUT_TENSOR = 'T',
  JITOPS_KIND_OPTIONAL_TENSOR = 'o',
  JITOPS_KIND_OPTIONAL_MUT_TENSOR = 'O',
  JITOPS_KIND_HOST_TENSOR = 'h',
  JITOPS_KIND_MUT_HOST_TENSOR = 'H',
  JITOPS_KIND_TEXT = 's',
  JITOPS_KIND_DTYPE = 'd',
  JITOPS_KIND_INTS = 'I',
  JITOPS_KIND_FLOATS = 'F',
  JITOPS_KIND_TENSORS = 'l',
  JITOPS_KIND_MUT_TENSORS = 'L',
  JITOPS_KIND_OR_NONE = 0x80,  // added to a letter that has no optional form above
};

// Each status names the Python exception that it becomes.
enum {
  JITOPS_OK,
  JITOPS_VALUE_ERROR,
  JITOPS_TYPE_ERROR,
  JITOPS_LAUNCH_ERROR,
  JITOPS_ERROR,
  JITOPS_DECLINED,
  JITOPS_MEMORY_ERROR,
  JITOPS_CALLER_ERROR,  // whatever the caller's allocator raised
};

typedef struct {
  uint32_t grid[3];
  uint32_t block[3];
  uint32_t shared_bytes;
  uint32_t overlap;
} JitopsLaunch;

typedef struct JitopsCall JitopsCall;

// What the launcher does for a library. Each returns a status, and explains a failure in the call's message.
typedef struct {
  // On the cpu archs `kernel` receives the function's address, elsewhere a handle for `launch`.
  int (*find_kernel)(JitopsCall* call, const char* object, const char* symbol, void** kernel);
  int (*launch)(JitopsCall* call, void* kernel, const JitopsLaunch* launch, void** arguments);
  // The next two are for HIP alone. `arguments` is the kernel's whole argument segment.
  int (*launch_packed)(JitopsCall* call, void* kernel, const JitopsLaunch* launch, void* arguments,
                       uint32_t bytes);
  int (*device_attribute)(JitopsCall* call, int attribute, int* value);
  // The memory lasts until the call's work on its stream is done.
  int (*workspace)(JitopsCall* call, uint64_t bytes, void** memory);
  // A contiguous tensor, which the export may give as its result.
  int (*allocate)(JitopsCall* call, const int64_t* shape, int32_t ndim, JitopsDType dtype,
                  const JitopsTensor** tensor);
  // Waits for the call's stream, then copies to the host.
  int (*read_back)(JitopsCall* call, void* to, const void* from, uint64_t bytes);
} JitopsHost;

// The argument that a failure is about, so that the launcher can name it. Both are zero if there is none.
typedef struct {
  const JitopsTensor* tensor;
  int32_t position;  // counted from 1
} JitopsCulprit;

struct JitopsCall {
  const JitopsHost* host;
  void* stream;
  int32_t device;
  int32_t multiprocessors;
  char message[512];
  JitopsCulprit culprit;
};

typedef struct JitopsExport {
  const char* name;
  const char* signature;  // the result's kind, then each parameter's
  int (*invoke)(JitopsCall* call, const JitopsValue* arguments, JitopsValue* result);
  const struct JitopsExport* next;
} JitopsExport;

typedef struct {
  const char* name;
  char kind;  // of its default, or 0 if it has none
  JitopsValue value;
  int32_t count;  // of a list's items, which start at value.given
} JitopsParameter;

// The parameters of an export that names them.
typedef struct JitopsNames {
  const JitopsExport* of;
  const JitopsParameter* parameters;
  const struct JitopsNames* next;
} JitopsNames;

// What a library's `jitops_library()` returns. A library may also define
//   const char* jitops_take_error(void)   the GPU runtime's pending error, or null
//   const JitopsNames* jitops_names(void) null if no export names its parameters
//   const char jitops_object_NAME[]       the bytes of the code object NAME
typedef struct {
  int32_t abi_version;
  const JitopsExport* exports;
} JitopsLibrary;

#endif  // JITOPS_ABI_H_
