// The roles of warps, and the barriers by which they hand each other shared memory.
#pragma once

#include <jitops/device.h>
#include <jitops/sm90/tensor_map.h>

namespace jitops::sm90 {

JITOPS_DEVICE uint32_t shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

// The block's dynamic shared memory, aligned as swizzled tiles need.
template <class Layout>
JITOPS_DEVICE Layout& shared_layout() {
  extern __shared__ __align__(1024) char jitops_sm90_shared[];
  return *reinterpret_cast<Layout*>(jitops_sm90_shared);
}

// The shuffle tells the compiler that all lanes agree, so what follows from it stays in uniform registers.
JITOPS_DEVICE int uniform(int value) { return __shfl_sync(~0u, value, 0); }
JITOPS_DEVICE int warp_index() { return uniform(threadIdx.x / 32); }
JITOPS_DEVICE int lane_index() { return threadIdx.x % 32; }

// True in one lane of a converged warp, the same one each time.
JITOPS_DEVICE bool is_elected() {
  uint32_t elected;
  asm volatile("{.reg .pred p; elect.sync _|p, 0xffffffff; selp.b32 %0, 1, 0, p;}" : "=r"(elected));
  return elected;
}

// A whole warpgroup gives up registers, or takes those that another gave up.
template <int Count>
JITOPS_DEVICE void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Count));
}
template <int Count>
JITOPS_DEVICE void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Count));
}

// Shows this thread's writes of shared memory to the copy engine and the tensor cores.
JITOPS_DEVICE void publish_shared() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// A phase ends once all arrivals, and all the bytes that they announced, are in.
class Barrier {
 public:
  JITOPS_DEVICE void init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(arrivals) : "memory");
  }
  JITOPS_DEVICE void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address()) : "memory");
  }
  JITOPS_DEVICE void arrive_as_warp() {
    __syncwarp();
    if (is_elected()) arrive();
  }
  JITOPS_DEVICE void arrive_expecting(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address()), "r"(bytes)
                 : "memory");
  }
  JITOPS_DEVICE void wait(uint32_t parity) {
    asm volatile(
        "{.reg .pred p; again: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @!p bra again;}" ::"r"(
            address()),
        "r"(parity)
        : "memory");
  }
  // Whether wait() would return at once. If so, this counts as that wait.
  JITOPS_DEVICE bool has_ended(uint32_t parity) {
    uint32_t ended;
    asm volatile(
        "{.reg .pred p; mbarrier.test_wait.parity.shared::cta.b64 p, [%1], %2; selp.b32 %0, 1, 0, p;}"
        : "=r"(ended)
        : "r"(address()), "r"(parity)
        : "memory");
    return ended;
  }
  JITOPS_DEVICE uint32_t address() const { return shared_address(this); }

 private:
  uint64_t state_;
};

// Guards a ring of buffers. Writers and readers each count their steps from 0.
template <int Stages>
class Pipeline {
 public:
  static JITOPS_DEVICE uint32_t stage(uint32_t step) { return step % Stages; }

  // By one thread, ahead of a publish_shared() and a __syncthreads().
  JITOPS_DEVICE void init(int writers, int readers) {
    for (int i = 0; i < Stages; ++i) full_[i].init(writers), empty_[i].init(readers);
  }

  // Waits until the step's buffer may be written. The writer then arrives at the barrier that it gets.
  JITOPS_DEVICE Barrier& acquire(uint32_t step) {
    empty_[stage(step)].wait(~(step / Stages) & 1);
    return full_[stage(step)];
  }
  // Waits until it may be read, and returns its index.
  JITOPS_DEVICE uint32_t await(uint32_t step) {
    full_[stage(step)].wait(step / Stages & 1);
    return stage(step);
  }
  // If so, await() is not needed.
  JITOPS_DEVICE bool is_full(uint32_t step) { return full_[stage(step)].has_ended(step / Stages & 1); }
  // Where readers arrive when they are done with it.
  JITOPS_DEVICE Barrier& vacancy(uint32_t step) { return empty_[stage(step)]; }
  JITOPS_DEVICE void release(uint32_t step) { vacancy(step).arrive_as_warp(); }

 private:
  Barrier full_[Stages], empty_[Stages];
};

// A __syncthreads() for some whole warps. Each set of them needs a `name` of its own, from 1 to 15.
template <int Threads>
JITOPS_DEVICE void meet(int name) {
  asm volatile("bar.sync %0, %1;" ::"r"(name), "n"(Threads) : "memory");
}

// Warpgroups take the tensor cores in turn, so that one's products run while the others do arithmetic.
template <int Groups>
class Turns {
 public:
  JITOPS_DEVICE explicit Turns(int group) : group_(group) {
    if (group == Groups - 1) pass();
  }
  // Barrier 0 is __syncthreads()'s.
  JITOPS_DEVICE void take() const { meet<2 * kWarpgroupThreads>(1 + group_); }
  JITOPS_DEVICE void pass() const {
    asm volatile("bar.arrive %0, %1;" ::"r"(group_ == Groups - 1 ? 1 : 2 + group_), "n"(2 * kWarpgroupThreads)
                 : "memory");
  }

 private:
  int group_;
};

}  // namespace jitops::sm90
