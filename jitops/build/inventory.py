"""What a cache holds. Only paths of the shapes in layout.py count: anything else there is not jitops'."""

import os
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jitops.base import archs
from jitops.build import commits, entry, layout
from jitops.build.entry import Entry


class Item(NamedTuple):
    directory: str
    arch: str
    module: str
    commits: list[str]
    entry: Entry | None  # None if it is damaged or foreign
    foreign: bool


def subdirectories(directory: str) -> list[str]:
    """Their names. A symlink may lead out of the cache, so it is not one."""
    try:
        with os.scandir(directory) as found:
            return sorted(item.name for item in found if item.is_dir(follow_symlinks=False))
    except OSError:
        return []


def archs_in(cache: str) -> list[str]:
    def is_arch(name: str) -> bool:
        try:
            return archs.canonical(name) == name
        except ValueError:
            return False

    return list(filter(is_arch, layout.names_in(cache)))


def keys_in(cache: str, arch: str) -> Iterator[tuple[str, str]]:
    """Each key's module and directory."""
    for key in subdirectories(os.path.join(cache, arch)):
        if match := layout.KEY.fullmatch(key):
            yield match[1], os.path.join(cache, arch, key)


def items(cache: str, of_archs: Sequence[str] = ()) -> Iterator[Item]:
    for arch in of_archs or archs_in(cache):
        users = commits.users(cache, arch)
        for module, parent in keys_in(cache, arch):
            for name in filter(layout.ENTRY_NAME.fullmatch, subdirectories(parent)):
                directory, found, foreign = os.path.join(parent, name), None, False
                try:
                    found = entry.read(directory)
                except entry.DamagedEntry:
                    pass
                except entry.ForeignEntry:
                    foreign = True
                except OSError:
                    continue
                yield Item(directory, arch, module, users.get(directory, []), found, foreign)


def size_of(directory: str) -> int:
    try:
        with os.scandir(directory) as found:
            return sum(item.stat(follow_symlinks=False).st_size for item in found)
    except OSError:
        return 0
