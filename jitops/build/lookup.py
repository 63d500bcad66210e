"""Finding the entries for some inputs. It takes no lock and writes nothing."""

import os
import warnings
from collections.abc import Iterator

from jitops import settings
from jitops.build import entry, layout, toolchains
from jitops.build.entry import Entry
from jitops.build.inputs import Inputs
from jitops.build.toolchains import Toolchain


def for_call(inputs: Inputs) -> Iterator[Entry]:
    """The entries that a call may load, best first."""
    if inputs.recipe.supplied is not None:
        # A call cannot build these again, so any compiler's will do.
        found = (each for cache in all_caches() for each in in_cache(cache, inputs, None))
        yield from sorted(found, key=lambda each: -each.serial)
        return
    for cache in settings.prebuilt_dirs():
        yield from in_cache(cache, inputs, None)
    cache = settings.cache_dir()
    if os.path.isdir(os.path.join(cache, inputs.recipe.arch, inputs.key)):
        yield from in_cache(cache, inputs, required_toolchain(inputs.recipe.backend))


def for_build(cache: str, inputs: Inputs, toolchain: Toolchain) -> Entry | None:
    """The entry that makes a build needless."""
    # Not in the prebuilt caches: what `jitops build` leaves must be whole, to be copied elsewhere.
    found = in_cache(cache, inputs, toolchain)
    if inputs.recipe.supplied is None:
        return next(found, None)
    # Calls must end up on this build's objects, though others have been supplied since it was last run.
    newest = max(found, key=lambda each: each.serial, default=None)
    if not newest or newest.supplied != inputs.supplied:
        return None
    rivals = (each for each in for_call(inputs) if each.serial > newest.serial and each.runs_with(newest))
    return newest if all(rival.supplied == inputs.supplied for rival in rivals) else None


def all_caches() -> list[str]:
    return list(dict.fromkeys([*settings.prebuilt_dirs(), settings.cache_dir()]))


def has_module(module: str, arch: str) -> bool:
    """Whether any cache has any build of a module. Unlike a lookup, it reads no source."""
    names = (name for cache in all_caches() for name in layout.names_in(os.path.join(cache, arch)))
    return any(name.startswith(f"{module}-") for name in names)


def required_toolchain(backend: str) -> Toolchain | None:
    """Where a call could build, the entry must be what it would build. Elsewhere any compiler's will do."""
    return None if settings.no_build() else toolchains.find_or_none(backend)


def in_cache(cache: str, inputs: Inputs, toolchain: Toolchain | None) -> Iterator[Entry]:
    parent = os.path.join(cache, inputs.recipe.arch, inputs.key)
    for name in layout.names_in(parent):
        if not layout.ENTRY_NAME.fullmatch(name) or (toolchain and not name.startswith(toolchain.digest)):
            continue
        try:
            found = entry.read(os.path.join(parent, name))
            same_machine = found.manifest["toolchain"]["machine"] == os.uname().machine
            if not (same_machine and inputs.matches(found.manifest["unscanned"])):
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
