"""Where things are in a cache.

<cache>/<arch>/<key>/<toolchain digest>-<suffix>/                 an entry; a key is <module>-<digest>
<cache>/<arch>/index/<module>-<description digest>/<digest>.json  a record of the index
<cache>/<arch>/tuned/<module>-<question digest>/<digest>.json     a result of tuning
<cache>/<arch>/.jitops/commits/<commit>/<key>+<entry name>        the commit uses that entry
<cache>/<arch>/.jitops/{locks,logs,private}/
"""

import os
import re

KEY = re.compile(r"(.+)-[0-9a-f]{32}")
ENTRY_NAME = re.compile(r"[0-9a-f]{16}(-[0-9a-f]+)*")
HOUSEKEEPING = ".jitops"


def housekeeping(cache: str, arch: str, *names: str) -> str:
    return os.path.join(cache, arch, HOUSEKEEPING, *names)


def index(cache: str, arch: str, *names: str) -> str:
    # Not hidden, since a cache is of no use without it, and some tools that copy leave hidden files out.
    return os.path.join(cache, arch, "index", *names)


def tuned(root: str, arch: str, *names: str) -> str:
    """`root` is a cache or a bundle."""
    return os.path.join(root, arch, "tuned", *names)


def split(entry_directory: str) -> tuple[str, str, str, str]:
    """An entry's cache, arch, key and name."""
    cache, arch, key, name = entry_directory.rsplit(os.sep, 3)
    return cache or os.sep, arch, key, name


def names_in(directory: str) -> list[str]:
    """Nothing if it cannot be read: others may clean or delete a cache at any time."""
    try:
        return sorted(os.listdir(directory))
    except OSError:
        return []
