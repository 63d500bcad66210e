// Runs a grid on the cpu archs: one block after another, each thread a fiber that yields at barriers.
#pragma once

#include <jitops/check.h>
#include <jitops/detail/simt.h>
#include <setjmp.h>
#include <sys/mman.h>
#include <ucontext.h>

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
    threads_ = int(threads);
    mapped_bytes_ = threads_ * (kStackBytes + sizeof(Fiber)) + launch.shared_bytes;
    void* mapped = mmap(nullptr, mapped_bytes_, PROT_READ | PROT_WRITE,
                        MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_STACK, -1, 0);
    JITOPS_DETAIL_REQUIRE(JITOPS_LAUNCH_ERROR, mapped != MAP_FAILED, "no memory for the threads' stacks");
    stacks_ = static_cast<char*>(mapped);
    fibers_ = reinterpret_cast<Fiber*>(stacks_ + threads_ * kStackBytes);
  }
  Scheduler(const Scheduler&) = delete;
  ~Scheduler() { munmap(stacks_, mapped_bytes_); }

  void run_grid() {
    active() = this;
    running.block_size = {launch_.block[0], launch_.block[1], launch_.block[2]};
    running.grid_size = {launch_.grid[0], launch_.grid[1], launch_.grid[2]};
    running.block_barrier = &block_barrier_;
    running.dynamic_shared = fibers_ + threads_;
    running.suspend = suspend;
    for (int i = 0; i < threads_; ++i) start_fiber(i);
    for (unsigned z = 0; z < launch_.grid[2]; ++z)
      for (unsigned y = 0; y < launch_.grid[1]; ++y)
        for (unsigned x = 0; x < launch_.grid[0]; ++x) running.block = {x, y, z}, run_block();
  }

 private:
  // An odd number of cache lines apart, or the tops of all stacks would compete for one cache set.
  static constexpr size_t kStackBytes = 256 * 1024 + 5 * 64;

  struct alignas(64) Fiber {
    Barrier* awaited;
    unsigned awaited_generation;
    bool exited;
    Index thread;
    jmp_buf context;
  };

  static Scheduler*& active() {
    static thread_local Scheduler* scheduler;
    return scheduler;
  }

  // swapcontext makes a system call, so it only starts a fiber; _longjmp does all later switches.
  __attribute__((noinline)) static void switch_context(jmp_buf from, jmp_buf to) {
    if (!_setjmp(from)) _longjmp(to, 1);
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
    for (;;) {
      suspend(nullptr);
      self->body_(self->closure_);
      self->current_->exited = true;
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
    if (!_setjmp(context_)) setcontext(&start);
  }

  void run_block() {
    block_barrier_ = {threads_, 0, 0};
    for (int first = 0; first < threads_; first += JITOPS_WAVE_SIZE) {
      int lanes = threads_ - first < JITOPS_WAVE_SIZE ? threads_ - first : JITOPS_WAVE_SIZE;
      waves_[first / JITOPS_WAVE_SIZE].barrier = {lanes, 0, 0};
    }
    for (int i = 0; i < threads_; ++i) fibers_[i].exited = false;
    while (block_barrier_.expected) {
      bool progressed = false;
      for (int i = 0; i < threads_; ++i) progressed |= resume_if_ready(i);
      JITOPS_DETAIL_REQUIRE(JITOPS_LAUNCH_ERROR, progressed,
                            "deadlock: the threads of a block wait at different barriers or shuffles");
    }
  }

  bool resume_if_ready(int index) {
    Fiber* fiber = &fibers_[index];
    if (fiber->exited || (fiber->awaited && fiber->awaited->generation == fiber->awaited_generation))
      return false;
    current_ = fiber;
    running.thread = fiber->thread;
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
  jmp_buf context_;
  Barrier block_barrier_;
  Wave waves_[kMaxThreads / JITOPS_WAVE_SIZE];
};

template <class Body>
void run(const JitopsLaunch& launch, const Body& body) {
  Scheduler(launch, [](const void* closure) { (*static_cast<const Body*>(closure))(); }, &body).run_grid();
}

}  // namespace jitops::simt
