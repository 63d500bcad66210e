"""A footprint: what a build read and looked for outside the toolchain. An entry holds while that does."""

import os
import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from jitops.base import limits, settings
from jitops.build.inputs import Files, Inputs, digest_of

# For more names than this, listing a directory is quicker than asking for each.
_FEW_NAMES = 8
_LARGEST_HASHED = 4 << 20  # of the files that are not headers, so that a hit stays quick


class Footprint(NamedTuple):
    """All are by label, as inputs.py defines it."""

    headers: dict[str, str]  # the state of each file that the preprocessor found
    absent: dict[str, str]  # for a directory, the names that were not found in it, joined by "/"
    # The state of other files that the tools read, such as response files and archives. A node that only
    # runs the library may lack these.
    others: dict[str, str]
    # The outline of what matters only where a build could run: shared libraries, very large files, files
    # that those tools did not find, and the variables that steered them.
    surroundings: dict[str, str]

    def changes(self, files: Files, *, could_build: bool) -> Iterator[str]:
        """A sentence for each way in which a build would now see something else."""
        for label, then in self.headers.items():
            if (now := files.state(label, limits.TEXT_BYTES)) != then:
                yield _change(files.path(label), now)
        for label, then in self.others.items():
            if (now := files.state(label)) != then and (now or could_build):
                yield _change(files.path(label), now)
        for label, then in self.surroundings.items() if could_build else ():
            if outline(files.path(label)) != then:
                yield _change(files.path(label), "changed")
        directories = _Directories(files)
        for label, names in self.absent.items():
            for path in directories.existing(label, names):
                yield f"{os.path.normpath(path)} is new, and the compiler looks for it"

    def holds(self, files: Files, *, could_build: bool) -> bool:
        return next(self.changes(files, could_build=could_build), None) is None


def is_hashed(path: str) -> bool:
    """Whether a file that is no header belongs among the others, and not among the surroundings."""
    try:
        return os.path.getsize(path) <= _LARGEST_HASHED and not _is_shared_library(path)
    except OSError:
        return True


def outline(path: str) -> str:
    """What tells that a file or a $VARIABLE has changed, without reading it."""
    if path.startswith("$"):
        return settings.variable(path[1:])
    try:
        status = os.stat(path)
        # The link takes only its name, and the loader reads it anew.
        if _is_shared_library(path):
            return os.path.basename(os.path.realpath(path))
    except OSError:
        return ""
    return f"{status.st_size} {status.st_ctime_ns} {status.st_mtime_ns}"


def _is_shared_library(path: str) -> bool:
    if not re.search(r"\.so(\.\d+)*$", path):
        return False
    with open(path, "rb") as stream:  # a linker script may have such a name
        return stream.read(4) == b"\x7fELF"


def key_of(inputs: Inputs, headers: Mapping[str, str | None], others: Mapping[str, str]) -> str:
    """The name of the cache directory for a description whose files have these states."""
    return f"{inputs.recipe.module}-{digest_of([inputs.key, headers, others])[:32]}"


def _change(path: str, now: str | None) -> str:
    return f"{os.path.normpath(path)} {'changed' if now else 'is gone'}"


class _Directories:
    """Tells which names exist, with few system calls: most directories that were tried do not exist."""

    def __init__(self, files: Files) -> None:
        self._files = files
        self._listings: dict[str, set[str] | None] = {}  # in lower case, which a file system may ignore

    def existing(self, label: str, joined_names: str) -> list[str]:
        if self._is_known_absent(label):
            return []
        directory, names = self._files.path(label), joined_names.split("/")
        if len(names) > _FEW_NAMES and (listed := self._list(label, directory)) is not None:
            names = [name for name in names if name.lower() in listed]
        return [path for name in names if os.access(path := os.path.join(directory, name), os.F_OK)]

    def _is_known_absent(self, label: str) -> bool:
        while "/" in label:
            label, _, name = label.rpartition("/")
            if (listed := self._listings.get(label)) is not None:
                return bool(name) and name.lower() not in listed
        return False

    def _list(self, label: str, directory: str) -> set[str] | None:
        try:
            self._listings[label] = {".", "..", *map(str.lower, os.listdir(directory))}
        except (FileNotFoundError, NotADirectoryError):
            self._listings[label] = set()
        except OSError:  # it may be searched, though not listed
            self._listings[label] = None
        return self._listings[label]
