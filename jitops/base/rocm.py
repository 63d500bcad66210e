"""Where ROCm is installed, which both the build and the HIP runtime need to know."""

import glob
import os
import re
import shutil

from jitops.base import paths, settings
from jitops.base.errors import ToolchainError

_STOCK_ROCM = "/opt/rocm"


def rocm_root() -> str:
    if root := settings.rocm_path():
        return root
    hipcc = shutil.which("hipcc")
    beside_hipcc = [os.path.dirname(os.path.dirname(os.path.realpath(hipcc)))] if hipcc else []
    # Several releases installed side by side have no plain /opt/rocm.
    releases = sorted(glob.glob(f"{_STOCK_ROCM}-[0-9]*"), key=_numbers_in, reverse=True)
    # The wheels come first, as in torch: where they are installed, theirs is the runtime that it runs.
    for root in [
        *paths.in_wheels("_rocm_sdk_core*"),
        *beside_hipcc,
        _STOCK_ROCM,
        f"{_STOCK_ROCM}/core",
        *releases,
    ]:
        # A ROCm that only runs programs, or a distribution's in /usr, must not hide a whole one.
        if os.path.isfile(os.path.join(root, "include", "hip", "hip_version.h")) and _clang_in(root):
            return root
    raise ToolchainError(
        "ROCm's clang and HIP headers are not in the rocm-sdk wheels, beside a hipcc on PATH or in /opt/rocm "
        "(install them, or set ROCM_PATH)"
    )


def _numbers_in(text: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", text)]


def hip_runtime_library(root: str) -> str:
    found = sorted(glob.glob(os.path.join(glob.escape(root), "lib", "libamdhip64.so*")), key=len)
    if not found:
        raise ToolchainError(f"{root} has no lib/libamdhip64.so (set ROCM_PATH to a whole ROCm)")
    return found[0]


def _clang_in(root: str) -> str | None:
    return shutil.which(f"{root}/lib/llvm/bin/clang++") or shutil.which(f"{root}/llvm/bin/clang++")


def clang(root: str) -> str:
    if path := _clang_in(root):
        return path
    raise ToolchainError(f"{root} has no llvm/bin/clang++ (set ROCM_PATH to a whole ROCm)")


def hip_version(root: str) -> str:
    header = os.path.join(root, "include", "hip", "hip_version.h")
    try:
        with open(header, errors="replace") as stream:
            return ".".join(re.findall(r"#define HIP_VERSION_(?:MAJOR|MINOR|PATCH) +(\d+)", stream.read()))
    except OSError as error:
        raise ToolchainError(
            f"cannot read {header}: {error.strerror} (set ROCM_PATH to a whole ROCm)"
        ) from None
