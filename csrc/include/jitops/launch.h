// Starting kernels on the call's stream, on every backend.
#pragma once

#include <jitops/op.h>

#if defined(JITOPS_CPU)
#include <jitops/detail/simt_scheduler.h>
#endif

namespace jitops {

// A dim3 that takes 64-bit sizes, and refuses one that would be cut short.
struct Extent {
  Extent(int64_t x = 1, int64_t y = 1, int64_t z = 1) : x(x), y(y), z(z) {
    JITOPS_CHECK(((x | y | z) >> 31) == 0, "cannot launch an extent of ", x, " x ", y, " x ", z);
  }
  template <class Dim3, class = decltype(Dim3::z)>
  Extent(Dim3 sizes) : Extent(sizes.x, sizes.y, sizes.z) {}

  uint32_t x, y, z;
};

struct Launch {
  Extent grid;  // an empty grid launches nothing
  Extent block;
  uint32_t shared_bytes = 0;
  // From sm_90 on, lets the kernel start while the one before it ends. Every thread must then call
  // jitops::await_previous_kernel() before it touches global memory or exits.
  bool overlap = false;
};

namespace detail {

template <class Type>
struct Exactly {
  using type = Type;
};

inline bool is_empty(const Launch& launch) { return !launch.grid.x || !launch.grid.y || !launch.grid.z; }

inline JitopsLaunch to_abi(const Launch& launch) {
  return {{launch.grid.x, launch.grid.y, launch.grid.z},
          {launch.block.x, launch.block.y, launch.block.z},
          launch.shared_bytes,
          launch.overlap && JITOPS_SM >= 90};
}

// A kernel's handle on the call's device, kept in `kept`.
inline void* find_once(void*& kept, const char* object, const char* symbol) {
  void* handle = __atomic_load_n(&kept, __ATOMIC_ACQUIRE);
  if (!handle) {
    JitopsCall* call = current_call();
    raise_unless_ok(call->host->find_kernel(call, object, symbol, &handle));
    __atomic_store_n(&kept, handle, __ATOMIC_RELEASE);
  }
  return handle;
}

#if defined(JITOPS_CUDA) && defined(__CUDACC__)
// How much dynamic shared memory a kernel may have on a device: what its static share leaves.
struct SharedRoom {
  const void* function;
  int device;
  int unasked, most;
  const SharedRoom* next;
};

// Found once, and kept in the list `known`. Null if the runtime fails.
inline const SharedRoom* shared_room(const SharedRoom*& known, const void* function) {
  const SharedRoom* first = __atomic_load_n(&known, __ATOMIC_ACQUIRE);
  for (const SharedRoom* room = first; room; room = room->next)
    if (room->function == function && room->device == device()) return room;
  cudaFuncAttributes attributes;
  int most;
  if (cudaFuncGetAttributes(&attributes, function) ||
      cudaDeviceGetAttribute(&most, cudaDevAttrMaxSharedMemoryPerBlockOptin, device()))
    return nullptr;
  int taken = attributes.sharedSizeBytes;
  auto* room = new SharedRoom{function, device(), 48 * 1024 - taken, most - taken, first};
  while (!__atomic_compare_exchange_n(&known, &room->next, room, true, __ATOMIC_RELEASE, __ATOMIC_RELAXED)) {
  }
  return room;
}

// Always asks for the most, so that no launch can lower the limit under another thread's.
inline void allow_shared(const SharedRoom*& known, const void* function, int64_t bytes) {
  const SharedRoom* room = shared_room(known, function);
  if (room && bytes > room->unasked)
    cudaFuncSetAttribute(function, cudaFuncAttributeMaxDynamicSharedMemorySize, room->most);
}
#endif

}  // namespace detail

#if defined(JITOPS_CPU) || defined(__CUDACC__) || defined(__HIP__)
// kernel<<<...>>>(arguments...), for a __global__ function in this source.
template <class... Parameters>
void launch(void (*kernel)(Parameters...), const Launch& launch,
            typename detail::Exactly<Parameters>::type... arguments) {
  if (detail::is_empty(launch)) return;
#if defined(JITOPS_CPU)
  simt::run(detail::to_abi(launch), [&] { kernel(arguments...); });
#else
  const void* function = reinterpret_cast<const void*>(kernel);
  void* pointers[] = {&arguments..., nullptr};
  dim3 grid(launch.grid.x, launch.grid.y, launch.grid.z),
      block(launch.block.x, launch.block.y, launch.block.z);
  // The launcher collects a failure of these calls when the export returns.
#if defined(JITOPS_HIP)
  (void)hipLaunchKernel(function, grid, block, pointers, launch.shared_bytes, stream());
#else
  static const detail::SharedRoom* known;
  if (launch.shared_bytes) detail::allow_shared(known, function, launch.shared_bytes);
  cudaLaunchAttribute overlap{cudaLaunchAttributeProgrammaticStreamSerialization};
  overlap.val.programmaticStreamSerializationAllowed = 1;
  cudaLaunchConfig_t config{grid,     block,    launch.shared_bytes,
                            stream(), &overlap, detail::to_abi(launch).overlap};
  cudaLaunchKernelExC(&config, function, pointers);
#endif
#endif
}

// The same for {grid, block, count * sizeof(float)}, which C++ would not narrow into a Launch.
template <class... Parameters>
void launch(void (*kernel)(Parameters...), std::initializer_list<Extent> parts,
            typename detail::Exactly<Parameters>::type... arguments) {
  JITOPS_CHECK(parts.size() <= 4, "a launch is {grid, block, shared_bytes, overlap}");
  const auto part = [&](size_t i, int otherwise) { return i < parts.size() ? parts.begin()[i] : otherwise; };
  const Launch whole{part(0, 1), part(1, 1), part(2, 0).x, part(3, 0).x != 0};
  jitops::launch<Parameters...>(kernel, whole, arguments...);
}
#endif

// An extern "C" kernel in one of the module's code objects. Make it static: it keeps a handle per device.
//   static jitops::Kernel<float*, int> fill("kernels", "fill");
//   fill({blocks, 256}, data, count);
template <class... Parameters>
class Kernel {
 public:
  constexpr Kernel(const char* object, const char* symbol) : object_(object), symbol_(symbol) {}

  void operator()(const Launch& launch, Parameters... arguments) {
    if (detail::is_empty(launch)) return;
    JitopsCall* call = detail::current_call();
    void* handle = detail::find_once(handles_[call->device], object_, symbol_);
#if defined(JITOPS_CPU)
    jitops::launch(reinterpret_cast<void (*)(Parameters...)>(handle), launch, arguments...);
#else
    void* pointers[] = {&arguments..., nullptr};
    JitopsLaunch described = detail::to_abi(launch);
    detail::raise_unless_ok(call->host->launch(call, handle, &described, pointers));
#endif
  }

 private:
  const char* object_;
  const char* symbol_;
  void* handles_[JITOPS_MAX_DEVICES] = {};
};

}  // namespace jitops
