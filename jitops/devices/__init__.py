"""The devices of this machine: their archs, and the drivers that run code on them."""

import re
import sys
from collections.abc import Callable, Iterable
from functools import cache
from typing import TYPE_CHECKING, NamedTuple

from jitops.base import archs
from jitops.base.errors import Error

if TYPE_CHECKING:
    import ctypes  # at run time only where there is a GPU, since it is slow to import

# DLPack's device types.
HOST, CUDA, ROCM = 1, 2, 10

_COMPUTE_CAPABILITY_MAJOR, _COMPUTE_CAPABILITY_MINOR = 75, 76
_POINTER_DEVICE_ORDINAL = 9


class Device(NamedTuple):
    arch: str
    ordinal: int = 0
    driver: int = 0  # dlopen's handle of the CUDA driver or HIP runtime; 0 runs on the host
    runtime_major: int = 0
    current_stream: Callable[[int], int] | None = None  # of torch's tensors, in place of DLPack's answer
    synchronous: bool = False


_host = Device("cpu")


def send_host_tensors_to(arch: str, ordinal: int = 0) -> None:
    """For tests: later first calls run host tensors on this arch, a cpu one or an emulated GPU's."""
    global _host
    if archs.backend_of(arch) == "cpu":
        _host = Device(arch)
        return
    _host = _hip_device(ordinal)._replace(synchronous=True)
    if _host.arch != arch:
        raise Error(f"device {ordinal} is a {_host.arch}, not a {arch}")


def of(device_type: int, ordinal: int) -> Device:
    """The device that DLPack names so."""
    if device_type == HOST:
        return _host
    if device_type == CUDA:
        return _cuda_device(ordinal)
    if device_type == ROCM:
        return _hip_device(ordinal)
    raise ValueError(f"jitops runs on the CPU, CUDA and ROCm, not on DLPack's device type {device_type}")


def of_managed_memory(address: int) -> int:
    """The ordinal of the GPU that allocated it. An empty array has no address, and takes the current GPU."""
    import ctypes

    driver, ordinal = _cuda_driver(), ctypes.c_int()
    if address:
        return _ask(driver.cuPointerGetAttribute, _POINTER_DEVICE_ORDINAL, ctypes.c_uint64(address))
    return 0 if driver.cuCtxGetDevice(ctypes.byref(ordinal)) else ordinal.value


def named(name: object = None) -> Device:
    """The device that torch calls `name`. By default the current GPU, or the host if there is none."""
    if name is not None and not re.fullmatch(r"cpu(:0)?|cuda(:\d+)?", str(name)):
        raise ValueError(f"{name!r} is not a device: pass 'cpu', 'cuda' or 'cuda:N'")
    kind, _, index = str(name).partition(":")
    if kind == "cpu":
        return _host
    torch = sys.modules.get("torch")
    # On a machine with both vendors' GPUs, "cuda" means those that torch was built for.
    is_nvidia = not (torch and torch.version.hip) and bool(_cuda_archs())
    if name is None and not is_nvidia and not _amd_archs():
        return _host
    ordinal = int(index or (torch.cuda.current_device() if torch and torch.cuda.is_initialized() else 0))
    try:
        # The name may be a tensor's device, so the runtime is asked even if no list has that GPU.
        return of(CUDA if is_nvidia else ROCM, ordinal)
    except Error as error:
        if is_nvidia or _amd_archs():
            raise
        raise Error("no GPU is visible") from error


def gpu_archs() -> list[str]:
    """The arch of each GPU here."""
    return _cuda_archs() + _amd_archs()


def expand_archs(texts: Iterable[str]) -> list[str]:
    """The archs in lists like "9.0;gfx950,native", each once. No text at all means `native`."""
    found: list[str] = []
    for word in re.findall(r"[^,;\s]+", " ".join(texts)) or ["native"]:
        matches = gpu_archs() if word.lower() == "native" else [archs.canonical(word)]
        if not matches:
            raise ValueError(f"no GPU is visible, so pass --arch (or arch=) with {archs.EXAMPLES}")
        found += matches
    return list(dict.fromkeys(found))


@cache
def _cuda_driver() -> "ctypes.CDLL":
    import ctypes

    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError as error:
        raise Error(f"cannot load NVIDIA's driver: {error}") from None
    if status := driver.cuInit(0):
        raise Error(f"NVIDIA's driver did not start: cuInit returned {status}")
    return driver


def _ask(function: Callable[..., int], *arguments: object) -> int:
    import ctypes

    answer = ctypes.c_int()
    if status := function(ctypes.byref(answer), *arguments):
        raise Error(f"{function.__name__}{arguments} failed with error {status}")
    return answer.value


def _cuda_device(ordinal: int) -> Device:
    driver = _cuda_driver()
    handle = _ask(driver.cuDeviceGet, ordinal)
    major = _ask(driver.cuDeviceGetAttribute, _COMPUTE_CAPABILITY_MAJOR, handle)
    minor = _ask(driver.cuDeviceGetAttribute, _COMPUTE_CAPABILITY_MINOR, handle)
    return Device(f"sm_{major}{minor}", ordinal, driver._handle, _ask(driver.cuDriverGetVersion) // 1000)


def _cuda_archs() -> list[str]:
    try:
        return [_cuda_device(ordinal).arch for ordinal in range(_ask(_cuda_driver().cuDeviceGetCount))]
    except Error:
        return []


def _hip_device(ordinal: int) -> Device:
    import ctypes

    from jitops.devices import hip_runtime

    runtime = hip_runtime.library()
    # gcnArchName moves between versions of hipDeviceProp_t, but always follows the 256 bytes of `name`.
    properties = ctypes.create_string_buffer(8192)
    status = runtime.hipGetDevicePropertiesR0600(properties, ordinal)
    arch = re.search(rb"gfx[0-9a-f]{3,4}", properties.raw[256:])
    if status or not arch:
        runtime.hipGetLastError()  # or torch would blame its own next launch
        raise Error(f"the HIP runtime gives no arch for device {ordinal} (error {status})")
    major = hip_runtime.major_version(runtime)
    return Device(arch[0].decode(), ordinal, runtime._handle, major, hip_runtime.torch_stream)


def _amd_archs() -> list[str]:
    from jitops.devices import amd_gpus, hip_runtime

    if amd_gpus.has_topology():
        return amd_gpus.visible_archs()
    if not (amd_gpus.has_device_file() or hip_runtime.is_in_use()):
        return []
    try:
        return [_hip_device(ordinal).arch for ordinal in range(hip_runtime.device_count())]
    except Error:
        return []
