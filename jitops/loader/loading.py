"""From a recipe to a loaded library: look in its bundle and the caches, build on a miss, load."""

import contextlib
import os
from collections.abc import Iterable, Sequence

from jitops import devices
from jitops.base import archs, settings
from jitops.base.errors import BuildError, Error, NotBuiltError, ToolchainError
from jitops.build import commits, lookup, toolchains
from jitops.build.entry import Entry
from jitops.build.inputs import Inputs
from jitops.build.recipe import Recipe, Variant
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
    found = _load_cached(recipe, device, misfits) if was_ever_built(recipe) else None
    for misfit in misfits:
        _say_if_verbose(misfit)
    return found


def was_ever_built(recipe: Recipe) -> bool:
    """Whether its bundle or a cache has any library of the recipe's module and arch. It reads no source."""
    if folder := recipe.bundle:
        from jitops.build import bundle

        if bundle.has_module(folder, recipe.module, recipe.arch):
            return True
    return lookup.has_module(recipe.module, recipe.arch)


def bundled_variants(recipe: Recipe) -> list[Variant]:
    """Those that its bundle has of the recipe's module and arch."""
    if folder := recipe.bundle:
        from jitops.build import bundle

        with contextlib.suppress(bundle.Unfit):
            libraries = bundle.libraries_of(folder, recipe.module)
            return [library.variant for library in libraries if library.arch == recipe.arch]
    return []


def find_or_build(recipes: Sequence[Recipe]) -> list[str]:
    """The path of each recipe's library, in its bundle or else in the cache. Loads nothing."""
    from jitops.build import builder, bundle

    found: dict[Recipe, str] = {}
    misfits: dict[Recipe, list[str]] = {recipe: [] for recipe in recipes}
    for recipe in recipes:
        if folder := recipe.bundle:
            if path := bundle.find(folder, recipe, lambda library: library.path, misfits[recipe]):
                found[recipe] = path
            else:
                _inputs(recipe, misfits[recipe])
    missing = [recipe for recipe in recipes if recipe not in found]
    for target in builder.build(missing) if missing else ():
        if isinstance(error := target.outcome, NotBuiltError):
            raise type(error)("\n".join([str(error), *misfits[target.recipe]]))
        found[target.recipe] = target.result().library
    return [found[recipe] for recipe in recipes]


def prove_loadable(recipes: Iterable[Recipe], device: devices.Device) -> None:
    """Raises what a first call would. Builds at most one of the recipes, and makes no GPU context."""
    unattached = device._replace(driver=0)
    missing, any_cached = None, False
    misfits: list[str] = []
    for recipe in recipes:
        if _load_cached(recipe, unattached, [] if missing else misfits):
            any_cached = True
        else:
            missing = missing or recipe
        if missing and any_cached:
            _require_permission_to_build(missing, misfits)
            _require_compiler(missing, misfits)
            return
    if missing:
        load(missing, unattached)


def _load_cached(recipe: Recipe, device: devices.Device, misfits: list[str]) -> tuple[object, str] | None:
    if (folder := recipe.bundle) and (loaded := _load_bundled(folder, recipe, device, misfits)):
        return loaded
    for entry in lookup.for_call(_inputs(recipe, misfits)):
        if loaded := _try(entry, device, misfits):
            commits.note(entry, recipe)
            _say_if_verbose(f"loaded {recipe} from {entry.library}")
            return loaded
    return None


def _load_bundled(
    folder: str, recipe: Recipe, device: devices.Device, misfits: list[str]
) -> tuple[object, str] | None:
    from jitops.build import bundle

    def load_it(library: bundle.Library) -> tuple[object, str]:
        if not (problem := _runtime_problem(library.facts["runtime_major"], device)):
            try:
                return _open(library.path, device), library.path
            except OSError as error:
                problem = str(error)
        raise bundle.Unfit(f"{library.path} does not fit: {problem}")

    if loaded := bundle.find(folder, recipe, load_it, misfits):
        _say_if_verbose(f"loaded {recipe} from {loaded[1]}")
    else:
        _say_if_verbose(f"{recipe} is not taken from its bundle: {misfits[-1]}")
    return loaded


def _inputs(recipe: Recipe, misfits: list[str]) -> Inputs:
    """A module with a bundle need not have its sources, and then the bundle's fault is the one to tell."""
    cannot_load = f"cannot load {recipe}: {'; and '.join(misfits)}"
    if not recipe.sources:
        raise NotBuiltError(cannot_load)
    try:
        return Inputs(recipe)
    except BuildError as error:
        if not recipe.prebuilt or all(os.path.exists(s.path) for s in recipe.sources if s.directory):
            raise
        raise NotBuiltError(f"{cannot_load}\nAnd jitops {error}") from None


def _require_compiler(recipe: Recipe, misfits: list[str]) -> None:
    try:
        toolchains.for_recipe(recipe)
    except ToolchainError as error:
        from jitops.build import messages

        raise NotBuiltError(messages.not_built(recipe, str(error), misfits)) from None


def _say_if_verbose(text: str) -> None:
    if settings.verbose():
        from jitops.build import messages

        messages.say(text)


def _require_permission_to_build(recipe: Recipe, misfits: list[str]) -> None:
    if settings.no_build():
        from jitops.build import messages

        raise NotBuiltError(messages.not_built(recipe, "JITOPS_NO_BUILD is set", misfits))


def _try(entry: Entry, device: devices.Device, misfits: list[str]) -> tuple[object, str] | None:
    if not (problem := _runtime_problem(entry.manifest["toolchain"]["runtime_major"], device)):
        # The dynamic linker is the judge of whether the C and C++ runtimes fit.
        try:
            return _open(path := _unused_spelling(entry), device), path
        except OSError as error:
            problem = lookup.mount_problem(entry.directory) or str(error)
    misfits.append(f"{entry.directory} does not fit: {problem}")
    return None


def _runtime_problem(built_for: int, device: devices.Device) -> str | None:
    backend = archs.backend_of(device.arch)
    # CUDA's driver runs what older toolkits built. A HIP runtime has no such promise across major versions.
    if built_for > device.runtime_major or (backend == "hip" and built_for != device.runtime_major):
        return f"it needs {backend.upper()} {built_for}, and this machine runs {device.runtime_major}"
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
