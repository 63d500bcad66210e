"""jitops doctor"""

import argparse
import os
import platform
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from importlib import import_module, metadata

import jitops
from jitops import devices
from jitops.base import archs, minimums, paths, settings
from jitops.base.errors import Error
from jitops.build import bundle, commits, inventory, lookup, ninja, nvrtc, toolchains, tracing
from jitops.cli import tables


class _TooOld(Error):
    pass


def _launcher() -> str:
    try:
        return str(import_module("jitops.loader.native").launcher.__file__)
    except ImportError as error:
        raise Error(str(error)) from None


def _torch() -> str:
    try:
        version = metadata.version("torch")
    except metadata.PackageNotFoundError:
        raise Error("the shipped ops need it, though building does not (pip install torch)") from None
    if shortfall := minimums.shortfall("torch", version):
        raise _TooOld(shortfall)
    return version


def _toolchain(backend: str) -> str:
    toolchain = toolchains.preferred(backend)
    found = _checked(toolchain)
    if (shipped := toolchains.preferred(backend, suits_nvrtc=True)).nvrtc and not toolchain.nvrtc:
        found += (
            f". The shipped ops for sm_90 go to {shipped.identity['compiler']}, at {shipped.nvrtc.library}"
        )
    return found


def _checked(toolchain: toolchains.Toolchain) -> str:
    backend = toolchain.backend
    runtime = toolchain.identity["runtime_major"]
    has_gpu = backend in map(archs.backend_of, devices.gpu_archs())
    if backend == "hip" and has_gpu:
        toolchains.require_same_hip(toolchain, devices.of(devices.ROCM, 0).runtime_major)
    if backend == "cuda" and has_gpu and runtime > (driver := devices.of(devices.CUDA, 0).runtime_major):
        name, cure = ("NVRTC", "install a torch for it") if toolchain.nvrtc else ("nvcc", "set CUDA_HOME")
        raise Error(f"{name} is CUDA {runtime}, but the driver runs only {driver} (update it, or {cure})")
    found = f"{toolchains.describe(toolchain.identity)}, at {toolchain.compiler[0]}"
    if toolchain.nvrtc:
        rest = "goes to nvcc" if toolchains.has_nvcc() else f"needs nvcc: {nvrtc.HOW_TO_GET_NVCC}"
        found = (
            f"{toolchains.describe(toolchain.identity)}, at {toolchain.nvrtc.library}. "
            f"A .cu file with both host and device code {rest}"
        )
    if shortfalls := toolchain.shortfalls():
        raise _TooOld(f"{'; '.join(shortfalls)} ({found})")
    return found


def _tracer() -> str:
    if found := tracing.tracer():
        return found
    raise Error("it is not built, so a rebuild may miss a computed __has_include (reinstall jitops)")


def _contents(cache: str) -> str:
    items = list(inventory.items(cache))
    size = tables.size_text(sum(inventory.size_of(item.directory) for item in items))
    held = ", ".join(sorted({item.arch for item in items}))
    return f"{cache}: {tables.entries_text(len(items))}, {size}" + (f", for {held}" if held else "")


def _cache() -> str:
    existing = cache = settings.cache_dir()
    while not os.path.exists(existing):
        existing = os.path.dirname(existing)
    if not (os.path.isdir(existing) and os.access(existing, os.W_OK)):
        raise Error(f"{_contents(cache)}; it cannot be written (set JITOPS_CACHE_DIR to build)")
    return _runnable(cache, existing)


def _runnable(cache: str, existing: str) -> str:
    if problem := lookup.mount_problem(existing):
        raise Error(f"{cache}: {problem}")
    return _contents(cache)


def _prebuilt(cache: str) -> str:
    if not inventory.archs_in(cache):
        raise Error(f"{cache} holds no cache (point JITOPS_PREBUILT at the folder above the arch folders)")
    return _runnable(cache, cache)


def _archs_in(folder: str) -> set[str]:
    return {arch for of_module in bundle.index_of(folder).values() for arch in of_module}


def _prebuilt_ops(folder: str) -> str:
    return f"{folder}: for {', '.join(sorted(_archs_in(folder))) or 'no arch'}"


def _must_build(own_archs: set[str]) -> bool:
    folder = paths.shipped_bundle()
    try:
        return not (settings.no_build() or (folder and own_archs <= _archs_in(folder)))
    except Error:  # which its own check tells
        return True


def _checks(own_archs: set[str]) -> Iterator[tuple[str, bool, Callable[[], str]]]:
    """Each check's name, whether this machine needs it to pass, and the check."""
    builds, needed = _must_build(own_archs), set(map(archs.backend_of, own_archs))
    yield "launcher", True, _launcher
    yield "tracer", builds, _tracer
    yield "torch", False, _torch
    yield "ninja", builds, ninja.find
    for backend in archs.BACKENDS:
        yield f"{backend} compiler", builds and backend in needed, partial(_toolchain, backend)
    yield "cache", builds, _cache
    for cache in settings.prebuilt_dirs():
        yield "prebuilt cache", True, partial(_prebuilt, cache)
    if folder := paths.shipped_bundle():
        yield "prebuilt ops", True, partial(_prebuilt_ops, folder)


def run(arguments: argparse.Namespace) -> int:
    gpus = Counter(devices.gpu_archs())
    version = f"{jitops.__version__}, commit {commits.of(paths.PACKAGE) or 'unknown'}"
    seen = ", ".join(f"{count} x {arch}" for arch, count in gpus.items())
    rows = [
        ["ok", "jitops", f"{version}, on Python {platform.python_version()}"],
        ["ok" if gpus else "absent", "GPUs", seen or "CPU tensors still run; to prebuild, pass --arch"],
    ]
    for name, needed, check in _checks(set(gpus) or {"cpu"}):
        try:
            rows.append(["ok", name, check()])
        except _TooOld as error:
            rows.append(["PROBLEM" if needed or name == "torch" else "too old", name, str(error)])
        except Error as error:
            rows.append(["PROBLEM" if needed else "absent", name, str(error)])
    tables.print_table(rows)
    return int(any(row[0] == "PROBLEM" for row in rows))
