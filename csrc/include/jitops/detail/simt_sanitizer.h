// What AddressSanitizer must be told of the fibers' stacks and of shared memory. Otherwise these are empty.
#pragma once

#include <stddef.h>

#if defined(__SANITIZE_ADDRESS__)
#define JITOPS_DETAIL_SANITIZED
#elif defined(__has_feature)
#if __has_feature(address_sanitizer)
#define JITOPS_DETAIL_SANITIZED
#endif
#endif

#if defined(JITOPS_DETAIL_SANITIZED)
// Weak, since -fsanitize=kernel-address looks the same from here, and has no runtime library.
extern "C" {
__attribute__((weak)) void __asan_poison_memory_region(const volatile void*, size_t);
__attribute__((weak)) void __asan_unpoison_memory_region(const volatile void*, size_t);
__attribute__((weak)) void __sanitizer_start_switch_fiber(void**, const void*, size_t);
__attribute__((weak)) void __sanitizer_finish_switch_fiber(void*, const void**, size_t*);
}
#endif

namespace jitops::simt::sanitizer {

struct Stack {
  const void* bottom = nullptr;
  size_t bytes = 0;
  void* frames = nullptr;  // those that the sanitizer keeps off the stack, to notice a use after a return
};

#if defined(JITOPS_DETAIL_SANITIZED)
inline bool is_present() { return __sanitizer_start_switch_fiber; }
inline size_t guard_bytes() { return is_present() ? 16 * 1024 : 0; }

inline void raise_guard(void* address) {
  if (is_present()) __asan_poison_memory_region(address, guard_bytes());
}
inline void lower_guard(void* address) {
  if (is_present()) __asan_unpoison_memory_region(address, guard_bytes());
}

inline void leave(Stack& from, const Stack& to) {
  if (is_present()) __sanitizer_start_switch_fiber(&from.frames, to.bottom, to.bytes);
}

inline void arrive(const Stack& here, Stack* from = nullptr) {
  if (!is_present()) return;
  __sanitizer_finish_switch_fiber(here.frames, from ? &from->bottom : nullptr, from ? &from->bytes : nullptr);
}

// A fiber's frames are freed when it is left for good, so this pretends to visit it once more.
__attribute__((no_sanitize_address)) inline void discard(const Stack& ended) {
  if (!ended.frames) return;
  Stack here;
  leave(here, ended), arrive(ended, &here);
  __sanitizer_start_switch_fiber(nullptr, here.bottom, here.bytes);
  arrive(here);
}
#else
inline size_t guard_bytes() { return 0; }
inline void raise_guard(void*) {}
inline void lower_guard(void*) {}
inline void leave(Stack&, const Stack&) {}
inline void arrive(const Stack&, Stack* = nullptr) {}
inline void discard(const Stack&) {}
#endif

}  // namespace jitops::simt::sanitizer
