// The framework's side: a device, a stream and an allocator.
#pragma once

#include <fused.h>

#include <cstring>

#if defined(WITH_CUDA)
#include <cuda_runtime_api.h>
#define GPU(name) cuda##name
#elif defined(WITH_HIP)
#include <hip/hip_runtime_api.h>
#define GPU(name) hip##name
#endif

// What it allocates lasts as long as it does. A real framework would use its pool.
class Memory {
 public:
#if defined(GPU)
#if defined(WITH_CUDA)
  static constexpr fused::Device device = fused::Device::cuda(0);
#else
  static constexpr fused::Device device = fused::Device::rocm(0);
#endif

  Memory() { check(GPU(StreamCreate)(&stream_)); }
  ~Memory() {
    for (void* block : blocks_) (void)GPU(Free)(block);
  }

  void* allocate(size_t bytes) {
    void* block;
    check(GPU(Malloc)(&block, bytes));
    return blocks_.emplace_back(block);
  }

  void copy(void* to, const void* from, size_t bytes) {
    check(GPU(MemcpyAsync)(to, from, bytes, GPU(MemcpyDefault), stream_));
    check(GPU(StreamSynchronize)(stream_));
  }
#else
  static constexpr fused::Device device = fused::Device::cpu();

  ~Memory() {
    for (void* block : blocks_) std::free(block);
  }

  void* allocate(size_t bytes) { return blocks_.emplace_back(std::aligned_alloc(256, (bytes | 255) + 1)); }
  void copy(void* to, const void* from, size_t bytes) { std::memcpy(to, from, bytes); }
#endif

  fused::Context context() {
    auto workspace = [](void* self, size_t bytes, int /* device */, void* /* stream */) {
      return static_cast<Memory*>(self)->allocate(bytes);
    };
    return {stream_, workspace, this};
  }

 private:
#if defined(GPU)
  static void check(GPU(Error_t) status) {
    if (status) throw std::runtime_error(GPU(GetErrorString)(status));
  }
  GPU(Stream_t) stream_;
#else
  void* stream_ = nullptr;
#endif
  std::vector<void*> blocks_;
};
