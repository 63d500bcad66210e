// Kernels as CUDA's tutorials write them, for warps of 32 and with no header of CUDA's.
#include <assert.h>
#include <jitops/gpu.h>

using jitops::launch;
using jitops::MutTensor;
using jitops::Tensor;

#define FULL_MASK 0xffffffff

__inline__ __device__ float warpReduceSum(float val) {
#pragma unroll
  for (int offset = 16; offset > 0; offset /= 2) val += __shfl_down_sync(FULL_MASK, val, offset);
  return val;
}

__inline__ __device__ float blockReduceSum(float val) {
  static __shared__ float shared[32];
  int lane = threadIdx.x % 32, wid = threadIdx.x / 32;
  val = warpReduceSum(val);
  if (lane == 0) shared[wid] = val;
  __syncthreads();
  val = threadIdx.x < blockDim.x / 32 ? shared[lane] : 0;
  return wid == 0 ? warpReduceSum(val) : val;
}

__device__ unsigned int blocks_done = 0;

// The last block to finish adds up the others' sums.
__global__ void __launch_bounds__(256)
    reduce_kernel(float* out, volatile float* partial, const float* __restrict__ in, int n) {
  __shared__ bool last;
  float sum = 0;
  for (int i = blockIdx.x * blockDim.x + threadIdx.x; i < n; i += blockDim.x * gridDim.x)
    sum += __ldg(in + i);
  sum = blockReduceSum(sum);
  if (threadIdx.x == 0) {
    partial[blockIdx.x] = sum;
    __threadfence();
    last = atomicInc(&blocks_done, gridDim.x - 1) == gridDim.x - 1;
  }
  __syncthreads();
  if (!last) return;
  __threadfence();
  sum = blockReduceSum(threadIdx.x < gridDim.x ? partial[threadIdx.x] : 0);
  if (threadIdx.x == 0) *out = sum;
}

void reduce(MutTensor out, Tensor in) {
  auto* partial = static_cast<float*>(jitops::workspace(5 * sizeof(float)));
  launch(reduce_kernel, {5, 256}, out.data<float>(), partial, in.data<float>(), in.numel());
}
JITOPS_EXPORT(reduce);

__device__ __noinline__ int warpScan(int value, int lane) {
  for (int i = 1; i <= 32; i *= 2) {
    int n = __shfl_up_sync(FULL_MASK, value, i);
    if (lane >= i) value += n;
  }
  return value;
}

__global__ void scan_kernel(int* data) {
  __shared__ int sums[32];
  int id = blockIdx.x * blockDim.x + threadIdx.x, lane = threadIdx.x & 31, warp = threadIdx.x >> 5;
  int value = warpScan(data[id], lane);
  if (lane == 31) sums[warp] = value;
  __syncthreads();
  if (warp == 0) sums[lane] = warpScan(lane < blockDim.x / 32 ? sums[lane] : 0, lane);
  __syncthreads();
  data[id] = value + (warp ? sums[warp - 1] : 0);
}

void scan(MutTensor data) { launch(scan_kernel, {data.size(0), data.size(1)}, data.data<int>()); }
JITOPS_EXPORT(scan);

template <int TILE>
__global__ void matmul_kernel(float* C, const float* A, const float* B, int M, int N, int K) {
  __shared__ __align__(16) float As[TILE][TILE];
  __shared__ float Bs[TILE][TILE];
  const dim3 t = threadIdx;
  const uint row = blockIdx.y * TILE + t.y, col = blockIdx.x * TILE + t.x;
  float acc = 0.0f;
  for (int k0 = 0; k0 < K; k0 += TILE) {
    As[t.y][t.x] = row < M && k0 + t.x < K ? A[row * K + k0 + t.x] : 0.0f;
    Bs[t.y][t.x] = col < N && k0 + t.y < K ? B[(k0 + t.y) * N + col] : 0.0f;
    __syncthreads();
    for (int k = 0; k < min(TILE, K - k0); ++k) acc = __fmaf_rn(As[t.y][k], Bs[k][t.x], acc);
    __syncthreads();
  }
  if (row < M && col < N) C[row * N + col] = acc;
}

void matmul(MutTensor c, Tensor a, Tensor b) {
  int M = a.size(0), K = a.size(1), N = b.size(1);
  dim3 blockDim(16, 16);
  dim3 gridDim((N + 15) / 16, (M + 15) / 16);
  launch(matmul_kernel<16>, {gridDim, blockDim}, c.data<float>(), a.data<float>(), b.data<float>(), M, N, K);
}
JITOPS_EXPORT(matmul);

// A warp to a row. Warps beyond the last row leave at once.
__global__ void softmax_kernel(float4* out, const float4* in, int rows, int quads) {
  int row = blockIdx.x * blockDim.y + threadIdx.y;
  if (row >= rows) return;
  in += row * quads, out += row * quads;
  float peak = -INFINITY, sum = 0;
  for (int i = threadIdx.x; i < quads; i += 32)
    peak = max(peak, fmaxf(fmaxf(in[i].x, in[i].y), fmaxf(in[i].z, in[i].w)));
  for (int bit = 16; bit; bit >>= 1) peak = fmaxf(peak, __shfl_xor_sync(~0, peak, bit));
  for (int i = threadIdx.x; i < quads; i += 32) {
    float4 v = in[i];
    v = out[i] = make_float4(__expf(v.x - peak), __expf(v.y - peak), __expf(v.z - peak), __expf(v.w - peak));
    sum += v.x + v.y + v.z + v.w;
  }
  float scale = __fdividef(1.0f, __shfl_sync(FULL_MASK, warpReduceSum(sum), 0));
  for (int i = threadIdx.x; i < quads; i += 32)
    out[i] = make_float4(out[i].x * scale, out[i].y * scale, out[i].z * scale, out[i].w * scale);
}

void softmax(MutTensor out, Tensor in) {
  launch(softmax_kernel, {(in.size(0) + 3) / 4, dim3(32, 4)}, static_cast<float4*>(out.raw_data()),
         static_cast<const float4*>(in.raw_data()), in.size(0), in.size(1) / 4);
}
JITOPS_EXPORT(softmax);

__global__ void histogram_kernel(int* bins, const uchar4* in, int quads) {
  __shared__ int local[256];
  local[threadIdx.x] = 0;
  __syncthreads();
  for (int i = blockIdx.x * blockDim.x + threadIdx.x; i < quads; i += blockDim.x * gridDim.x) {
    uchar4 v = in[i];
    atomicAdd(&local[v.x], 1), atomicAdd(&local[v.y], 1), atomicAdd(&local[v.z], 1);
    atomicAdd_block(&local[v.w], 1);
  }
  __syncthreads();
  atomicAdd(&bins[threadIdx.x], local[threadIdx.x]);
}

void histogram(MutTensor bins, Tensor in) {
  launch(histogram_kernel, {3, 256}, bins.data<int>(), static_cast<const uchar4*>(in.raw_data()),
         in.numel() / 4);
}
JITOPS_EXPORT(histogram);

__global__ void transpose_kernel(float* out, const float* in, int2 size) {
  __shared__ float tile[32][33];
  int x = blockIdx.x * 32 + threadIdx.x, y = blockIdx.y * 32 + threadIdx.y;
  for (int j = 0; j < 32; j += 8)
    if (x < size.x && y + j < size.y) tile[threadIdx.y + j][threadIdx.x] = in[(y + j) * size.x + x];
  __syncthreads();
  x = blockIdx.y * 32 + threadIdx.x, y = blockIdx.x * 32 + threadIdx.y;
  for (int j = 0; j < 32; j += 8)
    if (x < size.y && y + j < size.x) out[(y + j) * size.y + x] = tile[threadIdx.x][threadIdx.y + j];
}

void transpose(MutTensor out, Tensor in) {
  const int2 size = make_int2(in.size(1), in.size(0));
  launch(transpose_kernel, {dim3((size.x + 31) / 32, (size.y + 31) / 32), dim3(32, 8)}, out.data<float>(),
         in.data<float>(), size);
}
JITOPS_EXPORT(transpose);

__constant__ float kWeights[3] = {1, -2, 4};

__device__ float atomicMaxFloat(float* address, float value) {
  int old = __float_as_int(*address), assumed;
  do {
    assumed = old;
    old = atomicCAS((int*)address, assumed, __float_as_int(fmaxf(value, __int_as_float(assumed))));
  } while (assumed != old);
  return __int_as_float(old);
}

__global__ void stencil_peak_kernel(float* peak, const float* in, int n) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  assert(n > 2);
  if (i < n - 2) atomicMaxFloat(peak, kWeights[0] * in[i] + kWeights[1] * in[i + 1] + kWeights[2] * in[i + 2]);
  if (i == 5) printf("thread %d of %d\n", i, n);
}

void stencil_peak(MutTensor peak, Tensor in) {
  launch(stencil_peak_kernel, {(in.numel() + 63) / 64, 64}, peak.data<float>(), in.data<float>(), in.numel());
}
JITOPS_EXPORT(stencil_peak);

// Each of these is undefined on a GPU.
__global__ void misuse_kernel(int how) {
  if (how == 0) __shfl_sync(0xffff, 1, 0);
  if (how == 1) __shfl_sync(FULL_MASK, 1, 0, 12);
  if (how == 2 && threadIdx.x < 16) __syncwarp();
  if (how == 3) __trap();
  __syncthreads();
}

void misuse(int how) { launch(misuse_kernel, {1, 64}, how); }
JITOPS_EXPORT(misuse);

#define CHECK_LAYOUT(Type, bytes, alignment) \
  static_assert(sizeof(Type) == bytes && alignof(Type) == alignment)
CHECK_LAYOUT(char2, 2, 2);
CHECK_LAYOUT(uchar3, 3, 1);
CHECK_LAYOUT(char4, 4, 4);
CHECK_LAYOUT(ushort2, 4, 4);
CHECK_LAYOUT(short4, 8, 8);
CHECK_LAYOUT(int1, 4, 4);
CHECK_LAYOUT(int2, 8, 8);
CHECK_LAYOUT(float3, 12, 4);
CHECK_LAYOUT(uint4, 16, 16);
CHECK_LAYOUT(float4, 16, 16);
CHECK_LAYOUT(double2, 16, 16);
CHECK_LAYOUT(ulonglong2, 16, 16);
CHECK_LAYOUT(dim3, 12, 4);
