"""From a recipe to a loaded library: look in the caches, build on a miss, load."""

import os
from collections.abc import Iterable

from jitops import devices
from jitops.base import archs, settings
from jitops.base.errors import Error, NotBuiltError
from jitops.build import commits, lookup, toolchains
from jitops.build.entry import Entry
from jitops.build.inputs import Inputs
from jitops.build.recipe import Recipe
from jitops.loader.native import launcher

# A build is repeated only if someone deletes its result before it is loaded.
_MAX_BUILDS = 5

# For each path, the digests of the libraries that this process has opened there.
_opened: dict[str, list[str]] = {}


def load(recipe: Recipe, device: devices.Device, loaded_path: str | None = None) -> tuple[object, str]:
    """The launcher's handle of the library on a device, and its path."""
    if loaded_path:
        try:
            return _open(loaded_path, device), loaded_path
        except OSError as error:
            raise Error(f"cannot load {recipe} on device {device.ordinal}: {error}") from None
    misfits: list[str] = []
    if cached := _load_cached(recipe, device, misfits):
        return cached
    from jitops.build import builder

    for _ in range(_MAX_BUILDS):
        _require_permission_to_build(recipe, misfits)
        if recipe.backend == "hip" and (toolchain := toolchains.find_or_none("hip")):
            toolchains.require_same_hip(toolchain, device.runtime_major)
        entry = builder.build([recipe], misfits=misfits)[0].result()
        if loaded := _try(entry, device, misfits):
            return loaded
        if os.path.exists(entry.library):
            break
    raise Error(f"cannot load {recipe}: {misfits[-1]}")


def load_if_cached(recipe: Recipe, device: devices.Device) -> tuple[object, str] | None:
    """As `load`, but it never builds, and a module that was never built costs no reading of its sources."""
    misfits: list[str] = []
    found = _load_cached(recipe, device, misfits) if lookup.has_module(recipe.module, recipe.arch) else None
    for misfit in misfits:
        _say_if_verbose(misfit)
    return found


def prove_loadable(recipes: Iterable[Recipe], device: devices.Device) -> None:
    """Raises what a first call would. Builds at most one of the recipes, and makes no GPU context."""
    unattached = device._replace(driver=0)
    missing, any_cached = None, False
    for recipe in recipes:
        if _load_cached(recipe, unattached, []):
            any_cached = True
        else:
            missing = missing or recipe
        if missing and any_cached:
            _require_permission_to_build(missing, [])
            toolchains.find(missing.backend)
            return
    if missing:
        load(missing, unattached)


def _load_cached(recipe: Recipe, device: devices.Device, misfits: list[str]) -> tuple[object, str] | None:
    for entry in lookup.for_call(Inputs(recipe)):
        if loaded := _try(entry, device, misfits):
            commits.note(entry, recipe)
            _say_if_verbose(f"loaded {recipe} from {entry.library}")
            return loaded
    return None


def _say_if_verbose(text: str) -> None:
    if settings.verbose():
        from jitops.build import messages

        messages.say(text)


def _require_permission_to_build(recipe: Recipe, misfits: list[str]) -> None:
    if settings.no_build():
        from jitops.build import messages

        raise NotBuiltError(messages.not_built(recipe, "JITOPS_NO_BUILD is set", misfits))


def _try(entry: Entry, device: devices.Device, misfits: list[str]) -> tuple[object, str] | None:
    backend, built_for = archs.backend_of(device.arch), entry.manifest["toolchain"]["runtime_major"]
    # CUDA's driver runs what older toolkits built. A HIP runtime has no such promise across major versions.
    if built_for > device.runtime_major or (backend == "hip" and built_for != device.runtime_major):
        problem = f"it needs {backend.upper()} {built_for}, and this machine runs {device.runtime_major}"
    else:
        # The dynamic linker is the judge of whether the C and C++ runtimes fit.
        try:
            return _open(path := _unused_spelling(entry), device), path
        except OSError as error:
            problem = lookup.mount_problem(entry.directory) or str(error)
    misfits.append(f"{entry.directory} does not fit: {problem}")
    return None


def _unused_spelling(entry: Entry) -> str:
    """dlopen goes by name first, and would give an older library that was cleaned away from the same path."""
    digests, digest = _opened.setdefault(entry.library, []), entry.manifest["library"]["sha256"]
    if digest not in digests:
        digests.append(digest)
    return os.path.join(entry.directory, *["."] * digests.index(digest), os.path.basename(entry.library))


def _open(path: str, device: devices.Device) -> object:
    backend = archs.backend_of(device.arch) if device.driver else "cpu"
    return launcher.open_library(
        os.fsencode(path), backend, device.driver, device.ordinal, device.synchronous
    )
