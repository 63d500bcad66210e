"""A footprint: what a build read and looked for outside the toolchain. An entry holds while that does."""

import os
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from jitops.base import limits
from jitops.build.inputs import Files, Inputs, digest_of

# For more names than this, listing a directory is quicker than asking for each.
_FEW_NAMES = 8


class Footprint(NamedTuple):
    """All three are by label, as inputs.py defines it."""

    headers: dict[str, str]  # the state of each file that the preprocessor found
    absent: dict[str, str]  # for a directory, the names that were not found in it, joined by "/"
    # The state of other files that the tools read, such as response files and archives. A node that only
    # runs the library may lack these.
    others: dict[str, str]

    def changes(self, files: Files, *, needs_others: bool) -> Iterator[str]:
        """A sentence for each way in which a build would now see something else."""
        for label, then in self.headers.items():
            if (now := files.state(label, limits.TEXT_BYTES)) != then:
                yield _change(files.path(label), now)
        for label, then in self.others.items():
            if (now := files.state(label)) != then and (now or needs_others):
                yield _change(files.path(label), now)
        for label, names in self.absent.items():
            for path in _existing(files.path(label), names):
                yield f"{os.path.normpath(path)} is new, and the compiler looks for it"

    def holds(self, files: Files, *, needs_others: bool) -> bool:
        return next(self.changes(files, needs_others=needs_others), None) is None


def key_of(inputs: Inputs, headers: Mapping[str, str | None], others: Mapping[str, str]) -> str:
    """The name of the cache directory for a description whose files have these states."""
    return f"{inputs.recipe.module}-{digest_of([inputs.key, headers, others])[:32]}"


def _change(path: str, now: str | None) -> str:
    return f"{os.path.normpath(path)} {'changed' if now else 'is gone'}"


def _existing(directory: str, joined_names: str) -> list[str]:
    names = joined_names.split("/")
    if len(names) > _FEW_NAMES:
        try:
            # The file system may ignore case.
            listed = {".", "..", *map(str.lower, os.listdir(directory))}
            names = [name for name in names if name.lower() in listed]
        except (FileNotFoundError, NotADirectoryError):
            return []
        except OSError:
            pass  # it may be searched, though not listed
    elif len(names) > 1 and not os.access(directory, os.F_OK):
        return []
    return [path for name in names if os.access(path := os.path.join(directory, name), os.F_OK)]
