"""Finding each backend's compiler, and telling one from another."""

import contextlib
import os
import re
import sys
from typing import TYPE_CHECKING, Any, NamedTuple

from jitops.base import paths, settings
from jitops.base.errors import ToolchainError
from jitops.build.inputs import digest_of, read
from jitops.build.probes import Command, Questions, which
from jitops.build.recipe import Recipe

if TYPE_CHECKING:
    from jitops.build.nvrtc import Install
else:  # a NamedTuple would compile a quoted annotation, which costs a cache hit a tenth of its time
    Install = object

NVRTC = "NVRTC"  # find() takes this beside the backends, for "cuda" means nvcc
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
    nvrtc: Install | None = None  # if so, `compiler` is the host's, and compiles no device code

    @property
    def is_nvcc(self) -> bool:
        return self.backend == "cuda" and not self.nvrtc

    @property
    def digest(self) -> str:
        return digest_of(self.identity)[:16]

    def shortfalls(self) -> list[str]:
        """A sentence for each part that is older than jitops supports."""
        from jitops.base import minimums

        toolkit = "nvcc" if self.is_nvcc else "ROCm" if self.backend == "hip" else None
        versions = {"gcc": self.gcc_version, **({toolkit: self.identity["runtime"]} if toolkit else {})}
        return [text for tool, version in versions.items() if (text := minimums.shortfall(tool, version))]


def is_nvrtc(identity: dict[str, Any]) -> bool:
    return bool(identity["compiler"].startswith(NVRTC))


def describe(identity: dict[str, Any]) -> str:
    return ", ".join(dict.fromkeys([identity["compiler"], identity["host"]]))


# The backend, the compiler, its host, ROCm's root, names_host, the stamps of those files, and the variables.
_Choice = tuple[str, Command, Command, str, bool, tuple[tuple[str, int], ...], tuple[tuple[str, str], ...]]

# A wrapper script's path says nothing of what it runs, so each is asked, once per process and file.
_known: dict[_Choice, Toolchain] = {}
_asked_early: dict[tuple[int, _Choice], Questions] = {}  # by process, since a child must not take the answers


def find(backend: str) -> Toolchain:
    """Raises ToolchainError, with the cure, if the backend has no working compiler here."""
    if backend == NVRTC:
        return _with_nvrtc()
    choice = _choose(backend)
    if choice not in _known:
        questions = _asked_early.pop((os.getpid(), choice), None) or _ask_versions(choice)
        _known[choice] = _identify(choice, questions.answers())
    return _known[choice]


def find_or_none(backend: str) -> Toolchain | None:
    try:
        return find(backend)
    except ToolchainError:
        return None


def has_nvcc() -> bool:
    return not _lack_of_nvcc()


def _lack_of_nvcc() -> str:
    try:
        _nvcc()
    except ToolchainError as error:
        return str(error)
    return ""


def is_nvrtc_required() -> bool:
    return bool(settings.prefers_nvrtc()) or not has_nvcc()


def _is_nvrtc_tried(suits_nvrtc: bool) -> bool:
    """It builds faster, so it comes first where it suits, unless nvcc has been given settings of its own."""
    is_open = settings.prefers_nvrtc() is None and not settings.is_nvcc_configured()
    return (suits_nvrtc and is_open) or is_nvrtc_required()


def preferred(backend: str, suits_nvrtc: bool = False) -> Toolchain:
    """As find(), but for CUDA it is NVRTC where that suits, is asked for, or there is no nvcc."""
    if backend != "cuda" or not _is_nvrtc_tried(suits_nvrtc):
        return find(backend)
    if not is_nvrtc_required():
        nvcc, other = find(backend), find_or_none(NVRTC)
        return (
            other if other and other.nvrtc and other.nvrtc.replaces(nvcc.identity["runtime_major"]) else nvcc
        )
    try:
        return find(NVRTC)
    except ToolchainError as error:
        raise ToolchainError(f"{_lack_of_nvcc() or 'JITOPS_NVRTC is set'}, and {error}") from None


def for_recipe(recipe: Recipe) -> Toolchain:
    """The one that builds it here. Raises ToolchainError."""
    if not (toolchain := preferred(recipe.backend, recipe.suits_nvrtc)).nvrtc:
        return toolchain
    from jitops.build import nvrtc

    if not (obstacle := nvrtc.obstacle(recipe)):
        return toolchain
    if lack := _lack_of_nvcc():
        raise ToolchainError(f"{lack}. {obstacle}. {nvrtc.HOW_TO_GET_NVCC}")
    return find("cuda")


def _with_nvrtc() -> Toolchain:
    from jitops.build import nvrtc

    install, host = nvrtc.find(), find("cpu")
    if not sys.executable:
        raise ToolchainError("NVRTC is run by Python, and sys.executable does not say where that is")
    version = ".".join(map(str, install.version))
    identity = {
        **host.identity,
        # Only its size tells one patch release from another without loading it.
        "compiler": f"{NVRTC} {version}",
        "compiler_bytes": os.path.getsize(install.library),
        "compiler_options": nvrtc.digest_of_options(install),
        "runtime": version,
        "runtime_major": install.version[0],
    }
    return host._replace(backend="cuda", identity=identity, nvrtc=install)


def ask_early(recipe: Recipe) -> None:
    """Lets the compilers answer while the caller does other work, before a process's first find()."""
    if _known or _asked_early:
        return
    backends = [recipe.backend]
    if recipe.backend == "cuda" and _is_nvrtc_tried(recipe.suits_nvrtc):
        backends = ["cpu"] if is_nvrtc_required() else ["cuda", "cpu"]
    with contextlib.suppress(ToolchainError):
        for choice in map(_choose, backends):
            _asked_early[os.getpid(), choice] = _ask_versions(choice)


def run_all(*commands: Command, answers_on_stderr: bool = False) -> list[str]:
    """The output of commands that only ask a tool something, run side by side."""
    return Questions(commands).answers(on_stderr=answers_on_stderr)


def rocm_root() -> str:
    from jitops.base import rocm

    return rocm.rocm_root()


def hip_runtime_library(root: str) -> str:
    from jitops.base import rocm

    return rocm.hip_runtime_library(root)


def _choose(backend: str) -> _Choice:
    host: Command
    compiler: Command
    root, names_host = "", False
    if backend == "hip":
        from jitops.base import rocm

        root = rocm.rocm_root()
        compiler = host = (rocm.clang(root),)
    elif backend == "cuda":
        compiler = (_nvcc(),)
        host, names_host = _nvcc_host(compiler[0])
    else:
        compiler = host = _cxx()
    # A later word may be the real program, as in "env g++".
    later = (which(word) or word for word in host[1:] if not word.startswith("-"))
    files = dict.fromkeys([compiler[0], host[0], *filter(os.path.isfile, later)])
    stamps = tuple((path, os.stat(path).st_ctime_ns) for path in files)
    return backend, compiler, host, root, names_host, stamps, settings.toolchain_variables()


def _ask_versions(choice: _Choice) -> Questions:
    return Questions([(*command, "--version") for command in dict.fromkeys(choice[1:3])])


def _identify(choice: _Choice, versions: list[str]) -> Toolchain:
    backend, compiler, host, root, names_host, stamps, variables = choice
    compiler_version, host_version = _version_line(versions[0]), _version_line(versions[-1])
    runtime = ""
    if backend == "cuda":
        if not (match := re.search(r"release \S+ V(\d+\.\S+)", versions[0])):
            raise ToolchainError(f"{compiler[0]} does not answer --version as nvcc does")
        compiler_version, runtime = f"nvcc {match[1]}", match[1]
    if backend == "hip":
        from jitops.base import rocm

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
    # As in "g++ (GCC) 8.5.0 20210514 (Red Hat 8.5.0-22)".
    gcc = (
        host_version.partition(") ")[2].partition(" ")[0]
        if "Free Software Foundation" in versions[-1]
        else ""
    )
    return Toolchain(backend, compiler, host, root, identity, names_host, scripts, gcc)


def _version_line(text: str) -> str:
    """A wrapper may print a banner first."""
    lines = text.splitlines() or [""]
    numbered = (line for line in lines for word in line.split() if word[0].isdigit() and "." in word)
    return next(numbered, lines[0])


def without_launcher(command: tuple[str, ...]) -> tuple[str, ...]:
    return command[1:] if command[1:] and os.path.basename(command[0]) in COMPILER_LAUNCHERS else command


def _executable(name: str, variable: str) -> str:
    if not (path := which(name)):
        raise ToolchainError(f"{variable} names {name}, which is not a program")
    return os.path.abspath(path)


def _cxx() -> tuple[str, ...]:
    if command := settings.cxx():
        return (_executable(command[0], "CXX"), *command[1:])
    if path := which("g++") or which("c++") or which("clang++"):
        return (os.path.abspath(path),)
    raise ToolchainError("no C++ compiler is on PATH (install g++, or set CXX)")


def _nvcc_host(nvcc: str) -> tuple[tuple[str], bool]:
    """nvcc's host compiler, and whether nvcc must be told so."""
    if chosen := settings.nvcc_host_compiler():
        variable, name = chosen
        if os.path.isdir(name):
            name = which(f"{name}/g++") or os.path.join(name, "gcc")
        return (_executable(name, variable),), True
    if settings.cxx():
        return (_executable(without_launcher(_cxx())[0], "CXX"),), True
    if nvcc == _DEBIAN_NVCC and (debians := which(f"{_DEBIAN_NVCC_PATH}/g++")):
        return (debians,), False
    # Left alone, nvcc runs gcc, or what a wrapper of it has chosen.
    cxx, gcc = _cxx()[0], which("gcc")
    return (cxx,), not gcc or cxx != os.path.join(os.path.dirname(os.path.abspath(gcc)), "g++")


def _nvcc() -> str:
    if home := settings.cuda_home():
        return _executable(os.path.join(home, "bin", "nvcc"), "CUDA_HOME")
    found = which("nvcc") or which("/usr/local/cuda/bin/nvcc")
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
