// Runs a grid on the cpu archs: one block after another, each thread a fiber that yields at barriers.
#pragma once

#include <jitops/check.h>
#include <jitops/detail/simt.h>
#include <jitops/detail/simt_sanitizer.h>
#include <setjmp.h>
#include <sys/mman.h>
#include <ucontext.h>

// The compiler takes each `extern __shared__` array for a variable of another file. If the linker finds none,
// the library is built again with this macro, and with all of their names pointed here.
#if defined(JITOPS_EXTERN_SHARED)
extern "C" {
// Visible, since GNU ld mislinks an alias of a hidden thread-local. Not inline, or libraries would share it.
thread_local char jitops_extern_shared[256 * 1024]
    __attribute__((weak, visibility("default"), aligned(1024)));
// gcc may call an initialiser before it uses such a variable.
inline __attribute__((used)) void jitops_no_initialiser() {}
}
#endif

namespace jitops::simt {

class Scheduler {
 public:
  static constexpr int kMaxThreads = 1024;

  Scheduler(const JitopsLaunch& launch, void (*body)(const void*), const void* closure)
      : launch_(launch), body_(body), closure_(closure) {
    double threads = double(launch.block[0]) * launch.block[1] * launch.block[2];
    JITOPS_DETAIL_REQUIRE(JITOPS_LAUNCH_ERROR, threads >= 1 && threads <= kMaxThreads, "a block of ", threads,
                          " threads is not within 1 to ", kMaxThreads);
    JITOPS_DETAIL_REQUIRE(JITOPS_LAUNCH_ERROR, launch.grid[1] <= 65535 && launch.grid[2] <= 65535,
                          "a grid is at most 65535 blocks in y and z");
#if defined(JITOPS_EXTERN_SHARED)
    JITOPS_DETAIL_REQUIRE(JITOPS_LAUNCH_ERROR, launch.shared_bytes <= kMaxExternShared, launch.shared_bytes,
                          " bytes of dynamic shared memory are more than the limit of ", kMaxExternShared);
#endif
    threads_ = int(threads);
    mapped_bytes_ = threads_ * (kStackBytes + sizeof(Fiber)) + launch.shared_bytes + sanitizer::guard_bytes();
    void* mapped = mmap(nullptr, mapped_bytes_, PROT_READ | PROT_WRITE,
                        MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_STACK, -1, 0);
    JITOPS_DETAIL_REQUIRE(JITOPS_LAUNCH_ERROR, mapped != MAP_FAILED, "no memory for the threads' stacks");
    stacks_ = static_cast<char*>(mapped);
    fibers_ = reinterpret_cast<Fiber*>(stacks_ + threads_ * kStackBytes);
    sanitizer::raise_guard(dynamic_shared() + launch.shared_bytes);
  }
  Scheduler(const Scheduler&) = delete;
  ~Scheduler() {
    sanitizer::lower_guard(dynamic_shared() + launch_.shared_bytes);
    for (int i = 0; i < threads_; ++i) sanitizer::discard(fibers_[i].context.stack);
    munmap(stacks_, mapped_bytes_);
    fflush(stdout);  // what the kernel printed
  }

  void run_grid() {
    active() = this;
    blockDim = {launch_.block[0], launch_.block[1], launch_.block[2]};
    gridDim = {launch_.grid[0], launch_.grid[1], launch_.grid[2]};
    running.block_barrier = &block_barrier_;
    running.dynamic_shared = dynamic_shared();
    running.failure = nullptr;
    running.suspend = suspend;
    for (int i = 0; i < threads_; ++i) start_fiber(i);
    for (unsigned z = 0; z < launch_.grid[2]; ++z)
      for (unsigned y = 0; y < launch_.grid[1]; ++y)
        for (unsigned x = 0; x < launch_.grid[0]; ++x) blockIdx = {x, y, z}, run_block();
  }

 private:
  // An odd number of cache lines apart, or the tops of all stacks would compete for one cache set.
  static constexpr size_t kStackBytes = 256 * 1024 + 5 * 64;
  static constexpr uint32_t kMaxExternShared = 227 * 1024;  // as on an H100, and with room for a guard

  struct Context {
    jmp_buf registers;
    sanitizer::Stack stack;
  };

  struct alignas(64) Fiber {
    Barrier* awaited;
    unsigned awaited_generation;
    bool exited;
    Index thread;
    Context context;
  };

  char* dynamic_shared() const {
#if defined(JITOPS_EXTERN_SHARED)
    return jitops_extern_shared;
#else
    return reinterpret_cast<char*>(fibers_ + threads_);
#endif
  }

  static Scheduler*& active() {
    static thread_local Scheduler* scheduler;
    return scheduler;
  }

  // swapcontext makes a system call, so it only starts a fiber; _longjmp does all later switches.
  __attribute__((noinline)) static void switch_context(Context& from, Context& to) {
    if (!_setjmp(from.registers)) {
      sanitizer::leave(from.stack, to.stack);
      _longjmp(to.registers, 1);
    }
    sanitizer::arrive(from.stack);
  }

  static void suspend(Barrier* barrier) {
    Fiber* fiber = active()->current_;
    fiber->awaited = barrier;
    if (barrier) fiber->awaited_generation = barrier->generation;
    switch_context(fiber->context, active()->context_);
  }

  static void leave(Barrier* barrier) { --barrier->expected, barrier->release_if_complete(); }

  static void fiber_main() {
    Scheduler* self = active();
    sanitizer::arrive(self->current_->context.stack, &self->context_.stack);
    for (;;) {
      suspend(nullptr);
      self->body_(self->closure_);
      self->current_->exited = true;
      running.wave->alive &= ~(uint64_t(1) << running.lane), ++running.wave->news.generation;
      leave(&running.wave->barrier);
      leave(&self->block_barrier_);
    }
  }

  __attribute__((noinline)) void start_fiber(unsigned index) {
    current_ = &fibers_[index];
    const uint32_t* block = launch_.block;
    current_->thread = {index % block[0], index / block[0] % block[1], index / block[0] / block[1]};
    ucontext_t start;
    getcontext(&start);
    start.uc_stack.ss_sp = stacks_ + index * kStackBytes;
    start.uc_stack.ss_size = kStackBytes;
    start.uc_link = nullptr;
    makecontext(&start, fiber_main, 0);
    current_->context.stack = {start.uc_stack.ss_sp, kStackBytes};
    if (!_setjmp(context_.registers)) {
      sanitizer::leave(context_.stack, current_->context.stack);
      setcontext(&start);
    }
    sanitizer::arrive(context_.stack);
  }

  void run_block() {
    block_barrier_ = {threads_, 0, 0};
    for (int first = 0; first < threads_; first += JITOPS_WAVE_SIZE) {
      int lanes = threads_ - first < JITOPS_WAVE_SIZE ? threads_ - first : JITOPS_WAVE_SIZE;
      Wave& wave = waves_[first / JITOPS_WAVE_SIZE];
      wave.barrier = {lanes, 0, 0}, wave.news = {};
      wave.alive = ~uint64_t(0) >> (64 - lanes), wave.waiting = 0;
    }
    for (int i = 0; i < threads_; ++i) fibers_[i].exited = false;
    while (block_barrier_.expected) {
      bool progressed = false;
      for (int i = 0; i < threads_; ++i) progressed |= resume_if_ready(i);
      if (!progressed)
        running.failure = "deadlock: the threads of a block wait at different barriers or shuffles";
      JITOPS_DETAIL_REQUIRE(JITOPS_LAUNCH_ERROR, !running.failure, running.failure);
    }
  }

  bool resume_if_ready(int index) {
    Fiber* fiber = &fibers_[index];
    if (fiber->exited || (fiber->awaited && fiber->awaited->generation == fiber->awaited_generation))
      return false;
    current_ = fiber;
    threadIdx = fiber->thread;
    running.lane = index % JITOPS_WAVE_SIZE;
    running.wave = &waves_[index / JITOPS_WAVE_SIZE];
    switch_context(context_, fiber->context);
    return true;
  }

  JitopsLaunch launch_;
  void (*body_)(const void*);
  const void* closure_;
  int threads_;
  size_t mapped_bytes_;
  char* stacks_;
  Fiber* fibers_;
  Fiber* current_;
  Context context_;
  Barrier block_barrier_;
  Wave waves_[kMaxThreads / JITOPS_WAVE_SIZE];
};

template <class Body>
void run(const JitopsLaunch& launch, const Body& body) {
  Scheduler(launch, [](const void* closure) { (*static_cast<const Body*>(closure))(); }, &body).run_grid();
}

}  // namespace jitops::simt
