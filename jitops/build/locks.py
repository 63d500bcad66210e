"""Locks that save duplicate builds. Correctness never rests on them: see publish.py."""

import contextlib
import fcntl
import os

from jitops.base import forking
from jitops.build import layout, sharing


class BuildLock:
    """It dies with its process, even one that has forked."""

    def __init__(self, cache: str, arch: str, key: str) -> None:
        self._cache, self._path = cache, layout.housekeeping(cache, arch, "locks", f"{key}.lock")
        self._descriptor: int | None = None
        self._owner = os.getpid()

    def try_acquire(self) -> bool:
        """False only while someone else holds it. Where locking fails, everyone may build."""
        try:
            sharing.make_directory(self._cache, os.path.dirname(self._path))
            self._descriptor = forking.keep_from_children(sharing.open_for_anyone(self._path))
            fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            self.release()
            return not isinstance(error, BlockingIOError)
        return True

    def release(self) -> None:
        descriptor, self._descriptor = self._descriptor, None
        if descriptor is not None and self._owner == os.getpid():
            with contextlib.suppress(OSError):
                fcntl.flock(descriptor, fcntl.LOCK_UN)  # for a child that C code has forked
            with contextlib.suppress(OSError):
                forking.close(descriptor)
