#include <c10/cuda/CUDAStream.h>
#include <torch/extension.h>

#include "kernel.h"

void scale(torch::Tensor out, torch::Tensor x, double factor) {
  TORCH_CHECK(out.numel() == x.numel(), "out and x differ in size");
  launch_scale(out.data_ptr<float>(), x.data_ptr<float>(), factor, x.numel(),
               c10::cuda::getCurrentCUDAStream().stream());
}
PYBIND11_MODULE(TORCH_EXTENSION_NAME, module) { module.def("scale", &scale); }
