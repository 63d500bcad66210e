// The host's time for calls of an exported library, and for bare launches through the same driver.
//
//   main cuda|hip DRIVER EMPTY_OBJECT [CASE CALLS]
//
// It prints each case's name, kernels and nanoseconds. With a CASE it only makes that many calls.
#include <dlfcn.h>
#include <timed.h>

#include <algorithm>
#include <chrono>
#include <fstream>
#include <functional>
#include <iterator>

#include "driver.h"  // csrc/runtime's, for the layout of CUDA's launch

namespace {

using jitops::cxx::bfloat16, jitops::cxx::float32, timed::Tensor;

constexpr size_t kSlotBytes = 8 << 20, kSlots = 16;
// Few enough that the launch queue never fills, which would time the GPU.
constexpr int kCallsPerRound = 100, kRounds = 300;

bool is_hip;
void* driver;

template <class... Arguments>
void ask(const char* in_cuda, const char* in_hip, Arguments... arguments) {
  const char* name = is_hip ? in_hip : in_cuda;
  if (!name) return;
  auto* function = reinterpret_cast<int (*)(Arguments...)>(dlsym(driver, name));
  if (!function || function(arguments...)) throw std::runtime_error(std::string(name) + " failed");
}

std::function<void()> bare_launch(const char* image, void* stream) {
  void *object, *kernel;
  ask(nullptr, "hipModuleLoadData", &object, image);
  ask("cuLibraryLoadData", nullptr, &object, image, nullptr, nullptr, 0, nullptr, nullptr, 0);
  ask("cuLibraryGetKernel", "hipModuleGetFunction", &kernel, object, "empty");
  void* launch = dlsym(driver, is_hip ? "hipModuleLaunchKernel" : "cuLaunchKernelEx");
  return [=] {
    using Hip = int(void*, int, int, int, int, int, int, int, void*, void**, void**);
    using Cuda = int(const CudaLaunchConfig*, void*, void**, void**);
    void *argument = nullptr, *arguments[] = {&argument};
    const CudaLaunchConfig config{{1, 1, 1}, {128, 1, 1}, 0, stream, nullptr, 0};
    if (is_hip ? reinterpret_cast<Hip*>(launch)(kernel, 1, 1, 1, 128, 1, 1, 0, stream, arguments, nullptr)
               : reinterpret_cast<Cuda*>(launch)(&config, kernel, arguments, nullptr))
      throw std::runtime_error("the bare launch failed");
  };
}

size_t kernels_of(const std::function<void()>& call, void* stream) {
  void* graph;
  size_t nodes;
  ask("cuStreamBeginCapture_v2", "hipStreamBeginCapture", stream, 0);
  call();
  ask("cuStreamEndCapture", "hipStreamEndCapture", stream, &graph);
  ask("cuGraphGetNodes", "hipGraphGetNodes", graph, nullptr, &nodes);
  return nodes;
}

double median_nanoseconds(const std::function<void()>& call, void* stream) {
  std::vector<double> rounds;
  for (int round = 0; round < kRounds; ++round) {
    ask("cuStreamSynchronize", "hipStreamSynchronize", stream);
    const auto start = std::chrono::steady_clock::now();
    for (int i = 0; i < kCallsPerRound; ++i) call();
    rounds.push_back(std::chrono::nanoseconds(std::chrono::steady_clock::now() - start).count());
  }
  std::sort(rounds.begin(), rounds.end());
  return rounds[kRounds / 2] / kCallsPerRound;
}

}  // namespace

int main(int count, char** arguments) try {
  is_hip = arguments[1] == std::string_view("hip");
  if (!(driver = dlopen(arguments[2], RTLD_NOW))) throw std::runtime_error(dlerror());
  std::ifstream file(arguments[3], std::ios::binary);
  const std::string image(std::istreambuf_iterator<char>(file), {});

  void *primary = nullptr, *stream = nullptr;
  char* memory;
  ask("cuInit", "hipInit", 0);
  ask("cuDevicePrimaryCtxRetain", nullptr, &primary, 0);
  ask("cuCtxPushCurrent_v2", nullptr, primary);
  ask("cuStreamCreate", "hipStreamCreateWithFlags", &stream, 1);
  ask("cuMemAlloc_v2", "hipMalloc", &memory, kSlots * kSlotBytes);
  ask("cuMemsetD8_v2", "hipMemset", memory, 0, kSlots * kSlotBytes);
  ask("cuCtxSynchronize", "hipDeviceSynchronize");

  // The first slot is the workspace, as from a pool that costs nothing.
  const timed::Context context{
      stream, [](void* slot, size_t bytes, int, void*) { return bytes <= kSlotBytes ? slot : nullptr; },
      memory};
  auto tensor = [&](std::vector<int64_t> shape, timed::DType dtype = bfloat16) {
    std::vector<int64_t> strides(shape.size(), 1);
    for (size_t i = shape.size() - 1; i; --i) strides[i - 1] = strides[i] * shape[i];
    const auto device = is_hip ? timed::Device::rocm() : timed::Device::cuda();
    return Tensor{memory += kSlotBytes, dtype, device, shape, strides};
  };
  auto rows = [&] { return tensor({1, 128, 8, 128}); };
  const Tensor q = rows(), k = rows(), v = rows(), out = rows(), dout = rows(), dq = rows(), dk = rows();
  const Tensor dv = rows(), lse = tensor({1, 8, 128}, float32), freqs = tensor({128, 128}, float32);

  const std::pair<std::string, std::function<void()>> cases[] = {
      {"bare", bare_launch(image.data(), stream)},
      {"rope_1c",
       [&] {
         timed::rope_1c(context, dq, q, freqs, {}, {}, {}, {}, {}, 1, 1, 0, 0, false, false, false, false, 0);
       }},
      {"attention_into",
       [&] {
         timed::attention_into(context, out, lse, q, k, v, {}, {}, {}, {}, {}, {}, {}, {}, {}, 0.1, -1, 0,
                               false, 0, 0, false, 0);
       }},
      {"attention_backward_into", [&] {
         timed::attention_backward_into(context, dq, dk, dv, {}, {}, dout, {}, out, lse, q, k, v, {}, {}, {},
                                        {}, {}, {}, {}, {}, {}, 0.1, -1, 0, false, 0, 0, false, 0);
       }}};
  for (const auto& [name, call] : cases) {
    call();
    if (count == 4)
      std::printf("%s %zu %.1f\n", name.c_str(), kernels_of(call, stream), median_nanoseconds(call, stream));
    else if (name == arguments[4])
      for (int left = std::atoi(arguments[5]); left; --left) call();
  }
  ask("cuStreamSynchronize", "hipStreamSynchronize", stream);
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
