// Kernels as CUDA's tutorials write them, with its headers, 16-bit floats and warpSize.
#include <cuda.h>
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>
#include <device_launch_parameters.h>
#include <jitops/gpu.h>
#include <math_constants.h>

#include <algorithm>

using namespace std;

__global__ void axpy_kernel(int n, float alpha, const half* x, half* y) {
  const half2 a = __float2half2_rn(alpha);
  const int start = threadIdx.x + blockDim.x * blockIdx.x;
  for (int i = start; i < n / 2; i += blockDim.x * gridDim.x)
    reinterpret_cast<half2*>(y)[i] = __hfma2(a, reinterpret_cast<const half2*>(x)[i], ((half2*)y)[i]);
  if (start == 0 && n % 2) y[n - 1] = __hfma(__low2half(a), x[n - 1], y[n - 1]);
}

void axpy(double alpha, jitops::Tensor x, jitops::MutTensor y) {
  jitops::launch(axpy_kernel, {2, 128}, x.numel(), alpha, x.data<half>(), y.data<half>());
}
JITOPS_EXPORT(axpy);

template <class T>
__device__ __forceinline__ T warpAllReduceSum(T val) {
  for (int mask = warpSize / 2; mask > 0; mask /= 2) val += __shfl_xor_sync(0xffffffff, val, mask);
  return val;
}

__global__ void rms_norm_kernel(__nv_bfloat162* out, const __nv_bfloat162* in, int pairs) {
  __shared__ float partial[32];
  const int lane = threadIdx.x % warpSize, warp = threadIdx.x / warpSize;
  in += blockIdx.x * pairs, out += blockIdx.x * pairs;
  float sum = 0;
  for (int i = threadIdx.x; i < pairs; i += blockDim.x) {
    float2 v = __bfloat1622float2(in[i]);
    sum += v.x * v.x + v.y * v.y;
  }
  sum = warpAllReduceSum(sum);
  if (lane == 0) partial[warp] = sum;
  __syncthreads();
  sum = warpAllReduceSum(lane < blockDim.x / warpSize ? partial[lane] : 0.0f);
  const float scale = rsqrtf(max(sum / (2 * pairs), 1e-20f));
  for (int i = threadIdx.x; i < pairs; i += blockDim.x)
    out[i] = __floats2bfloat162_rn(float(in[i].x) * scale, __bfloat162float(in[i].y) * scale);
}

void rms_norm(jitops::MutTensor out, jitops::Tensor in) {
  jitops::launch(rms_norm_kernel, {in.size(0), 96}, (__nv_bfloat162*)out.data<__nv_bfloat16>(),
                 (const __nv_bfloat162*)in.data<nv_bfloat16>(), in.size(1) / 2);
}
JITOPS_EXPORT(rms_norm);

// One atomic for all of a warp's lanes that come here together.
__device__ int atomicAggInc(int* counter, int* atomics) {
  unsigned int active = __activemask();
  int leader = __ffs(active) - 1, lane = threadIdx.x % warpSize, first = 0;
  if (lane == leader) first = atomicAdd(counter, __popc(active)), atomicAdd(atomics, 1);
  return __shfl_sync(active, first, leader) + __popc(active & ((1u << lane) - 1));
}

__global__ void filter_kernel(float* out, int* counts, const float* in, int n) {
  int i = threadIdx.x + blockIdx.x * blockDim.x;
  if (i >= n) return;
  if (in[i] > 0 && in[i] < CUDART_INF_F) out[atomicAggInc(counts, counts + 1)] = in[i];
  __syncwarp();
}

void filter(jitops::MutTensor out, jitops::MutTensor counts, jitops::Tensor in) {
  jitops::launch(filter_kernel, {(in.numel() + 127) / 128, 128}, out.data<float>(), counts.data<int>(),
                 in.data<float>(), in.numel());
}
JITOPS_EXPORT(filter);

// Into four bins, of which the last two are a pair.
template <class One, class Pair>
__global__ void scatter_kernel(One* bins) {
  atomicAdd(&bins[threadIdx.x % 3 == 0], One(1.0f));
  atomicAdd(reinterpret_cast<Pair*>(bins + 2), Pair(One(0.5f), One(-2.0f)));
}

void scatter(jitops::MutTensor bins) {
  if (bins.is<half>()) return jitops::launch(scatter_kernel<half, half2>, {2, 48}, bins.data<half>());
  jitops::launch(scatter_kernel<nv_bfloat16, nv_bfloat162>, {2, 48}, bins.data<nv_bfloat16>());
}
JITOPS_EXPORT(scatter);
