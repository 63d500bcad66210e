"""Where things are in a cache.

<cache>/<arch>/<module>-<inputs digest>/<toolchain digest>[-<suffix>]/   an entry
<cache>/<arch>/<module>-<inputs digest>/<toolchain digest>-<serial>/     one with supplied objects
<cache>/<arch>/.jitops/commits/<commit>/<key>+<entry name>               the commit uses that entry
<cache>/<arch>/.jitops/{locks,logs,private}/
"""

import os
import re

KEY = re.compile(r"(.+)-[0-9a-f]{32}")
ENTRY_NAME = re.compile(r"[0-9a-f]{16}(-[0-9a-f]+)*")
HOUSEKEEPING = ".jitops"


def housekeeping(cache: str, arch: str, *names: str) -> str:
    return os.path.join(cache, arch, HOUSEKEEPING, *names)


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
