// Each marked line goes wrong when `at` is out of range.
#include <cuda_fp16.h>
#include <jitops/gpu.h>
#include <string.h>

enum { READ, WRITE, VECTOR, SHARED, DYNAMIC, COPY, CALL };

__global__ void touch_kernel(float* x, float* out, int how, int at) {
  __shared__ float tile[8][4];
  if (threadIdx.x != 1 || blockIdx.x != 2) return;
  float* dynamic = jitops::dynamic_shared<float>();
  if (how == READ) *out = x[at];                                           // read
  if (how == WRITE) x[at] = 1;                                             // write
  if (how == VECTOR) *out = jitops::load<4>(x + at)[0];                    // vector
  if (how == SHARED) tile[1][at] = 2, *out = ((volatile float*)tile)[4];   // shared
  if (how == DYNAMIC) ((volatile float*)dynamic)[at] = 3;                  // dynamic
  if (how == COPY) memset(x, 0, at * sizeof(float));                       // copy
  if (how == CALL) atomicAdd((half*)x + at, half(1));                      // call
}

void run(float* x, jitops::MutTensor out, int how, int at) {
  jitops::launch(touch_kernel, {3, 2, 16}, x, out.data<float>(), how, at);
}

void touch(jitops::MutTensor x, jitops::MutTensor out, int how, int at) { run(x.data<float>(), out, how, at); }
JITOPS_EXPORT(touch, "x", "out", "how", "at");

void touch_item(jitops::List<jitops::MutTensor> xs, jitops::MutTensor out, int at) {
  run(xs[1].data<float>(), out, WRITE, at);
}
JITOPS_EXPORT(touch_item);

void touch_scratch(jitops::MutTensor out, int at) { run((float*)jitops::workspace(40), out, WRITE, at); }
JITOPS_EXPORT(touch_scratch);

void touch_null(jitops::MutTensor out) { run(nullptr, out, WRITE, 4); }
JITOPS_EXPORT(touch_null);

#if defined(JITOPS_CPU)
void fill_on_host(jitops::MutTensor x, int count) {
  for (int i = 0; i < count; ++i) x.data<float>()[i] = i;  // host
}
JITOPS_EXPORT(fill_on_host);
#endif
