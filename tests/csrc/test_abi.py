"""The launcher declares parts of DLPack, CUDA and HIP itself. They must agree with the real headers."""

import subprocess
from pathlib import Path

import pytest
import torch

from jitops import devices
from jitops.base import paths
from jitops.build import commands, toolchains
from jitops.loader import arrays, element_types

needs_exchange_api = pytest.mark.skipif(
    not hasattr(torch.Tensor, "__dlpack_c_exchange_api__"), reason="this torch's dlpack.h is too old"
)


def assert_compiles(tmp_path, backend, headers, equal, structs):
    claims = [*equal]
    for ours, theirs, fields in structs:
        claims.append((f"sizeof({ours})", f"sizeof({theirs})"))
        claims += [(f"offsetof({ours}, {a})", f"offsetof({theirs}, {b})") for a, b in fields.items()]
    lines = [f"#include <{header}>" for header in ["stddef.h", *headers]]
    lines += [f"static_assert(long({a}) == long({b}));" for a, b in claims]
    (tmp_path / "claims.cpp").write_text("\n".join(lines))
    toolchain = toolchains.find(backend)
    includes = [f"-I{path}" for path in (paths.INCLUDE, paths.CSRC, Path(torch.__file__).parent / "include")]
    system = commands.system_flags(toolchain, device_language=False)
    options = ["-std=c++17", "-fsyntax-only", "-D__HIP_PLATFORM_AMD__", *includes, *system]
    result = subprocess.run(
        [*toolchain.host, *options, tmp_path / "claims.cpp"], capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr


def folded(pointer):
    """The compilers' own way to make a constant of a cast pointer."""
    return f"__builtin_constant_p(long({pointer})) ? long({pointer}) : -1"


@needs_exchange_api
def test_dlpack(tmp_path):
    devices_ = {
        "CPU": "CPU",
        "CUDA": "CUDA",
        "CUDA_HOST": "CUDAHost",
        "CUDA_MANAGED": "CUDAManaged",
        "ROCM": "ROCM",
    }
    devices_ |= {"ROCM_HOST": "ROCMHost", "COMPLEX": "Complex", "UINT": "UInt"}
    codes = {name: name for name in ("Int", "UInt", "Float", "Bfloat", "Complex", "Bool")}
    codes |= {
        name.capitalize(): f"Float8_{name}" for name in ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu")
    }
    equal = [
        *((f"DLPACK_{ours}", f"kDL{theirs}") for ours, theirs in devices_.items()),
        *((f"jitops::DType::k{ours}", f"kDL{theirs}") for ours, theirs in codes.items()),
        *zip((devices.HOST, devices.CUDA, devices.ROCM), ("kDLCPU", "kDLCUDA", "kDLROCM"), strict=True),
        *((ours, "DLPACK_FLAG_BITMASK_READ_ONLY") for ours in ("DLPACK_READ_ONLY", arrays.READ_ONLY)),
        *((ours, "DLPACK_FLAG_BITMASK_IS_COPIED") for ours in ("DLPACK_IS_COPIED", arrays.IS_COPIED)),
        *((code, f"kDL{name.capitalize()}") for name, code in element_types.FP8_CODES.items()),
        (0, "offsetof(DLManagedTensor, dl_tensor)"),
    ]
    tensor = {
        name: name for name in ("data", "ndim", "dtype.code", "dtype.bits", "shape", "strides", "byte_offset")
    }
    exchange = {
        "allocate": "managed_tensor_allocator",
        "view_of_object": "dltensor_from_py_object_no_sync",
        "current_stream": "current_work_stream",
        "managed_from_object": "managed_tensor_from_py_object_no_sync",
    }
    structs = [
        (
            "JitopsTensor",
            "DLTensor",
            tensor | {name: f"device.{name}" for name in ("device_type", "device_id")},
        ),
        (
            "DlpackManaged",
            "DLManagedTensorVersioned",
            {"deleter": "deleter", "flags": "flags", "tensor": "dl_tensor"},
        ),
        ("DlpackExchange", "DLPackExchangeAPI", exchange),
    ]
    assert_compiles(tmp_path, "cpu", ["ATen/dlpack.h", "python/dlpack.h", "jitops/dtype.h"], equal, structs)


@pytest.mark.toolchain("cuda")
def test_cuda(tmp_path):
    equal = [
        ("CUDA_MULTIPROCESSOR_COUNT", "CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT"),
        ("CUDA_MAX_DYNAMIC_SHARED", "CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES"),
        ("CUDA_PROGRAMMATIC_SERIALIZATION", "CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION"),
        ("CUDA_POINTER_ON_DEVICE", "CU_POINTER_ATTRIBUTE_DEVICE_POINTER"),
        ("CUDA_POINTER_MEMORY_TYPE", "CU_POINTER_ATTRIBUTE_MEMORY_TYPE"),
        ("CUDA_HOST_MEMORY", "CU_MEMORYTYPE_HOST"),
        ("CUDA_NOT_SUPPORTED", "CUDA_ERROR_NOT_SUPPORTED"),
        (devices._COMPUTE_CAPABILITY_MAJOR, "CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR"),
        (devices._COMPUTE_CAPABILITY_MINOR, "CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR"),
        (devices._POINTER_DEVICE_ORDINAL, "CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL"),
    ]
    config = {
        "block": "blockDimX",
        "shared_bytes": "sharedMemBytes",
        "stream": "hStream",
        "attributes": "attrs",
    }
    structs = [
        (
            "CudaLaunchAttribute",
            "CUlaunchAttribute",
            {"value": "value.programmaticStreamSerializationAllowed"},
        ),
        ("CudaLaunchConfig", "CUlaunchConfig", config | {"attribute_count": "numAttrs"}),
    ]
    assert_compiles(tmp_path, "cuda", ["cuda.h", "runtime/driver.h"], equal, structs)


@pytest.mark.toolchain("hip")
def test_hip(tmp_path):
    equal = [
        ("HIP_MULTIPROCESSOR_COUNT", "hipDeviceAttributeMultiprocessorCount"),
        ("HIP_COPY_ANY_WAY", "hipMemcpyDefault"),
        ("HIP_NOT_SUPPORTED", "hipErrorNotSupported"),
        ("HIP_BUFFER_POINTER", folded("HIP_LAUNCH_PARAM_BUFFER_POINTER")),
        ("HIP_BUFFER_SIZE", folded("HIP_LAUNCH_PARAM_BUFFER_SIZE")),
        ("HIP_EXTRA_END", folded("HIP_LAUNCH_PARAM_END")),
        ("offsetof(hipDeviceProp_tR0600, name) + sizeof(hipDeviceProp_tR0600::name)", 256),
        ("sizeof(hipDeviceProp_tR0600) <= 8192", 1),
        ("HIP_VERSION / 10000000", "HIP_VERSION_MAJOR"),
    ]
    assert_compiles(tmp_path, "hip", ["hip/hip_runtime_api.h", "runtime/driver.h"], equal, [])
