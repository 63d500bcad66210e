"""Finding the entries for some inputs. It takes no lock, and works on a cache that it cannot write."""

import contextlib
import os
import warnings
from collections.abc import Iterator

from jitops.base import settings
from jitops.base.errors import ToolchainError
from jitops.build import entry, index, layout, toolchains
from jitops.build.entry import Entry
from jitops.build.inputs import Inputs
from jitops.build.recipe import Recipe
from jitops.build.toolchains import Toolchain


def for_call(inputs: Inputs) -> Iterator[Entry]:
    """The entries that a call may load, best first."""
    for cache in settings.prebuilt_dirs():
        yield from in_cache(cache, inputs, None)
    own = settings.cache_dir_or_none()
    if own and os.path.isdir(layout.index(own, inputs.recipe.arch, inputs.key)):
        yield from _in_own_cache(own, inputs, _toolchain_of_a_call(inputs.recipe))


def for_build(cache: str, inputs: Inputs, toolchain: Toolchain, *, is_exact: bool = False) -> Entry | None:
    """The entry that makes a build needless. With `is_exact`, it is that toolchain's."""
    # Not in the prebuilt caches: what `jitops build` leaves must be whole, to be copied elsewhere.
    return next((in_cache if is_exact else _in_own_cache)(cache, inputs, toolchain), None)


def _in_own_cache(cache: str, inputs: Inputs, toolchain: Toolchain | None) -> Iterator[Entry]:
    yield from in_cache(cache, inputs, toolchain)
    if not (toolchain and toolchain.nvrtc):
        return
    if not toolchains.has_nvcc():
        # A cache that was filled where there is a toolkit serves the nodes that have none.
        for found in in_cache(cache, inputs, None):
            if inputs.recipe.suits_nvrtc or not toolchains.is_nvrtc(found.manifest["toolchain"]):
                yield found
    elif not toolchains.is_nvrtc_required() and (nvcc := toolchains.find_or_none("cuda")):
        yield from in_cache(cache, inputs, nvcc)  # nobody asked for NVRTC, so either will do


def all_caches() -> list[str]:
    return list(dict.fromkeys(filter(None, [*settings.prebuilt_dirs(), settings.cache_dir_or_none()])))


def has_module(module: str, arch: str) -> bool:
    """Whether any cache has any build of a module. Unlike a lookup, it reads no source."""
    names = (name for cache in all_caches() for name in layout.names_in(os.path.join(cache, arch)))
    return any(name.startswith(f"{module}-") for name in names)


def mount_problem(directory: str) -> str | None:
    """Why no library in it can be loaded, if that is so."""
    with contextlib.suppress(OSError):
        if os.statvfs(directory).f_flag & os.ST_NOEXEC:
            return "its file system is mounted noexec (point JITOPS_CACHE_DIR or JITOPS_PREBUILT at another)"
    return None


def _toolchain_of_a_call(recipe: Recipe) -> Toolchain | None:
    """Where a call could build, the entry must be what it would build. Elsewhere any compiler's will do."""
    try:
        return None if settings.no_build() else toolchains.for_recipe(recipe)
    except ToolchainError:
        return None


def required_toolchain(backend: str, is_by_nvrtc: bool, suits_nvrtc: bool) -> Toolchain | None:
    """The same for an entry whose recipe is unknown, and so may need the nvcc that built it."""
    if settings.no_build() or (suits_nvrtc and not toolchains.has_nvcc()):
        return None
    if not is_by_nvrtc:
        return toolchains.find_or_none(backend)
    try:
        return toolchains.preferred(backend, suits_nvrtc)
    except ToolchainError:
        return None


def in_cache(cache: str, inputs: Inputs, toolchain: Toolchain | None) -> Iterator[Entry]:
    for key, record in index.keys(cache, inputs):
        for found in _under(os.path.join(cache, inputs.recipe.arch, key), inputs, toolchain):
            if record and cache not in settings.prebuilt_dirs():
                index.promote(record)
            yield found


def _under(parent: str, inputs: Inputs, toolchain: Toolchain | None) -> Iterator[Entry]:
    for name in layout.names_in(parent):
        if not layout.ENTRY_NAME.fullmatch(name) or (toolchain and not name.startswith(toolchain.digest)):
            continue
        try:
            found = entry.read(os.path.join(parent, name))
            same_machine = found.manifest["toolchain"]["machine"] == os.uname().machine
            footprint = found.footprint
            if not (same_machine and footprint and footprint.holds(inputs, could_build=bool(toolchain))):
                continue
            found.verify()
        except entry.DamagedEntry as damage:
            message = (
                f"jitops: the cache entry {os.path.join(parent, name)} is damaged and is not used: {damage}"
            )
            warnings.warn(message, RuntimeWarning, stacklevel=1)
        except (entry.ForeignEntry, OSError):
            continue
        else:
            yield found
