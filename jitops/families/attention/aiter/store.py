"""The copies of AITER's objects that a cache keeps, so that its libraries need no other folder.

They are ordinary code objects of ordinary modules. <cache>/<arch>/aiter/v1-<serial>/ holds one arch's, under
their paths in AITER's own folder; v1 is the version of this layout.
"""

import contextlib
import os
import re
import shutil
import time
from collections.abc import Iterator, Mapping
from pathlib import Path

from jitops.base import settings
from jitops.build import layout, lookup, publish, sharing

_NAME = re.compile(r"v1-([0-9a-f]+)")


def _top(cache: str, arch: str) -> str:
    return os.path.join(cache, arch, "aiter")


def _copies(caches: list[str], arch: str) -> dict[str, int]:
    """Each folder, with its serial."""
    names = ((cache, name) for cache in caches for name in layout.names_in(_top(cache, arch)))
    return {
        os.path.join(_top(cache, arch), name): int(match[1], 16)
        for cache, name in names
        if (match := _NAME.fullmatch(name))
    }


def newest(arch: str) -> str | None:
    """The folder that was stored last, in whichever cache."""
    copies = _copies(lookup.all_caches(), arch)
    return max(copies, key=copies.__getitem__, default=None)


@contextlib.contextmanager
def storing(arch: str, images: Mapping[str, bytes]) -> Iterator[None]:
    """Makes these the newest. The cache's earlier ones go, unless an exception says that the build failed."""
    cache, current = settings.cache_dir(), newest(arch)
    earlier = _copies([cache], arch)
    if current in earlier and _holds(current, images):
        yield
        return
    # Later than every other, even one from a machine whose clock is ahead.
    serial = max([time.time_ns(), *(other + 1 for other in _copies(lookup.all_caches(), arch).values())])
    private, folder = (
        publish.private_directory(cache, arch),
        os.path.join(_top(cache, arch), f"v1-{serial:x}"),
    )
    try:
        for path, image in images.items():
            sharing.make_directory(cache, os.path.dirname(os.path.join(private, path)))
            sharing.write(os.path.join(private, path), image)
        sharing.make_directory(cache, _top(cache, arch))
        os.rename(private, folder)
        yield
    except BaseException:
        _remove([private, folder])
        raise
    _remove(list(earlier))


def remove_all(cache: str, arch: str) -> None:
    _remove(list(_copies([cache], arch)))


def _holds(folder: str, images: Mapping[str, bytes]) -> bool:
    with contextlib.suppress(OSError):
        return all(Path(folder, path).read_bytes() == image for path, image in images.items())
    return False


def _remove(folders: list[str]) -> None:
    for folder in folders:
        shutil.rmtree(folder, ignore_errors=True)
        with contextlib.suppress(OSError):
            os.rmdir(os.path.dirname(folder))
