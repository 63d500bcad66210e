"""Every environment variable that jitops reads. Each is read when it is needed, never at import."""

import os
import re
import warnings

from jitops.base.errors import BuildError

_NVCC_FLAGS = ("NVCC_APPEND_FLAGS", "NVCC_PREPEND_FLAGS")  # the first has the last word
_CUDA_FLAGS = (*reversed(_NVCC_FLAGS), "PTXAS_FLAGS", "CUDAFE_FLAGS")
_CCBIN = r"""(?:^|\s)(?:-ccbin|--compiler-bindir)(?:=|\s+)("[^"]*"|'[^']*'|\S+)"""


def _text(name: str) -> str | None:
    return os.environ.get(name) or None


def _path(text: str) -> str:
    try:
        return os.path.abspath(os.path.expanduser(text))
    except FileNotFoundError:
        raise BuildError(
            f"the path {text!r} is relative, and the working directory has been deleted"
        ) from None


def _switch(name: str) -> bool:
    return bool(_choice(name))


def _choice(name: str) -> bool | None:
    value = os.environ.get(name, "")
    word = value.strip().lower()
    if word in ("1", "true", "on", "yes", "0", "false", "off", "no"):
        return word in ("1", "true", "on", "yes")
    if word:
        warnings.warn(f"{name}={value!r} is ignored: use 1, true, on, yes or their opposites", stacklevel=1)
    return None


def _command(name: str) -> list[str]:
    if not (text := _text(name)):
        return []
    if os.path.isfile(text):
        return [text]
    import shlex  # not above, where it would slow every first call

    try:
        return shlex.split(text)
    except ValueError as error:
        raise ValueError(f"{name}={text!r} is not a command: {error}") from None


def cache_dir() -> str:
    if found := cache_dir_or_none():
        return found
    raise BuildError("this user has no home directory to keep the cache in: set JITOPS_CACHE_DIR")


def cache_dir_or_none() -> str | None:
    if chosen := _text("JITOPS_CACHE_DIR"):
        return _path(chosen)
    import platformdirs

    try:
        default = platformdirs.user_cache_dir("jitops")
    except RuntimeError:  # older versions leave the ~ in place instead
        return None
    return default if os.path.isabs(default) else None


def prebuilt_dirs() -> list[str]:
    text = _text("JITOPS_PREBUILT") or ""
    # One directory's own name may hold the separator.
    return [_path(part) for part in ([text] if os.path.isdir(text) else text.split(os.pathsep)) if part]


def no_build() -> bool:
    return _switch("JITOPS_NO_BUILD")


def fallback() -> bool:
    return _switch("JITOPS_FALLBACK")


def verbose() -> bool:
    return _switch("JITOPS_VERBOSE")


def prefers_nvrtc() -> bool | None:
    """None leaves the choice to jitops."""
    return _choice("JITOPS_NVRTC")


def debug() -> bool:
    return _switch("JITOPS_DEBUG")


def record_file() -> str | None:
    return _path(text) if (text := _text("JITOPS_RECORD")) else None


def no_tuning() -> bool:
    return _switch("JITOPS_NO_TUNING")


def is_vllm_selected() -> bool:
    return _switch("JITOPS_VLLM")


def compiler_launcher() -> list[str]:
    return _command("JITOPS_COMPILER_LAUNCHER")


def cxx() -> list[str]:
    return _command("CXX")


def nvcc_host_compiler() -> tuple[str, str] | None:
    """The variable that chooses one, and the program or directory that it names."""
    for name in _NVCC_FLAGS:
        if (flags := _text(name)) and (chosen := re.findall(_CCBIN, flags)):
            return name, chosen[-1].strip("'\"")
    return ("NVCC_CCBIN", text) if (text := _text("NVCC_CCBIN")) else None


def is_nvcc_configured() -> bool:
    return any(map(_text, (*_CUDA_FLAGS, "NVCC_CCBIN")))


def variable(name: str) -> str:
    """For those that jitops only passes on or compares, such as LD_PRELOAD and LIBRARY_PATH."""
    return _text(name) or ""


def cuda_home() -> str | None:
    return _path(text) if (text := _text("CUDA_HOME")) else None


def rocm_path() -> str | None:
    return _path(text) if (text := _text("ROCM_PATH") or _text("ROCM_HOME")) else None


def hip_device_libraries() -> str | None:
    return _text("HIP_DEVICE_LIB_PATH")


def rocr_visible_devices() -> str | None:
    """Here and in hip_visible_devices(), an empty value hides every GPU."""
    return os.environ.get("ROCR_VISIBLE_DEVICES")


def hip_visible_devices() -> str | None:
    return os.environ.get("HIP_VISIBLE_DEVICES", os.environ.get("CUDA_VISIBLE_DEVICES"))


def gfx_override() -> tuple[int, ...] | None:
    """The major, minor and stepping numbers of the arch that ROCm is told to take its GPUs for."""
    parts = (_text("HSA_OVERRIDE_GFX_VERSION") or "").split(".")
    return tuple(map(int, parts)) if len(parts) == 3 and all(map(str.isdecimal, parts)) else None


def max_jobs() -> int | None:
    text = (_text("MAX_JOBS") or "").strip()
    if text.isdecimal() and int(text) > 0:
        return int(text)
    if text:
        warnings.warn(f"MAX_JOBS={text!r} is ignored: use a positive whole number", stacklevel=1)
    return None


def compiler_variables(backend: str) -> dict[str, str]:
    """The variables, of those set, that change what a backend's compiler makes of a source."""
    names = ["CPATH", "CPLUS_INCLUDE_PATH", "CCC_OVERRIDE_OPTIONS"]
    if backend == "cuda":
        names += _CUDA_FLAGS
    if backend == "hip":
        names += ["HIP_DEVICE_LIB_PATH"]
    return {name: value for name in names if (value := _for_compilers(name))}


def toolchain_variables() -> tuple[tuple[str, str], ...]:
    """Those that make a compiler run other programs than its own."""
    return tuple((name, value) for name in ("GCC_EXEC_PREFIX", "COMPILER_PATH") if (value := _text(name)))


def compiler_environment() -> dict[str, str]:
    return {**os.environ, **{name: _for_compilers(name) for name in _NVCC_FLAGS if name in os.environ}}


def _for_compilers(name: str) -> str:
    """nvcc's host compiler is part of the toolchain, and is named on its command line instead."""
    text = _text(name) or ""
    return re.sub(_CCBIN, "", text).strip() if text and name in _NVCC_FLAGS else text
