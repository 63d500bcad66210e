"""Putting an export's files in their folder, beside whatever else is there."""

import contextlib
import fcntl
import os
from collections.abc import Iterable, Mapping
from pathlib import Path

from jitops.base.errors import Error

# Each file holds this, so that a later export knows which files it may replace.
MARK = "Written by `jitops export --cxx`, format 1."
_ANY_MARK = MARK.partition(",")[0].encode()


def check(folder: Path, names: Iterable[str]) -> None:
    for path in (folder / name for name in names):
        nearest = next(parent for parent in path.absolute().parents if os.path.lexists(parent))
        if not nearest.is_dir():
            raise Error(f"cannot export to {folder}: {nearest} is not a folder")
        if os.path.lexists(path) and not (path.is_file() and _ANY_MARK in path.read_bytes()):
            raise Error(f"will not replace {path}, which no export wrote: move it, or pass another --name")


def place(folder: Path, files: Mapping[str, bytes]) -> None:
    """Writes all beside their places, and only then renames each. A process keeps the library that it has.

    A kill among the renames may leave an earlier header, which Function.symbol makes harmless.
    """
    folder.mkdir(parents=True, exist_ok=True)
    staged = {folder / name: (folder / name).with_name(f".{Path(name).name}.jitops-export") for name in files}
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with contextlib.suppress(OSError):  # a file system without locks
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        check(folder, files)
        for (path, temporary), content in zip(staged.items(), files.values(), strict=True):
            path.parent.mkdir(parents=True, exist_ok=True)
            temporary.unlink(missing_ok=True)
            mode = 0o777 if path.suffix == ".so" else 0o666
            with open(os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as stream:
                stream.write(content)
                stream.flush()
                os.fsync(stream.fileno())
        for path, temporary in staged.items():
            os.replace(temporary, path)
    finally:
        for temporary in staged.values():
            with contextlib.suppress(OSError):
                temporary.unlink()
        os.close(descriptor)
