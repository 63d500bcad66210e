"""Changing a bundle. Its index is replaced by one rename, so a reader sees all of an export or none."""

import contextlib
import fcntl
import json
import os
import shutil
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from jitops.build import bundle
from jitops.build.bundle import Index, Library
from jitops.build.inputs import digest_of, with_checksum

_LOCK, _STAGING = ".jitops-export.lock", ".jitops-export"
# In the staging folder: the files that an export has placed or is replacing, for whoever tidies up after it.
_JOURNAL = "journal.json"


@contextlib.contextmanager
def changing(folder: str) -> Iterator[None]:
    """Holds other exports off, and removes the exported files that the index ends up not listing."""
    os.makedirs(folder, exist_ok=True)
    with _locked(os.path.join(folder, _LOCK)):
        _tidy(folder)
        try:
            yield
        finally:
            _tidy(folder)


def contents(folder: str, problems: list[str]) -> list[Library]:
    """Every library that the bundle still lists legibly. Raises Unfit if it must be left alone."""
    found = []
    for module, digests in _index_or_nothing(folder, problems).items():
        for arch, digest in digests.items():
            try:
                found += bundle.libraries(folder, module, arch, digest)
            except bundle.Damaged:
                problems.append(f"the list of {module}'s libraries for {arch} was damaged")
    return found


def replace(
    folder: str, libraries: Iterable[Library], files: Mapping[str, str], results: Mapping[str, object] = {}
) -> None:
    """Makes the bundle hold these libraries.

    By their names there, `files` has the original of each new library, and `results` each new tuning result.
    """
    groups: dict[tuple[str, str], list[Library]] = {}
    for library in libraries:
        groups.setdefault((library.module, library.arch), []).append(library)
    index: Index = {}
    texts = dict(results)
    for (module, arch), group in sorted(groups.items()):
        listing = _listing(group)
        index.setdefault(module, {})[arch] = digest = digest_of(listing)
        texts[bundle.file_name(module, arch, digest, ".json")] = listing
    top = {"format": bundle.FORMAT, "modules": index}

    staging = Path(folder, _STAGING)
    staging.mkdir()
    _place(staging, staging / _JOURNAL, _json(sorted({*_listed(folder), *files, *texts})))
    for name, original in files.items():
        _place(staging, Path(folder, name), Path(original).read_bytes())
    for name, value in texts.items():
        _place(staging, Path(folder, name), _json(value))
    _place(staging, Path(folder, bundle.INDEX), _json(with_checksum(top)))


def _listing(libraries: list[Library]) -> dict[str, Any]:
    def order(library: Library) -> tuple[object, ...]:
        # Shorter values first, so that a table that rounds a size up meets the numbers in order.
        values = [(macro, len(value), value) for macro, value in library.variant]
        return values, library.facts["machine"], -library.facts["runtime_major"]

    places: dict[str, int] = {}
    listing: dict[str, list[Any]] = {"libraries": [], "sources": []}
    for library in sorted(libraries, key=order):
        place = places.setdefault(digest_of(library.sources), len(places))
        if place == len(listing["sources"]):
            listing["sources"].append(library.sources)
        listing["libraries"].append({**library.facts, "sources": place})
    return listing


def _json(value: object) -> bytes:
    return f"{json.dumps(value, indent=1)}\n".encode()


def _place(staging: Path, path: Path, content: bytes) -> None:
    """Never in place, which would kill a process that has the old file mapped."""
    with contextlib.suppress(OSError):
        if path.read_bytes() == content:
            return
    with open(staging / "next", "wb") as stream:
        stream.write(content)
        stream.flush()
        os.fsync(stream.fileno())
    path.parent.mkdir(parents=True, exist_ok=True)
    os.replace(staging / "next", path)


def _index_or_nothing(folder: str, problems: list[str]) -> Index:
    try:
        return bundle.index_of(folder)
    except bundle.Damaged:
        problems.append(f"{bundle.INDEX} was damaged")
        return {}


def _listed(folder: str) -> set[str]:
    index = _index_or_nothing(folder, [])
    names = {
        bundle.file_name(module, arch, digest, ".json")
        for module, digests in index.items()
        for arch, digest in digests.items()
    }
    return names.union(*([library.name, *library.facts["tuned"]] for library in contents(folder, [])))


def _tidy(folder: str) -> None:
    """Completes an export that replaced the index, and undoes one that failed or was killed before that."""
    staging = Path(folder, _STAGING)
    with contextlib.suppress(FileNotFoundError, ValueError):  # no journal, or a damaged one
        for name in set(json.loads((staging / _JOURNAL).read_bytes())) - _listed(folder):
            if os.path.isabs(name) or ".." in Path(name).parts:
                continue
            with contextlib.suppress(OSError):
                Path(folder, name).unlink(missing_ok=True)
                for parent in list(Path(name).parents)[:-1]:
                    Path(folder, parent).rmdir()  # fails at the first that is not empty
    shutil.rmtree(staging, ignore_errors=True)


@contextlib.contextmanager
def _locked(path: str) -> Iterator[None]:
    """The file is removed after use, so a waiter checks that it has locked the one that is there now."""
    while True:
        with open(path, "ab") as stream:
            with contextlib.suppress(OSError):  # a file system without locks
                fcntl.flock(stream, fcntl.LOCK_EX)
            try:
                if not os.path.samestat(os.fstat(stream.fileno()), os.stat(path)):
                    continue
            except FileNotFoundError:
                continue
            try:
                yield
            finally:
                Path(path).unlink(missing_ok=True)
            return
