"""Locks that save duplicate builds. Correctness never rests on them: see publish.py."""

import contextlib
import inspect
import os

import filelock

from jitops.build import layout

# Newer filelocks replace a missing flock with a marker file, which a killed builder would leave behind.
_NO_MARKER = {"fallback_to_soft": False}
_OPTIONS = (
    _NO_MARKER if _NO_MARKER.keys() <= inspect.signature(filelock.FileLock.__init__).parameters.keys() else {}
)


class BuildLock:
    def __init__(self, cache: str, arch: str, key: str) -> None:
        self.path = layout.housekeeping(cache, arch, "locks", f"{key}.lock")
        self._lock = filelock.FileLock(self.path, **_OPTIONS)  # type: ignore[arg-type]

    def try_acquire(self) -> bool:
        """False only while someone else holds it. Where locking fails, everyone may build."""
        try:
            os.makedirs(os.path.dirname(self.path), exist_ok=True)
            self._lock.acquire(timeout=0)
        except filelock.Timeout:
            return False
        except (OSError, NotImplementedError):
            pass
        return True

    def release(self) -> None:
        with contextlib.suppress(OSError):
            self._lock.release()
