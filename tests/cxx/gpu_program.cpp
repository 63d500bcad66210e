// Calls a library on the devices of stand-in drivers, whose memory is the host's.
#include <several.h>

#include <atomic>
#include <thread>

using namespace jitops::cxx;

alignas(256) static int memory[1 << 18];
static void* const stream = reinterpret_cast<void*>(5);

template <class Value>
static void report(const Result<Value>& result) {
  std::printf("%d %s\n", int(result.status()), result.message().c_str());
}

static Tensor on(Device device) { return {memory, int32, device, {1}}; }

static void* allocate(void*, size_t bytes, int device, void* given) {
  std::printf("give %zu on %d for %ld\n", bytes, device, reinterpret_cast<long>(given));
  return memory;
}

namespace library = several::nothrow;

// They race to open the driver, two devices, and the code object on each.
static void launch_from_threads() {
  std::atomic<int> waiting = 8, launched = 0;
  std::vector<std::thread> threads(waiting);
  for (std::thread& thread : threads)
    thread = std::thread([&] {
      const int index = --waiting;
      while (waiting) std::this_thread::yield();
      for (int turn = 0; turn < 100; ++turn)
        launched += library::fill({}, on(Device::rocm((index + turn) % 2)), 1, 0).ok();
    });
  for (std::thread& thread : threads) thread.join();
  std::printf("%d launches from threads\n", launched.load());
}

int main() {
  launch_from_threads();
  for (Device device : {Device::cuda(1), Device::cuda(0), Device::cuda(1), Device::cuda(64), Device::rocm(0),
                        Device::rocm(2), Device::rocm(3), Device::cpu()})
    report(library::fill(stream, on(device), 1, 0));
  report(library::fill(stream, on(Device::rocm(0)), 1, 1));
  report(library::through_workspace({stream, allocate}, on(Device::cuda(1)), 16, 1));
  report(library::through_workspace(stream, on(Device::cuda(1)), 16, 1));
  report(library::stream_beside(stream, on(Device::cpu()), {on(Device::cuda(0)), on(Device::cuda(1))}));
  report(library::stream_beside(stream, on(Device::cpu()), {on(Device::cuda(0))}));
  report(library::stream_beside(stream, on(Device::cuda(0)), {}));

  const Tensor q{memory, bfloat16, Device::rocm(0), {1, 256, 1, 128}};
  Tensor out = q;
  out.data = memory + (1 << 17);
  report(library::attention({stream, allocate}, out, q, q, q, {}, {}, {}, {}, {}, {}, {}, {}, {}, 1, -1, 0,
                            false, 0, 0, false, 0));
  // The assembly would write all but the first of these as if it were that one.
  const Tensor heads{memory, bfloat16, Device::rocm(0), {2, 64, 2, 128}};
  out.shape = heads.shape;
  for (const std::vector<int64_t>& strides :
       {std::vector<int64_t>{128, 64, 1}, {64, 128, 1}, {128, 1, 2}, {256, 64, 1}}) {
    const Tensor lse{memory + (1 << 16), jitops::cxx::float32, Device::rocm(0), {2, 2, 64}, strides};
    report(library::attention_into(stream, out, lse, heads, heads, heads, {}, {}, {}, {}, {}, {}, {}, {}, {},
                                   1, -1, 0, false, 0, 0, false, 0));
  }
}
