"""From a failed build's log to the error that its user needs."""

import contextlib
import errno
import os
import re
import shutil

from jitops.base import limits
from jitops.base.errors import BuildError, Error, ToolchainError
from jitops.build import inputs, layout, ninja, nvrtc, portability, sharing, toolchains, tracing
from jitops.build.recipe import Recipe
from jitops.build.workspace import Workspace

_SHOWN_LINES = 16
_DISK_FULL = re.compile(
    r"No space left on device|Disk quota exceeded|File size limit exceeded", re.IGNORECASE
)
_OUT_OF_MEMORY = re.compile(
    rf"{ninja.EXIT_STATUS} 137$|\bKilled\b|signal 9\b|out of memory|memory exhausted|Cannot allocate memory",
    re.MULTILINE,
)
_UNKNOWN_ARCH = re.compile(
    r"Unsupported gpu architecture|unsupported HIP gpu architecture|invalid target ID"
    r"|invalid value for --gpu-architecture"
)
_BEYOND_NVRTC = re.compile(
    r'cannot open source file|"std" has no member|\b(undefined reference|error).*\bcu(da)?[A-Z]|crt/host_'
)
_HOST_TOO_NEW = re.compile(r"#error -- unsupported (GNU|clang) version![^!]*")
_TOO_DEEP = re.compile(r"^(.*): (?:fatal )?error: #include nested (?:too deeply|depth)", re.MULTILINE)
# Linkers do not call their errors so.
_FIRST_ERROR = re.compile(
    r"\b(error|fatal)\b *(#[\w-]+)?:|undefined (reference|symbol)|multiple definition"
    r"|^\S*\b(ld|ld\.\w+|mold): (?!warning)",
    re.I,
)
# Quoted source, and diagnostics about it, may hold any words at all.
_ABOUT_SOURCE = re.compile(r"^(  | +\d* *\||.*:\d+(:\d+)?: (error|warning|note)).*", re.MULTILINE)


def unwritable(recipe: Recipe, directory: str, error: OSError, variable: str) -> BuildError:
    # The directory itself may be writable, and one within it another user's.
    inner = os.path.dirname(str(error.filename2 or error.filename or ""))
    if error.errno in (errno.EACCES, errno.EPERM) and inner.startswith(os.path.join(directory, "")):
        directory = inner
    return BuildError(
        f"cannot build {recipe}: cannot write to {directory}: {error.strerror}. "
        f"Set {variable} to a writable directory with free space."
    )


def explain(workspace: Workspace, raw_log: str, cache: str) -> Error:
    recipe, toolchain = workspace.inputs.recipe, workspace.toolchain
    log = "".join(
        line if line.startswith("$ ") else workspace.real_paths(line) for line in raw_log.splitlines(True)
    )
    # nvcc's file(line) as the file:line that editors follow.
    log = re.sub(r"^(\S.*?)\((\d+)\): ", r"\1:\2: ", log, flags=re.MULTILINE)
    lines = [line for line in log.splitlines() if not line.startswith("$ ")]
    reported = _ABOUT_SOURCE.sub("", "\n".join(lines))
    see_log = _save(
        log, cache, layout.housekeeping(cache, recipe.arch, "logs", f"{workspace.inputs.key}.log")
    )

    # Some of nvcc's stages fail on a full disk without saying why.
    scratch = str(workspace.directory.parent.parent)
    if _DISK_FULL.search(reported) or shutil.disk_usage(scratch).free < 1 << 16:
        return BuildError(
            f"cannot build {recipe}: no space is left in {scratch}. Free some, or set TMPDIR.{see_log}"
        )
    if _OUT_OF_MEMORY.search(reported):
        return BuildError(
            f"cannot build {recipe}: the compiler was killed, most likely for lack of memory. "
            f"Set MAX_JOBS lower, or give the job more memory.{see_log}"
        )
    if _UNKNOWN_ARCH.search(reported):
        known = ""
        if toolchain.backend == "cuda":
            program = nvrtc.program(toolchain.nvrtc) if toolchain.nvrtc else toolchain.compiler
            known = ": " + ", ".join(toolchains.run_all((*program, "--list-gpu-code"))[0].split())
        return ToolchainError(
            f"cannot build {recipe}: {toolchain.identity['compiler']} does not know {recipe.arch}. Point "
            f"{'CUDA_HOME' if toolchain.backend == 'cuda' else 'ROCM_PATH'} at a toolkit that does, or pass "
            f"--arch with one that it knows{known}"
        )
    if too_new := _HOST_TOO_NEW.search(log):
        return ToolchainError(
            f"cannot build {recipe}: {toolchain.identity['compiler']} refuses its host compiler "
            f"({too_new[0].partition('! ')[2]}). Set NVCC_CCBIN to an older one, or CUDA_HOME to a newer "
            f"toolkit.{see_log}"
        )
    if problem := _header_problem(workspace, log):
        return BuildError(f"cannot build {recipe}: {problem}{see_log}")
    lines = [line for line in lines if line.strip() and line != f"{ninja.EXIT_STATUS} 0"]
    first = next((i for i, line in enumerate(lines) if _FIRST_ERROR.search(line)), 0)
    shown = [
        line
        for line in lines[first : first + _SHOWN_LINES]
        if not line.startswith((ninja.EXIT_STATUS, "ninja: b"))
    ]
    shown += portability.advice(recipe.backend, log) if shown else []
    if toolchain.nvrtc and _BEYOND_NVRTC.search(log):
        cure = "Set JITOPS_NVRTC=0" if toolchains.has_nvcc() else nvrtc.HOW_TO_GET_NVCC
        shown.append(
            f"This was built without nvcc, so kernels have no C++ library and hosts no CUDA runtime. {cure}."
        )
    too_old = (f"{shortfall}." for shortfall in toolchain.shortfalls())
    return BuildError("\n".join([f"cannot build {recipe}:", *(shown or lines), *too_old]) + see_log)


def _header_problem(workspace: Workspace, log: str) -> str | None:
    if too_deep := _TOO_DEEP.search(log):
        return (
            f"at {too_deep[1]}, headers are nested deeper than the limit of {limits.HEADER_DEPTH}. "
            "Does one lack its #pragma once?"
        )
    files = inputs.Files(workspace.inputs.roots)
    for note in (note for step in workspace.steps for note in tracing.notes(workspace.trace_of(step))):
        label = note.path.removeprefix("./")
        if note.kind == tracing.TOO_LARGE:
            return limits.too_large(files.path(label), limits.TEXT_BYTES)
        is_blamed = note.kind == tracing.HEADER and f"{files.path(label)}:" in log
        if is_blamed and (file := files.get(label, limits.TEXT_BYTES)) and file.is_utf16:
            return inputs.utf16_problem(files.path(label))
    return None


def _save(log: str, cache: str, path: str) -> str:
    with contextlib.suppress(OSError):
        sharing.make_directory(cache, os.path.dirname(path))
        with open(sharing.open_for_anyone(path), "w", encoding="utf-8", errors="surrogateescape") as stream:
            stream.truncate()
            stream.write(log)
        return f"\nThe whole log is in {path}"
    return ""
