// Uses two exported libraries. Its argument names what to try, and it prints what came of that.
#include <ATen/dlpack.h>
#include <first.h>
#include <second.h>

#include <atomic>
#include <iostream>
#include <thread>

using namespace jitops::cxx;

namespace {

constexpr Device cpu = Device::cpu();
float memory[4096];

template <class Value>
void report(const Result<Value>& result) {
  if (!result.ok())
    std::cout << "status " << int(result.status()) << ": " << result.message() << "\n";
  else if constexpr (std::is_arithmetic_v<Value>)
    std::cout << result.value() << "\n";
  else
    std::cout << "ok\n";
}

template <class Number>
void print(const Number* values, int count) {
  for (int i = 0; i < count; ++i) std::cout << values[i] << (i + 1 < count ? " " : "\n");
}

void* from_heap(void* count, size_t bytes, int, void*) {
  return ++*static_cast<int*>(count), std::aligned_alloc(256, (bytes | 255) + 1);
}

// A call of `which` for each line of the input.
void table() {
  int x_bits, y_bits, has_bias;
  int64_t rows, width, y_rows, mode;
  double cap;
  for (std::string how;
       std::cin >> x_bits >> y_bits >> rows >> width >> y_rows >> has_bias >> mode >> cap >> how;) {
    const Tensor x{memory, DType(2, x_bits), cpu, {rows, width}}, y{memory, DType(2, y_bits), cpu, {y_rows}};
    report(first::nothrow::which({}, x, y, has_bias ? std::optional<View>(y) : std::nullopt, mode, cap, how));
  }
}

void kinds() {
  double echoed[9];
  float a[] = {1, -2, 3}, b[] = {10, 20, 30}, sum[3];
  const Tensor echo{echoed, float64, cpu, {9}}, out{sum, float32, cpu, {3}};
  const Tensor x{a, float32, cpu, {3}}, y{b, float32, cpu, {3}};
  first::echo({}, echo, x);
  print(echoed, 9);
  first::echo({}, echo, x, "bc", bfloat16, 5, 1.5, false, int8, "note", {3, 4, 5}, std::nullopt);
  print(echoed, 9);
  first::weighted_sum({}, out, {x, y}, std::vector<double>{2, 0.5});
  print(sum, 3);
  first::add_to_each({}, std::vector<View>{out, y}, x);
  print(sum, 3), print(b, 3);
  first::add_table({}, out, y, x);
  print(a, 3);
  report(first::nothrow::rows_twice({}, x, 1));

  int64_t shape[] = {2};
  a[1] = -1;
  const DLTensor tail{a, {kDLCPU, 0}, 1, {kDLFloat, 32, 1}, shape, nullptr, sizeof(float)};
  int allocations = 0;
  const Tensor found = first::positives({nullptr, from_heap, &allocations, from_heap}, tail);
  print(static_cast<float*>(found.data), found.shape.at(0));
  std::cout << allocations << "\n";
}

void misuses() {
  const Tensor x{memory, float32, cpu, {2}}, half{memory, float16, cpu, {2}};
  auto misuse = [](const Context& context, const View& x, const std::optional<View>& y, int64_t count) {
    return first::nothrow::misuse(context, float16, 32, "max", x, y, count);
  };
  report(misuse({}, half, x, 1)), report(misuse({}, x, {}, 1));
  report(misuse({}, x, x, int64_t(1) << 40)), report(misuse({}, x, x, -1));
  try {
    first::misuse({}, float16, 32, "max", half, x, 1);
  } catch (const first::Error& error) {
    report(Result<void>(error.status(), error.what()));
  }

  report(misuse({}, x, x, 1));
  report(first::nothrow::misuse({}, float16, 33, "max", x, x, 1));
  report(misuse({}, Tensor{nullptr, float32, cpu, {2}}, x, 1));
  report(misuse({}, x, Tensor{memory, float32, cpu, {-2}}, 1));
  report(misuse({}, x, Tensor{memory, float32, cpu, {2, 2}, {1}}, 1));
  report(misuse({}, Tensor{memory, float32, {7, 0}, {2}}, x, 1));
  report(first::nothrow::which({}, Tensor{memory, float32, cpu, {}}, x, {}, 0));
  report(first::nothrow::weighted_sum({}, x, {x, half}, {1, 1}));
  report(first::nothrow::positives({}, x)), report(first::nothrow::returns_its_argument({}, x));
  report(misuse({nullptr, [](void*, size_t, int, void*) -> void* { return nullptr; }}, x, x, 1));
  report(misuse({nullptr, [](void*, size_t, int, void*) -> void* { return (char*)memory + 1; }}, x, x, 1));
  report(
      misuse({nullptr, [](void*, size_t, int, void*) -> void* { throw std::runtime_error("pool is dry"); }},
             x, x, 1));
}

// Each thread makes its first calls at once, and has tensors, failures and both libraries to keep apart.
void threads() {
  constexpr int kThreads = 8;
  std::atomic<int> waiting = kThreads, right = 0;
  std::vector<std::thread> all;
  for (int index = 0; index < kThreads; ++index)
    all.emplace_back([&, index] {
      for (--waiting; waiting;) std::this_thread::yield();
      for (int turn = 0; turn < 100; ++turn) {
        float in[] = {float(index), float(turn)}, sum[2];
        const Tensor x{in, float32, cpu, {2}}, out{sum, float32, cpu, {2}};
        first::weighted_sum({}, out, {x, x}, {1, 2});
        const auto refused = first::nothrow::misuse({}, float32, 16, "sum", x, x, -1 - index);
        right += sum[0] == 3 * index && sum[1] == 3 * turn && second::which({}) == 2 &&
                 refused.message().find(" -" + std::to_string(1 + index) + " bytes") != std::string::npos;
      }
    });
  for (std::thread& thread : all) thread.join();
  std::cout << right << "\n";
}

void both() {
  const Tensor x{memory, float32, cpu, {1, 1}};
  report(first::nothrow::which({}, x, x, {}, 0)), report(second::nothrow::which({}));
  report(second::nothrow::delete_({}, 3));
}

}  // namespace

int main(int, char** arguments) {
  const std::pair<std::string_view, void (*)()> all[] = {
      {"table", table}, {"kinds", kinds}, {"misuses", misuses}, {"threads", threads}, {"both", both}};
  for (auto [name, function] : all)
    if (name == arguments[1]) function();
}
