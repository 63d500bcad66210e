// Exercises <jitops/gpu.h>.
#include <jitops/gpu.h>

using namespace jitops;

template <class To, class From>
__global__ void convert_kernel(To* out, const From* in) {
  int64_t first = (int64_t(blockIdx.x) * blockDim.x + threadIdx.x) * 4;
  store(out + first, from_float<To>(to_float(load<4>(in + first))));
}

template <class To, class From>
bool convert_if(MutTensor out, Tensor in) {
  if (!out.is<To>() || !in.is<From>()) return false;
  launch(convert_kernel<To, From>, {in.numel() / 256, 64}, out.data<To>(), in.data<From>());
  return true;
}

template <class... Narrow>
bool convert_any(MutTensor out, Tensor in) {
  return ((convert_if<Narrow, float>(out, in) || convert_if<float, Narrow>(out, in)) || ...);
}
JITOPS_EXPORT_AS(
    convert,
    convert_any<bfloat16, float16, float8_e4m3fn, float8_e4m3fnuz, float8_e5m2, float8_e8m0fnu, int8>);

__global__ void reduce_kernel(int* sums, int* maxima, int* rotated, const int* in) {
  int i = threadIdx.y * blockDim.x + threadIdx.x;
  sums[i] = block_reduce(in[i], Sum());
  __syncthreads();
  maxima[i] = block_reduce(in[i], Max());
  __syncthreads();
  if (block_reduce(in[i], Max(), -1000) != maxima[i]) maxima[i] = 0;
  if (block_reduce(float(in[i]), Max()) != maxima[i]) maxima[i] = 0;  // floats have an identity of their own
  rotated[i] = shuffle(in[i], (lane() + 1) % kWaveSize);
}

int reduce(MutTensor sums, MutTensor maxima, MutTensor rotated, Tensor in) {
  launch(reduce_kernel, {1, {in.size(1), in.size(0)}}, sums.data<int>(), maxima.data<int>(),
         rotated.data<int>(), in.data<int>());
  return kWaveSize;
}
JITOPS_EXPORT(reduce);

// Needs more shared memory than CUDA grants unasked. Threads that leave early must not hold up the barrier.
__global__ void reverse_kernel(int* data, int count) {
  if (threadIdx.x >= 128) return;
  int* staged = dynamic_shared<int>();
  for (int i = threadIdx.x; i < count; i += 128) staged[i] = data[i];
  __syncthreads();
  for (int i = threadIdx.x; i < count; i += 128) data[i] = staged[count - 1 - i];
}

void reverse(MutTensor data) {
  launch(reverse_kernel, {1, 256, uint32_t(data.numel() * sizeof(int))}, data.data<int>(), data.numel());
}
JITOPS_EXPORT(reverse);

__global__ void diverge_kernel() {
  if (threadIdx.x % 2)
    __syncthreads();
  else
    shuffle(0, 0);
}
void diverge() { launch(diverge_kernel, {1, 64}); }
JITOPS_EXPORT(diverge);
