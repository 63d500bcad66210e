"""NVRTC, which torch's CUDA wheels carry: finding it, and what of a recipe it can build without nvcc."""

import glob
import os
import re
import sys
from typing import NamedTuple

from jitops.base import paths, settings
from jitops.base.errors import ToolchainError
from jitops.build import flags, nvcc_options
from jitops.build.inputs import digest_of
from jitops.build.recipe import DEVICE_SUFFIXES, Recipe

_PROGRAM = os.path.join(os.path.dirname(os.path.abspath(__file__)), "nvrtc_program.py")
# The folder of a workspace that has these headers, empty. jitops/nvrtc/prelude.h declares what they would.
STAND_INS_FOLDER = "stand-ins"
_C_HEADERS = ("assert", "float", "limits", "math", "stddef", "stdint", "stdio", "stdlib", "string")
STAND_INS = (
    *(name for stem in _C_HEADERS for name in (f"{stem}.h", f"c{stem}")),
    *("cuda_runtime.h", "cuda_runtime_api.h", "device_launch_parameters.h"),
)
# NVIDIA's wheels of CUDA 12 have no nvcc.
HOW_TO_GET_NVCC = (
    "`pip install 'cuda-toolkit[nvcc,cudart,cccl,crt,nvvm]==13.0.*'` installs an nvcc for drivers of CUDA 13"
)
_BUILTINS = "libnvrtc-builtins.so.[0-9]*.[0-9]*"


class Install(NamedTuple):
    library: str
    version: tuple[int, int]

    @property
    def include_directories(self) -> list[str]:
        """Where cuda.h and cuda_fp16.h are. The wheels of CUDA 12 keep them in a folder of their own."""
        top = os.path.dirname(os.path.dirname(self.library))
        places = (f"{top}/include", f"{os.path.dirname(top)}/cuda_runtime/include")
        return [place for place in places if os.path.exists(f"{place}/cuda.h")][:1]

    def replaces(self, major_of_nvcc: int) -> bool:
        """Only a version that has been timed, and whose libraries need no other driver than nvcc's."""
        return self.version[0] == major_of_nvcc >= 13 and bool(self.include_directories)


def find() -> Install:
    """torch's own, if there is one, since the driver must run that version anyway."""
    toolkits = [*filter(None, [settings.cuda_home()]), sys.prefix, "/usr/local/cuda"]
    patterns = [f"{glob.escape(top)}/{name}/{_BUILTINS}" for top in toolkits for name in ("lib64", "lib")]
    found = paths.in_wheels(f"nvidia/cu*/lib/{_BUILTINS}") or [
        p for each in patterns for p in glob.glob(each)
    ]
    installs = list(dict.fromkeys(filter(None, map(_beside, found))))
    if not installs:
        raise ToolchainError("NVRTC 12.3 or later is not installed (torch's CUDA wheels carry it)")
    torchs = _major_of_torch() if installs[1:] else None
    return next((install for install in installs if install.version[0] == torchs), installs[0])


def _beside(builtins: str) -> Install | None:
    """The library's own name has only its major version."""
    major, minor = map(int, re.findall(r"\d+", os.path.basename(builtins))[:2])
    library = os.path.realpath(os.path.join(os.path.dirname(builtins), f"libnvrtc.so.{major}"))
    return Install(library, (major, minor)) if (major, minor) >= (12, 3) and os.path.exists(library) else None


def _major_of_torch() -> int | None:
    for path in paths.in_wheels("torch/version.py")[:1]:
        with open(path, encoding="utf-8") as stream:
            if match := re.search(r"""^cuda\b.*["'](\d+)\.""", stream.read(), re.MULTILINE):
                return int(match[1])
    return None


def obstacle(recipe: Recipe) -> str | None:
    """What only nvcc can build, if there is any."""
    for source in recipe.sources:
        if source.suffix in DEVICE_SUFFIXES:
            return (
                f"NVRTC compiles no host code, so it cannot build {source.name} unless its kernels move to "
                "a file in `code_objects` and the rest to a .cpp"
            )
    for _, source in recipe.code_objects:
        if source.suffix == ".ptx":
            return f"NVRTC cannot assemble {source.name}"
    if unknown := nvcc_options.divide(recipe.flags).unknown:
        return f"NVRTC has nothing like the flag {unknown[0]!r}"
    return None


def program(install: Install) -> list[str]:
    return [sys.executable, "-I", "-S", _PROGRAM, install.library]


def digest_of_options(install: Install) -> str:
    """Of what jitops adds to a recipe, as flags.all_for() is for nvcc."""
    return digest_of([options(install, "sm_90"), flags.for_host_without_nvcc("sm_90"), STAND_INS])[:16]


def options(install: Install, arch: str) -> list[str]:
    return [
        f"--gpu-architecture=sm_{flags.sm_name(arch)}",
        # Where nvcc has --expt-relaxed-constexpr.
        "--device-as-default-execution-space",
        # It would start the driver to reach a cache of its own.
        *(["--no-cache"] if install.version >= (12, 9) else []),
        *flags.target_macros(arch),
        flags.CODE_OBJECT,
        "--pre-include=jitops/nvrtc/prelude.h",
    ]
