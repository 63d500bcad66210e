"""The process's one HIP runtime. A second copy would not know the tensors' memory or streams."""

import ctypes
import os
import re
import struct
import sys
import warnings
from functools import cache
from importlib import import_module, util

from jitops.base import rocm, torch_private
from jitops.base.errors import Error


@cache
def library() -> ctypes.CDLL:
    """The runtime that is mapped, or else the one that torch will want, or else the toolchain's."""
    if not _mapped() and _torch_is_for_rocm():
        # torch asks for its bundled copy by a name of its own, and would load it beside any other.
        import_module("torch")
    mapped = _mapped()
    try:
        path = _torchs_choice(mapped) if mapped else rocm.hip_runtime_library(rocm.rocm_root())
        runtime = ctypes.CDLL(path)
        _answer_to_usual_name(runtime, path)
    except OSError as error:
        raise Error(f"cannot load the HIP runtime: {error}") from None
    if len(mapped) > 1:
        message = f"jitops: this process has several HIP runtimes, {', '.join(mapped)}, and uses {path}"
        warnings.warn(f"{message}. Import torch before whatever loads another.", RuntimeWarning, stacklevel=1)
    return runtime


def is_in_use() -> bool:
    """Whether this process has a runtime already, or a ROCm build of torch."""
    torch = sys.modules.get("torch")
    return bool((torch and torch.version.hip) or _mapped())


def device_count() -> int:
    runtime, count = library(), ctypes.c_int()
    if runtime.hipGetDeviceCount(ctypes.byref(count)):
        runtime.hipGetLastError()  # or torch would blame its own next launch
        return 0
    return count.value


def major_version(runtime: ctypes.CDLL) -> int:
    version = ctypes.c_int()
    if status := runtime.hipRuntimeGetVersion(ctypes.byref(version)):
        raise Error(f"the HIP runtime gives no version (error {status})")
    return version.value // 10_000_000


def torch_stream(ordinal: int) -> int:
    """What torch.cuda.current_stream() wraps. Some ROCm builds' DLPack exchange API gives another stream."""
    return torch_private.raw_stream(ordinal)


def _mapped() -> list[str]:
    # Wheel repair tools add a hash to the name.
    with open("/proc/self/maps", errors="surrogateescape") as maps:
        return sorted(set(re.findall(r" (/.*/libamdhip64[-\w]*\.so[.\d]*)$", maps.read(), re.MULTILINE)))


def _torch_is_for_rocm() -> bool:
    """Told without importing it, which takes seconds."""
    spec = None if "torch" in sys.modules else util.find_spec("torch")
    if not spec or not spec.origin:
        return False
    try:
        with open(os.path.join(os.path.dirname(spec.origin), "version.py")) as version:
            return bool(re.search(r"""^hip\b.*= ['"]""", version.read(), re.MULTILINE))
    except OSError:
        return False


def _address(library: ctypes.CDLL) -> int | None:
    """Of one HIP function, in a library or what it links."""
    return ctypes.cast(getattr(library, "hipGetDevice", 0), ctypes.c_void_p).value


def _torchs_choice(mapped: list[str]) -> str:
    if extension := torch_private.extension_file():
        linked = _address(ctypes.CDLL(extension))
        return next((path for path in mapped if _address(ctypes.CDLL(path)) == linked), mapped[0])
    return mapped[0]


def _answer_to_usual_name(runtime: ctypes.CDLL, path: str) -> None:
    """An op that links HIP asks for its soname. If a bundled copy has another, that would load a second."""
    soname = f"libamdhip64.so.{major_version(runtime)}"
    try:
        ctypes.CDLL(soname, os.RTLD_NOLOAD)
    except OSError:
        # Never closed, since the dynamic linker would take a later file of this number for the same library.
        descriptor = os.memfd_create("jitops-hip-alias")
        os.write(descriptor, _alias(soname, path))
        ctypes.CDLL(f"/proc/self/fd/{descriptor}")


def _alias(soname: str, path: str) -> bytes:
    """An ELF library that only links `path`. Written out, since a node may have no compiler."""
    load, dynamic, stack, read_write = 1, 2, 0x6474E551, 6
    needs, string_table, symbol_table, own_name, end = 1, 5, 6, 14, 0
    segments_at, segment_bytes, dynamic_at, dynamic_bytes, symbol_bytes = 64, 56, 232, 80, 24
    symbols_at = dynamic_at + dynamic_bytes
    strings = b"\0" + soname.encode() + b"\0" + os.fsencode(path) + b"\0"

    def segment(kind: int, start: int, size: int, alignment: int) -> bytes:
        return struct.pack("=2I6Q", kind, read_write, start, start, start, size, size, alignment)

    with open(path, "rb") as file:
        type_and_machine = file.read(24)
    tags = {
        own_name: 1,
        needs: len(soname) + 2,
        symbol_table: symbols_at,
        string_table: symbols_at + symbol_bytes,
    }
    return b"".join(
        [
            type_and_machine,
            struct.pack("=3QI6H", 0, segments_at, 0, 0, segments_at, segment_bytes, 3, 0, 0, 0),
            segment(load, 0, symbols_at + symbol_bytes + len(strings), os.sysconf("SC_PAGESIZE")),
            segment(dynamic, dynamic_at, dynamic_bytes, 8),
            segment(stack, 0, 0, 16),  # without it, the stack would be made executable
            *(struct.pack("=2Q", *entry) for entry in [*tags.items(), (end, 0)]),
            bytes(symbol_bytes),
            strings,
        ]
    )
