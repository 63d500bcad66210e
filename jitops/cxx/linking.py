"""Linking the parts: once with the runtime, and before that alone, to ask them what they export."""

import re
import subprocess
from collections.abc import Sequence
from pathlib import Path

from jitops.base import paths, settings
from jitops.base.errors import BuildError
from jitops.build import commands, elf, embedding, messages
from jitops.build.inputs import Inputs
from jitops.build.toolchains import Toolchain
from jitops.cxx.parts import Part

_OF_GPU_RUNTIME = re.compile(r"_*(cuda|hip)[A-Z]\w*")
_runtimes: dict[str, dict[str, bytes]] = {}  # by toolchain, the objects that this process has compiled


def _toolchain(parts: Sequence[Part]) -> Toolchain:
    """ROCm's clang serves only where there is nothing else, since it may have a C++ library of its own."""
    return min(parts, key=lambda part: part.recipe.backend == "hip").toolchain


def _run(parts: Sequence[Part], folder: Path, *arguments: str) -> None:
    host = _toolchain(parts).host
    environment = {**settings.compiler_environment(), "TMPDIR": str(folder)}
    done = subprocess.run([*host, *arguments], cwd=folder, env=environment, capture_output=True, check=False)
    said = (done.stdout + done.stderr).decode(errors="replace").rstrip()
    if done.returncode:
        raise BuildError(f"cannot link the C++ library:\n{said}")
    if said and settings.verbose():
        messages.say(said)


def _compile(parts: Sequence[Part], folder: Path, sources: Sequence[str]) -> list[str]:
    """C, which compiles in a fraction of the time that C++ takes."""
    # An exception of the caller's allocator passes through this code on its way to the export.
    options = [
        "-std=gnu11",
        "-O2",
        "-g0",
        "-fPIC",
        "-fexceptions",
        "-fno-strict-aliasing",
        "-fvisibility=hidden",
    ]
    # g++ forgets -x after one file.
    files = (word for source in sources for word in ("-x", "c", source))
    _run(parts, folder, *options, "-Icsrc/include", "-Icsrc/cxx", "-c", *files)
    return [f"{Path(source).stem}.o" for source in sources]


def _runtime(parts: Sequence[Part], folder: Path) -> list[str]:
    if (key := _toolchain(parts).digest) not in _runtimes:
        files = (path for name in ("runtime", "cxx") for path in sorted((folder / "csrc" / name).glob("*.c")))
        objects = _compile(parts, folder, [str(path.relative_to(folder)) for path in files])
        _runtimes[key] = {name: (folder / name).read_bytes() for name in objects}
    for name, content in _runtimes[key].items():
        (folder / name).write_bytes(content)
    return list(_runtimes[key])


def _objects(parts: Sequence[Part], folder: Path) -> str:
    """In a file, since there may be more than a command line holds."""
    (folder / "objects.txt").write_text("".join(f"{name}\n" for part in parts for name in part.objects))
    return "@objects.txt"


def calls_gpu_runtime(part: Part) -> bool:
    return any(map(_OF_GPU_RUNTIME.fullmatch, part.undefined))


def _libraries(parts: Sequence[Part], *, with_gpu_runtimes: bool) -> list[str]:
    """The modules' link flags, and the GPU runtimes that their sources call. Shipped modules call none."""
    lists = [part.recipe.link_flags for part in parts]
    for part in parts if with_gpu_runtimes else ():
        if calls_gpu_runtime(part):
            command = commands.link_command(Inputs(part.recipe), part.toolchain, [], "")
            lists.append(tuple(command[len(part.toolchain.host) : command.index("-o")]))
    flags = [flag for flags in dict.fromkeys(lists) for flag in flags]
    return [*flags, "-Wl,--as-needed", "-lstdc++", "-lm", "-ldl", "-pthread"]


def link_probe(parts: Sequence[Part], folder: Path) -> Path:
    """A library that this machine can load, whatever the archs: the GPU runtimes' functions do nothing."""
    called = sorted({name for part in parts for name in part.undefined if _OF_GPU_RUNTIME.fullmatch(name)})
    inputs = [_objects(parts, folder)]
    if called:
        (folder / "idle.c").write_text("".join(f"long {name}(void) {{ return 0; }}\n" for name in called))
        inputs += _compile(parts, folder, ["idle.c"])
    libraries = _libraries(parts, with_gpu_runtimes=False)
    _run(parts, folder, "-shared", "-Wl,--no-undefined,-Bsymbolic", *inputs, *libraries, "-o", "probe.so")
    return folder / "probe.so"


def link_library(parts: Sequence[Part], folder: Path, soname: str, contents: str, public: list[str]) -> Path:
    """`contents` is the source of csrc/cxx/contents.h's data, and `public` the only symbols to be seen."""
    (folder / "contents.c").write_text(contents)
    (folder / "csrc").symlink_to(paths.CSRC)
    images: dict[str, str | None] = {name: file for part in parts for name, file in part.images.items()}
    (folder / "images.s").write_text(embedding.assembly(images))
    (folder / "public.map").write_text(f"{{ global: {'; '.join(public)}; local: *; }};\n")
    runtime = [*_runtime(parts, folder), *_compile(parts, folder, ["contents.c"])]
    # Or a module that calls another library's function of the same name would get the runtime's.
    elf.rename_apart([folder / name for name in runtime], ".jitops", but=public)
    inputs = [*runtime, _objects(parts, folder), "images.s"]
    # It is never unloaded: a launched kernel or a captured graph may use its code at any later time.
    linker = f"-Wl,--no-undefined,--version-script=public.map,-soname,{soname},-z,nodelete,-z,noexecstack"
    _run(parts, folder, "-shared", linker, *inputs, *_libraries(parts, with_gpu_runtimes=True), "-o", soname)
    return folder / soname
