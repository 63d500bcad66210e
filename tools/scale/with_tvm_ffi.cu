#include <tvm/ffi/container/tensor.h>
#include <tvm/ffi/extra/c_env_api.h>
#include <tvm/ffi/function.h>

#include "kernel.h"

void scale(tvm::ffi::TensorView out, tvm::ffi::TensorView x, double factor) {
  TVM_FFI_ICHECK(out.numel() == x.numel());
  launch_scale(out.data_ptr(), x.data_ptr(), factor, x.numel(),
               TVMFFIEnvGetStream(x.device().device_type, x.device().device_id));
}
TVM_FFI_DLL_EXPORT_TYPED_FUNC(scale, scale);
