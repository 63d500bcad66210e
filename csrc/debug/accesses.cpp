// Linked into a library that JITOPS_DEBUG builds for a cpu arch. The compiler makes the other sources call in
// here before each load and store, and a call that strays outside its tensors ends with an error. Unlike
// AddressSanitizer, this needs nothing preloaded, and knows where a view ends.
#include <jitops/detail/simt.h>
#include <pthread.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <sys/mman.h>

#include "regions.h"
#include "source_line.h"

extern "C" JitopsLibrary* jitops_library() __attribute__((weak));
extern "C" void* __real_mmap(void*, size_t, int, int, int, off_t);
extern "C" int __real_munmap(void*, size_t);

namespace {

// Host code may use any memory but that just beside a tensor, where malloc keeps its own records.
constexpr uintptr_t kGuardBytes = 8;
constexpr int kMostExports = 256;

struct Checked {
  JitopsCall* call;  // null between calls
  const JitopsHost* host;
  Regions regions;
  Region stack, launch;  // the calling thread's, and the mapping with the running kernel's stacks
  jmp_buf escape;
};
thread_local Checked checked;

bool is_in_kernel() {
  return !checked.stack.holds(reinterpret_cast<uintptr_t>(__builtin_frame_address(0)), 1);
}

[[noreturn]] __attribute__((format(printf, 2, 3))) void fail(const char* where, const char* format, ...) {
  JitopsCall* call = checked.call;
  char who[96] = "the export", what[160];
  if (is_in_kernel())
    snprintf(who, sizeof who, "thread (%u, %u, %u) of block (%u, %u, %u)", threadIdx.x, threadIdx.y,
             threadIdx.z, blockIdx.x, blockIdx.y, blockIdx.z);
  va_list values;
  va_start(values, format);
  vsnprintf(what, sizeof what, format, values);
  va_end(values);
  // A long path loses its start, not its line.
  const size_t length = strlen(where), most = sizeof call->message - sizeof who - sizeof what - 8;
  snprintf(call->message, sizeof call->message, "%s %s, at %.248s", who, what,
           where + (length > most ? length - most : 0));
  _longjmp(checked.escape, 1);
}

void judge(uintptr_t at, size_t bytes, const char* verb, const void* return_address) {
  const Region* nearest = checked.regions.nearest(at);
  const bool is_beside = nearest && (at < nearest->begin ? nearest->begin - at <= kGuardBytes
                                                         : nearest->distance(at) < kGuardBytes);
  if (!(is_in_kernel() || is_beside) || checked.regions.add_static(at, bytes)) return;
  char where[4096];
  find_source_line(return_address, where, sizeof where);
  // Farther away, the nearest tensor is no likelier than any other.
  if (!nearest || nearest->distance(at) > (1 << 20) + nearest->end - nearest->begin)
    fail(where, "%s %zu bytes at %#zx, outside every tensor of the call", verb, bytes, size_t(at));
  checked.call->culprit.tensor = nearest->argument;
  fail(where, "%s %zu bytes at offset %td of %s, which spans %zu bytes", verb, bytes,
       ptrdiff_t(at - nearest->begin), nearest->kind, size_t(nearest->end - nearest->begin));
}

inline void check(const void* address, size_t bytes, const char* verb, const void* return_address) {
  const auto at = reinterpret_cast<uintptr_t>(address);
  if (checked.call && bytes && !checked.regions.hold(at, bytes)) judge(at, bytes, verb, return_address);
}

int take_workspace(JitopsCall* call, uint64_t bytes, void** memory) {
  const int status = checked.host->workspace(call, bytes, memory);
  const auto begin = status ? 0 : reinterpret_cast<uintptr_t>(*memory);
  if (begin) checked.regions.add({begin, begin + bytes, "a workspace", nullptr});
  return status;
}

int allocate(JitopsCall* call, const int64_t* shape, int32_t ndim, JitopsDType dtype,
             const JitopsTensor** made) {
  const int status = checked.host->allocate(call, shape, ndim, dtype, made);
  if (!status) checked.regions.add(region_of(**made, "a new tensor"));
  return status;
}

Region this_threads_stack() {
  pthread_attr_t attributes;
  void* lowest;
  size_t bytes;
  if (pthread_getattr_np(pthread_self(), &attributes)) abort();
  pthread_attr_getstack(&attributes, &lowest, &bytes);
  pthread_attr_destroy(&attributes);
  return {reinterpret_cast<uintptr_t>(lowest), reinterpret_cast<uintptr_t>(lowest) + bytes, nullptr, nullptr};
}

int run_checked(const JitopsExport& original, JitopsCall* call, const JitopsValue* arguments,
                JitopsValue* result) {
  if (!checked.stack.end) checked.stack = this_threads_stack();
  checked.regions.clear();
  checked.regions.add_arguments(original.signature + 1, arguments);
  checked.regions.add(checked.stack);
  JitopsHost noting = *(checked.host = call->host);
  noting.workspace = take_workspace, noting.allocate = allocate;
  call->host = &noting;
  checked.call = call;
  volatile int status = JITOPS_ERROR;
  if (!_setjmp(checked.escape))
    status = original.invoke(call, arguments, result);
  else if (checked.launch.end)
    munmap(reinterpret_cast<void*>(checked.launch.begin), checked.launch.end - checked.launch.begin);
  checked.call->host = checked.host;
  checked.call = nullptr;
  return status;
}

// The ABI does not tell a function which export it is, so each gets one of its own.
JitopsExport originals[kMostExports];

template <int Index>
void enclose(const JitopsExport* each) {
  if (!each) return;
  originals[Index] = *each;
  const_cast<JitopsExport*>(each)->invoke = [](JitopsCall* call, const JitopsValue* arguments,
                                               JitopsValue* result) {
    return run_checked(originals[Index], call, arguments, result);
  };
  if constexpr (Index + 1 < kMostExports) enclose<Index + 1>(each->next);
}

// This source is the last, so every export has been registered.
[[maybe_unused]] const bool is_started =
    (enclose<0>(jitops_library ? jitops_library()->exports : nullptr), true);

// As GCC and Clang describe an array for -fsanitize=bounds.
struct ArrayType {
  uint16_t kind, detail;
  char name[1];
};
struct Subscript {
  const char* file;
  uint32_t line, column;
  const ArrayType *array, *index;
};

}  // namespace

#define JITOPS_DETAIL_CHECK(bytes, verb) check(address, bytes, verb, __builtin_return_address(0))
#define JITOPS_DETAIL_CALLBACKS(bytes)                                                            \
  void __asan_load##bytes##_noabort(const void* address) { JITOPS_DETAIL_CHECK(bytes, "reads"); } \
  void __asan_store##bytes##_noabort(const void* address) { JITOPS_DETAIL_CHECK(bytes, "writes"); }

extern "C" {

JITOPS_DETAIL_CALLBACKS(1)
JITOPS_DETAIL_CALLBACKS(2)
JITOPS_DETAIL_CALLBACKS(4)
JITOPS_DETAIL_CALLBACKS(8)
JITOPS_DETAIL_CALLBACKS(16)
void __asan_loadN_noabort(const void* address, size_t bytes) { JITOPS_DETAIL_CHECK(bytes, "reads"); }
void __asan_storeN_noabort(const void* address, size_t bytes) { JITOPS_DETAIL_CHECK(bytes, "writes"); }
void __asan_handle_no_return() {}
void __asan_before_dynamic_init(const char*) {}
void __asan_after_dynamic_init() {}

void __ubsan_handle_out_of_bounds(const Subscript* subscript, intptr_t index) {
  if (!checked.call) return;
  char where[4096];
  find_source_line(__builtin_return_address(0), where, sizeof where);
  // The lowest bit of an integer type's detail says that it is signed, and the rest give its width.
  const int unused = 64 - (1 << (subscript->index->detail >> 1));
  if (subscript->index->detail & 1 && unused > 0) index = intptr_t(uintptr_t(index) << unused) >> unused;
  fail(where, "uses index %td of an array of type %s", ptrdiff_t(index), subscript->array->name);
}

// The linker sends these here. A launch maps its threads' stacks and its dynamic shared memory.
void* __wrap_mmap(void* hint, size_t bytes, int protection, int flags, int file, off_t offset) {
  void* mapped = __real_mmap(hint, bytes, protection, flags, file, offset);
  const auto begin = reinterpret_cast<uintptr_t>(mapped);
  if (!checked.call || mapped == MAP_FAILED) return mapped;
  checked.regions.add({begin, begin + bytes, nullptr, nullptr});
  if (flags & MAP_STACK) checked.launch = {begin, begin + bytes, nullptr, nullptr};
  return mapped;
}
int __wrap_munmap(void* address, size_t bytes) {
  checked.regions.remove(reinterpret_cast<uintptr_t>(address));
  if (reinterpret_cast<uintptr_t>(address) == checked.launch.begin) checked.launch = {};
  return __real_munmap(address, bytes);
}

void *__real_memcpy(void*, const void*, size_t), *__real_memmove(void*, const void*, size_t);
void* __real_memset(void*, int, size_t);
void* __wrap_memcpy(void* address, const void* from, size_t bytes) {
  check(from, bytes, "reads", __builtin_return_address(0));
  JITOPS_DETAIL_CHECK(bytes, "writes");
  return __real_memcpy(address, from, bytes);
}
void* __wrap_memmove(void* address, const void* from, size_t bytes) {
  check(from, bytes, "reads", __builtin_return_address(0));
  JITOPS_DETAIL_CHECK(bytes, "writes");
  return __real_memmove(address, from, bytes);
}
void* __wrap_memset(void* address, int value, size_t bytes) {
  JITOPS_DETAIL_CHECK(bytes, "writes");
  return __real_memset(address, value, bytes);
}

}  // extern "C"
