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
    for cache in settings.prebuilt_dirs():
        yield from in_cache(cache, inputs, None)
    cache = settings.cache_dir()
    if os.path.isdir(os.path.join(cache, inputs.recipe.arch, inputs.key)):
        yield from in_cache(cache, inputs, required_toolchain(inputs.recipe.backend))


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
