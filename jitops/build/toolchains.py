"""Finding each backend's compiler, and telling one from another."""

import os
import re
import shutil
import subprocess
from functools import cache
from typing import Any, NamedTuple

from jitops.base import forking, minimums, paths, rocm, settings
from jitops.base.errors import ToolchainError
from jitops.base.rocm import hip_runtime_library as hip_runtime_library
from jitops.base.rocm import rocm_root
from jitops.build.inputs import digest_of, read

_PROBE_SECONDS = 60
COMPILER_LAUNCHERS = ("ccache", "sccache", "distcc")
# No compiler is this small, so such a program is a wrapper, whose content says what it does.
_LARGEST_WRAPPER = 256 << 10
# Debian's nvcc puts this first on its PATH, with a gcc that it supports.
_DEBIAN_NVCC, _DEBIAN_NVCC_PATH = "/usr/bin/nvcc", "/usr/lib/nvidia-cuda-toolkit/bin"


class Toolchain(NamedTuple):
    backend: str
    compiler: tuple[str, ...]
    host: tuple[str, ...]  # compiles nvcc's host code, and links
    root: str  # of ROCm; empty elsewhere
    identity: dict[str, Any]  # holds no path
    names_host: bool  # whether nvcc is told its host compiler
    scripts: tuple[str, ...]  # the wrappers in those commands
    gcc_version: str  # of the host compiler; empty if it is not gcc

    @property
    def digest(self) -> str:
        return digest_of(self.identity)[:16]

    def shortfalls(self) -> list[str]:
        """A sentence for each part that is older than jitops supports."""
        toolkit = {"cuda": "nvcc", "hip": "ROCm"}.get(self.backend)
        versions = {"gcc": self.gcc_version, **({toolkit: self.identity["runtime"]} if toolkit else {})}
        return [text for tool, version in versions.items() if (text := minimums.shortfall(tool, version))]


def describe(identity: dict[str, Any]) -> str:
    return ", ".join(dict.fromkeys([identity["compiler"], identity["host"]]))


def find(backend: str) -> Toolchain:
    """Raises ToolchainError, with the cure, if the backend has no working compiler here."""
    host: tuple[str, ...]
    compiler: tuple[str, ...]
    root, names_host = "", False
    if backend == "hip":
        root = rocm_root()
        compiler = host = (rocm.clang(root),)
    elif backend == "cuda":
        compiler = (_nvcc(),)
        host, names_host = _nvcc_host(compiler[0])
    else:
        compiler = host = _cxx()
    # A wrapper script's path says nothing of what it runs, so each is asked, once per process and file.
    # A later word may be the real program, as in "env g++".
    words = (word for word in (*compiler, *host) if not word.startswith("-"))
    files = dict.fromkeys(filter(os.path.isfile, (shutil.which(word) or word for word in words)))
    stamps = tuple((path, os.stat(path).st_ctime_ns) for path in files)
    return _identify(backend, compiler, host, root, names_host, stamps, settings.toolchain_variables())


def find_or_none(backend: str) -> Toolchain | None:
    try:
        return find(backend)
    except ToolchainError:
        return None


def run_all(*commands: tuple[str, ...], answers_on_stderr: bool = False) -> list[str]:
    """The output of commands that only ask a tool something, run side by side."""
    processes, outputs = [], []
    try:
        for command in commands:
            # Apart, since the dynamic linker and shells put their warnings first.
            options: dict[str, Any] = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
            # A translated version line would make one compiler look like two.
            options |= {
                "stdin": subprocess.DEVNULL,
                "env": {**settings.compiler_environment(), "LC_ALL": "C"},
            }
            processes.append(subprocess.Popen(command, text=True, errors="replace", **options))
        for command, process in zip(commands, processes, strict=True):
            with forking.allowed():
                output, errors = (text.strip() for text in process.communicate(timeout=_PROBE_SECONDS))
            outputs.append(errors if answers_on_stderr else output or errors)
            if process.returncode:
                raise ToolchainError(
                    f"`{' '.join(command)}` failed: {errors or output or process.returncode}"
                )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise ToolchainError(f"cannot run {command[0]}: {error}") from None
    finally:
        for process in processes[len(outputs) :]:
            with process:
                process.kill()
    return outputs


@cache
def _identify(
    backend: str,
    compiler: tuple[str, ...],
    host: tuple[str, ...],
    root: str,
    names_host: bool,
    stamps: tuple[tuple[str, int], ...],
    variables: tuple[tuple[str, str], ...],
) -> Toolchain:
    versions = run_all(*((*command, "--version") for command in dict.fromkeys([compiler, host])))
    compiler_version, host_version = _version_line(versions[0]), _version_line(versions[-1])
    runtime = ""
    if backend == "cuda":
        if not (match := re.search(r"release \S+ V(\d+\.\S+)", versions[0])):
            raise ToolchainError(f"{compiler[0]} does not answer --version as nvcc does")
        compiler_version, runtime = f"nvcc {match[1]}", match[1]
    if backend == "hip":
        runtime = rocm.hip_version(root)
    scripts = tuple(path for path, _ in stamps if os.path.getsize(path) <= _LARGEST_WRAPPER)
    identity = {
        "compiler": compiler_version,
        "host": host_version,
        "host_flags": list(without_launcher(host)[1:]),
        "wrappers": [read(path).state[:16] for path in scripts if os.access(path, os.R_OK)],
        "variables": dict(variables),
        "runtime": runtime,
        "runtime_major": int(runtime.partition(".")[0] or 0),
        "machine": os.uname().machine,
        "libc": os.confstr("CS_GNU_LIBC_VERSION"),
    }
    gcc = "Free Software Foundation" in versions[-1] and re.search(r"\) (\d+\.\d+\S*)", host_version)
    return Toolchain(backend, compiler, host, root, identity, names_host, scripts, gcc[1] if gcc else "")


def _version_line(text: str) -> str:
    """A wrapper may print a banner first."""
    lines = text.splitlines() or [""]
    return next((line for line in lines if re.search(r"(^|\s)v?\d+\.\d", line)), lines[0])


def without_launcher(command: tuple[str, ...]) -> tuple[str, ...]:
    return command[1:] if command[1:] and os.path.basename(command[0]) in COMPILER_LAUNCHERS else command


def _executable(name: str, variable: str) -> str:
    if not (path := shutil.which(name)):
        raise ToolchainError(f"{variable} names {name}, which is not a program")
    return os.path.abspath(path)


def _cxx() -> tuple[str, ...]:
    if command := settings.cxx():
        return (_executable(command[0], "CXX"), *command[1:])
    if path := shutil.which("g++") or shutil.which("c++") or shutil.which("clang++"):
        return (os.path.abspath(path),)
    raise ToolchainError("no C++ compiler is on PATH (install g++, or set CXX)")


def _nvcc_host(nvcc: str) -> tuple[tuple[str], bool]:
    """nvcc's host compiler, and whether nvcc must be told so."""
    if chosen := settings.nvcc_host_compiler():
        variable, name = chosen
        if os.path.isdir(name):
            name = shutil.which("g++", path=name) or os.path.join(name, "gcc")
        return (_executable(name, variable),), True
    if settings.cxx():
        return (_executable(without_launcher(_cxx())[0], "CXX"),), True
    if nvcc == _DEBIAN_NVCC and (debians := shutil.which("g++", path=_DEBIAN_NVCC_PATH)):
        return (debians,), False
    # Left alone, nvcc runs gcc, or what a wrapper of it has chosen.
    cxx, gcc = _cxx()[0], shutil.which("gcc")
    return (cxx,), not gcc or cxx != os.path.join(os.path.dirname(os.path.abspath(gcc)), "g++")


def _nvcc() -> str:
    if home := settings.cuda_home():
        return _executable(os.path.join(home, "bin", "nvcc"), "CUDA_HOME")
    found = shutil.which("nvcc") or shutil.which("/usr/local/cuda/bin/nvcc")
    if found := found or next(iter(paths.in_wheels("nvidia/cu*/bin/nvcc")), None):
        return os.path.abspath(found)
    raise ToolchainError(
        "nvcc is not on PATH or in /usr/local/cuda (install the CUDA toolkit, or set CUDA_HOME)"
    )


def require_same_hip(toolchain: Toolchain, major: int) -> None:
    """torch's wheels bring a runtime of their own, which need not be the installed compiler's."""
    if toolchain.identity["runtime_major"] != major:
        raise ToolchainError(
            f"{toolchain.root} has HIP {toolchain.identity['runtime']}, but this process runs HIP {major} "
            f"(set ROCM_PATH to a ROCm {major}, or install a torch that was built for this one)"
        )
