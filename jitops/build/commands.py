"""The command lines that compile and link one library. Their paths are relative to its workspace."""

import contextlib
import os
import re
import shlex
import shutil
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

from jitops.base import settings
from jitops.base.errors import BuildError, ToolchainError
from jitops.build import debugging, flags, nvcc_options, nvrtc, toolchains
from jitops.build.inputs import DEVICE_PRELUDE, Inputs
from jitops.build.recipe import ASSEMBLY_SUFFIXES, DEVICE_SUFFIXES, Source
from jitops.build.toolchains import Toolchain

DEFINES_HEADER = "jitops_defines.h"
# What the compiler says of its search path, and what it says without its own directories.
SEARCH_REPORTS = ("search.txt", "search-nostdinc.txt")

# nvcc hands its arguments to a second shell, where these would not stay text.
_ACTIVE_IN_NVCC = re.compile(r"""[$`\\"';&|<>(){}*?~!#\[\]]""")


class Unit(NamedTuple):
    """A source in the workspace."""

    source: Source
    staged: str
    output: str
    code_object: str | None  # its name, if it is one


class Step(NamedTuple):
    output: str
    command: list[str]
    unit: str = ""  # the staged source
    depfile: str | None = None
    needs: tuple[str, ...] = ()
    # For a host source: its preprocessed text, and the folder of objects that other variants have left.
    text: str = ""
    kept_in: str = ""


def check_nvcc_text(what: str, text: str, cure: str) -> None:
    if active := _ACTIVE_IN_NVCC.search(text):
        raise BuildError(f"nvcc would let a shell interpret the {active[0]} in {what} {text!r}: {cure}")


def _source_command(inputs: Inputs, toolchain: Toolchain, unit: Unit) -> list[str]:
    """It lacks the source, the stage and the output."""
    recipe, source = inputs.recipe, unit.source
    device_language = source.suffix in DEVICE_SUFFIXES
    preludes = [*([f"jitops/{DEVICE_PRELUDE}"] if device_language else []), DEFINES_HEADER]
    # A copy must still find the headers that lie beside its original.
    beside = [*_for_host(toolchain, f"-iquote{inputs.root_of(source)}")]
    debug = debugging.flags_for(
        recipe.backend, source, is_gcc=bool(toolchain.gcc_version), is_nvcc=toolchain.is_nvcc
    )
    return [
        *_compiler(toolchain),
        *(
            flags.for_host_without_nvcc(recipe.arch)
            if toolchain.nvrtc
            else flags.for_source(recipe.arch, device_language=device_language)
        ),
        *system_flags(toolchain, device_language=device_language),
        *(_for_host(toolchain, *flags.FOR_GCC) if toolchain.gcc_version else []),
        *(debug if inputs.is_debug else []),
        *_includes(inputs),
        *(beside if source.directory and not source.is_includable else []),
        *(word for prelude in preludes for word in ("-include", prelude)),
        *_user_flags(inputs, toolchain),
    ]


def device_command(inputs: Inputs, toolchain: Toolchain, unit: Unit) -> list[str]:
    """Makes only the device's part of a unit. It ends with the staged source, -o and the output."""
    arch = inputs.recipe.arch
    if toolchain.nvrtc:
        options = _nvrtc_options(inputs, toolchain.nvrtc, unit.source)
    elif unit.source.suffix in ASSEMBLY_SUFFIXES:
        options = [*_compiler(toolchain), *flags.for_assembly(arch), f"-I{inputs.root_of(unit.source)}"]
        options += _includes(inputs)
    else:
        stage = [
            flag for flag in flags.for_device_only(arch) if unit.code_object or flag != flags.CODE_OBJECT
        ]
        options = [*_source_command(inputs, toolchain, unit), *stage]
    return [*options, unit.staged, "-o", unit.output]


def compile_steps(inputs: Inputs, toolchain: Toolchain, unit: Unit, *, with_depfiles: bool) -> list[Step]:
    """A GPU compiler preprocesses once more for a depfile, so it makes one only if asked."""
    recipe, device_language = inputs.recipe, unit.source.suffix in DEVICE_SUFFIXES
    if toolchain.nvrtc and unit.code_object:
        # It makes no depfile, so only the tracer can tell what it has read.
        return [Step(unit.output, device_command(inputs, toolchain, unit), unit.staged, f"{unit.output}.d")]
    if unit.source.suffix in ASSEMBLY_SUFFIXES:
        return [Step(unit.output, device_command(inputs, toolchain, unit), unit.staged)]
    common = [*_source_command(inputs, toolchain, unit), unit.staged]
    launcher = _launcher()
    stage = flags.for_device_only(recipe.arch) if unit.code_object else ["-c"]
    if "-c" not in stage and launcher and os.path.basename(launcher[0]) == "ccache":
        stage.append("-c")  # nvcc still stops at the cubin, and ccache takes any call without it for a link
    # A flag such as -MP is an error without a depfile.
    if not (with_depfiles or launcher or any(flag.startswith("-M") for flag in recipe.flags)):
        return [Step(unit.output, [*common, *stage, "-o", unit.output], unit.staged)]
    is_hip = recipe.backend == "hip" and device_language
    depfile = f"{unit.output}.d"
    tracking = _depfile_flags(depfile, device_only=is_hip and bool(unit.code_object))
    steps = [
        Step(unit.output, [*launcher, *common, *stage, *tracking, "-o", unit.output], unit.staged, depfile)
    ]
    if is_hip and not unit.code_object:
        # clang's depfile covers the host's pass alone, and the device's may include other headers.
        name = f"{unit.output}.device.d"
        preprocess = ["-E", "--offload-device-only", "--no-gpu-bundle-output", "-o", os.devnull]
        steps.append(
            Step(name, [*common, *preprocess, *_depfile_flags(name, device_only=True)], unit.staged, name)
        )
    return steps


def preprocessing(step: Step, toolchain: Toolchain) -> Step:
    """The step that makes the text which a host source's step compiles."""
    text, depfile = f"{step.output}.i", step.depfile and f"{step.output}.i.d"
    *options, _ = step.command
    stage = len(options) - 1 - options[::-1].index("-c")
    tracking = _depfile_flags(depfile, device_only=False) if depfile else []
    # Under -g, gcc would name the workspace in it, and no two texts would be the same.
    plain = _for_host(toolchain, "-fno-working-directory") if toolchain.gcc_version else []
    return Step(text, [*options[:stage], "-E", *plain, *tracking, "-o", text], step.unit, depfile)


def _nvrtc_options(inputs: Inputs, install: nvrtc.Install, source: Source) -> list[str]:
    given = nvcc_options.divide(inputs.recipe.flags).device
    return [
        *nvrtc.program(install),
        *nvrtc.options(install, inputs.recipe.arch),
        *([] if any(flag.startswith("--std=") for flag in given) else ["--std=c++17"]),
        *([f"-I{inputs.root_of(source)}"] if source.directory and not source.is_includable else []),
        *(["-lineinfo"] if inputs.is_debug else []),
        *_includes(inputs),
        f"--pre-include={DEFINES_HEADER}",
        *given,
        *(f"-I{folder}" for folder in (nvrtc.STAND_INS_FOLDER, *install.include_directories)),
    ]


def _includes(inputs: Inputs) -> list[str]:
    return [f"-I{inputs.spelling(root)}" for root in inputs.include_roots]


def search_steps(inputs: Inputs, toolchain: Toolchain) -> list[Step]:
    """They preprocess nothing, with all that can move the search path.

    They use no compiler cache, so the tracer also sees the files of options that one would read itself.
    """
    language = ["-x", "c++"]
    if toolchain.backend == "hip":
        language = ["-x", "hip", f"--offload-arch={inputs.recipe.arch}", "--offload-host-only", "-nogpuinc"]
        language += ["-nogpulib", "-Qunused-arguments"]
    command = [
        *toolchains.without_launcher(tuple(_compiler(toolchain))),
        *language,
        *_includes(inputs),
    ]
    command += [*_user_flags(inputs, toolchain), "-M", os.devnull]
    return [
        Step(report, [*command, *_for_host(toolchain, *options)])
        for report, options in zip(SEARCH_REPORTS, (["-v"], ["-v", "-nostdinc"]), strict=True)
    ]


def _user_flags(inputs: Inputs, toolchain: Toolchain) -> Sequence[str]:
    if toolchain.nvrtc:
        return nvcc_options.divide(inputs.recipe.flags).host
    if toolchain.is_nvcc:
        for flag in inputs.recipe.flags:
            check_nvcc_text("the flag", flag, "pass macros in `defines`, and directories in `include_dirs`")
    return inputs.recipe.flags


def _for_host(toolchain: Toolchain, *options: str) -> list[str]:
    return [f"-Xcompiler={','.join(options)}"] if toolchain.is_nvcc else list(options)


def _depfile_flags(depfile: str, *, device_only: bool) -> list[str]:
    usual = ["-MD", "-MF", depfile]
    if not device_only:
        return usual
    # clang's driver ignores those when it compiles for the device alone, but ccache needs to see them.
    direct = (
        word
        for flag in ("-dependency-file", depfile, "-MT", "unit", "-sys-header-deps")
        for word in ("-Xclang", flag)
    )
    return [*usual, *direct, "-Wno-unused-command-line-argument"]


def link_command(inputs: Inputs, toolchain: Toolchain, objects: list[str], output: str) -> list[str]:
    # A library that only launches code objects calls no GPU runtime, and so ends up linked to none.
    runtime: list[str] = []
    if toolchain.nvrtc:
        runtime = ["-ldl"]
    if toolchain.is_nvcc:
        # Static, so that the library loads beside a torch of any CUDA version.
        runtime = [*_cuda_directories(tuple(_compiler(toolchain)))[1], "-lcudart_static", "-ldl", "-lrt"]
    if toolchain.backend == "hip":
        runtime = [
            f"-L{toolchain.root}/lib",
            "-Wl,--as-needed",
            toolchains.hip_runtime_library(toolchain.root),
        ]
    if "++" not in os.path.basename(toolchain.host[0]):  # such as gcc, which nvcc takes for a C++ compiler
        runtime += ["-Wl,--as-needed", "-lstdc++", "-lm"]
    user = inputs.recipe.link_flags
    return [*toolchain.host, *flags.for_link(), *objects, *user, *runtime, "-pthread", "-o", output]


def toolkit_directories(toolchain: Toolchain) -> list[str]:
    """Those whose files the GPU toolkit's version stands for."""
    if toolchain.nvrtc:
        return toolchain.nvrtc.include_directories
    if toolchain.is_nvcc:
        includes, libraries = _cuda_directories(tuple(_compiler(toolchain)))
        return [*includes, *(flag.removeprefix("-L") for flag in libraries)]
    if toolchain.backend == "hip":
        return [
            f"{toolchain.root}/{name}" for name in ("include", "lib", "llvm", "amdgcn", "share/hip", "bin")
        ]
    return []


def system_flags(toolchain: Toolchain, *, device_language: bool) -> list[str]:
    if toolchain.backend == "cuda":
        install = toolchain.nvrtc
        includes = (
            install.include_directories if install else _cuda_directories(tuple(_compiler(toolchain)))[0]
        )
        return [word for path in includes for word in ("-isystem", path)]
    if toolchain.backend == "cpu":
        return []
    root = toolchain.root
    found = ["-isystem", f"{root}/include"]
    if device_language:
        # Without --hip-path, a HIP_PATH left over from another ROCm would win.
        found += [f"--rocm-path={root}", f"--hip-path={root}"]
        # The wheels have only the second, where clang does not look.
        bitcode = [
            path
            for place in ("amdgcn", "lib/llvm/amdgcn")
            if os.path.isdir(path := f"{root}/{place}/bitcode")
        ]
        if bitcode and not settings.hip_device_libraries():
            found.append(f"--rocm-device-lib-path={bitcode[0]}")
    return found


def _compiler(toolchain: Toolchain) -> list[str]:
    if not toolchain.names_host:
        return list(toolchain.compiler)
    check_nvcc_text("the host compiler's path", toolchain.host[0], "set CXX to a plainly named link to it")
    return [*toolchain.compiler, "-ccbin", toolchain.host[0]]


def _launcher() -> list[str]:
    if not (command := settings.compiler_launcher()):
        return []
    if not (path := shutil.which(command[0])):
        raise ToolchainError(f"JITOPS_COMPILER_LAUNCHER names {command[0]}, which is not a program")
    if os.path.basename(path) == "sccache":
        _start_sccache(path)
    return [os.path.abspath(path), *command[1:]]


@cache
def _start_sccache(path: str) -> None:
    """A server that a build started would keep that build's temporary directory for its own."""
    with contextlib.suppress(ToolchainError):  # it is running already
        toolchains.run_all((path, "--start-server"))


@cache
def _cuda_directories(nvcc: tuple[str, ...]) -> tuple[list[str], list[str]]:
    """The toolkit's include directories and -L flags. nvcc is asked, since it may be a distant wrapper."""
    [plan] = toolchains.run_all((*nvcc, "--dryrun", "-E", "-x", "cu", os.devnull), answers_on_stderr=True)
    values = dict(re.findall(r"^#\$ (\w+)=(.*)", plan, re.MULTILINE))
    includes = [word[2:] for word in shlex.split(values.get("INCLUDES", "")) if word.startswith("-I")]
    libraries = [word for word in shlex.split(values.get("LIBRARIES", "")) if word.startswith("-L")]
    if "TOP" in values:
        libraries.append(f"-L{values['TOP']}/lib")  # NVIDIA's wheels have this where nvcc expects lib64
    return includes, libraries
