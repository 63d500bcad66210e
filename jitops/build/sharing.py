"""Making files in a cache. Where others may write a cache, they may use and add to what is made in it."""

import contextlib
import os
import stat


def make_directory(cache: str, path: str) -> None:
    """Makes a directory within a cache, and those above it."""
    if path == cache:
        os.makedirs(cache, exist_ok=True)
    elif not os.path.isdir(path):
        make_directory(cache, os.path.dirname(path))
        with contextlib.suppress(FileExistsError):
            os.mkdir(path)
            _share(path, 0o7777)


def write(path: str, content: bytes) -> None:
    with open(path, "wb") as stream:
        stream.write(content)
    _share(path, 0o444)


def open_for_anyone(path: str) -> int:
    """For a file that each user of the cache opens for writing, as a lock must be on NFS."""
    try:
        # Where /tmp's protections are on, O_CREAT is refused for another user's file.
        return os.open(path, os.O_RDWR | os.O_CLOEXEC)
    except FileNotFoundError:
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_CLOEXEC, 0o666)
    _share(path, 0o666)
    return descriptor


def _share(path: str, wanted: int) -> None:
    """Gives those who may write the parent what they have there, whatever the umask."""
    with contextlib.suppress(OSError):
        parent = os.stat(os.path.dirname(path))
        group = stat.S_IRWXG | stat.S_ISGID if parent.st_mode & stat.S_IWGRP else 0
        others = stat.S_IRWXO | stat.S_ISVTX if parent.st_mode & stat.S_IWOTH else 0
        if group or others:
            os.chmod(path, os.stat(path).st_mode | parent.st_mode & (group | others) & wanted)
            os.chown(path, -1, parent.st_gid)
