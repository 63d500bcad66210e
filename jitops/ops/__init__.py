"""The import paths that AITER's users know. They only re-export the families' ops."""

from typing import Any

from jitops import families
from jitops.base import moved
from jitops.base.lazy import submodules_of

_submodule = submodules_of(__name__)


def __getattr__(name: str) -> Any:
    if name != "FAMILIES":
        return _submodule(name)
    # Version 0.1 listed the public names here, by their file.
    files = {f"jitops.{new}": old.removeprefix("ops.") for old, new in moved.MODULES.items()}
    homes = families.homes()
    return {
        files[home]: tuple(n for n in homes if homes[n] == home) for home in homes.values() if home in files
    }
