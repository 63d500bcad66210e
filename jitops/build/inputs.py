"""The inputs of a library, and their digest. It depends on no time stamp and no absolute path."""

import codecs
import hashlib
import json
import os
import re
from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Any, NamedTuple

from jitops import paths, settings
from jitops.build import flags
from jitops.build.recipe import BINARY_SUFFIXES, DEVICE_SUFFIXES, Recipe, Source
from jitops.errors import BuildError

DEVICE_PRELUDE = "jitops/detail/device_source.h"
INLINE = "inline"

# Matches under `#if 0` and in comments too: counting a header too many is safe.
_INCLUDE = re.compile(rb'include(?:_next)?[ \t(]*(?:"([^"\r\n\0]+)"|<([^>\r\n\0]+)>)')


def digest_of(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


class File(NamedTuple):
    path: str
    sha256: str
    stamp: tuple[int, ...]  # differs after any write, even one that is undone and hides its mtime


def read(path: str) -> tuple[File, bytes]:
    with open(path, "rb") as stream:
        status = os.fstat(stream.fileno())
        content = stream.read()
    stamp = (status.st_ctime_ns, status.st_mtime_ns, status.st_ino)
    return File(path, hashlib.sha256(content).hexdigest(), stamp), content


def try_read(path: str) -> File | None:
    try:
        return read(path)[0]
    except OSError:
        return None


def locate(label: str, roots: Mapping[str, str]) -> str:
    """The path of the file that a label names."""
    root, _, rest = label.partition("/")
    return os.path.join(roots[root], rest) if root in roots else label


class Inputs:
    """A recipe's files as they are now.

    Each directory that the compiler searches is a root, called d0, d1 and so on. A file's label is its path
    from one of them, such as d0/../common.h, and so stays the same when the tree moves.
    """

    def __init__(self, recipe: Recipe) -> None:
        self.recipe = recipe
        units = [*recipe.sources, *(source for _, source in recipe.code_objects)]
        directories = [
            *(file.directory for file in (*units, *recipe.depends) if file.directory),
            *recipe.include_dirs,
        ]
        self._root_names = {path: f"d{i}" for i, path in enumerate(dict.fromkeys(directories))}
        self.roots = {**{name: path for path, name in self._root_names.items()}, "jitops": paths.INCLUDE}
        self.include_roots = [*(self._root_names[path] for path in recipe.include_dirs), "jitops"]
        self.files: dict[str, File] = {}
        self.contents: dict[Source, bytes] = {}
        self._searched: set[tuple[object, ...]] = set()
        self._visited: set[tuple[str, str]] = set()
        self._real_directories: dict[str, str] = {}
        for unit in units:
            self._add_unit(unit)
        for file in recipe.depends:
            self.files[self.label_of(file)] = self._read(file.path, is_text=False)[0]
        if any(unit.suffix in DEVICE_SUFFIXES for unit in units):
            self._follow(f"include<{DEVICE_PRELUDE}>".encode(), None)

    def root_of(self, source: Source) -> str:
        return self._root_names[source.directory] if source.directory else INLINE

    def label_of(self, source: Source) -> str:
        return f"{self.root_of(source)}/{source.name}"

    @cached_property
    def description(self) -> dict[str, Any]:
        """What the digest covers, in the form in which a manifest keeps it."""
        recipe = self.recipe
        return {
            "arch": recipe.arch,
            "sources": [self.label_of(source) for source in recipe.sources],
            "code objects": [f"{name}={self.label_of(source)}" for name, source in recipe.code_objects],
            "include directories": self.include_roots,
            "defines": dict(recipe.defines),
            "flags": list(recipe.flags),
            "link flags": list(recipe.link_flags),
            "built-in flags": digest_of(flags.all_for(recipe.arch))[:16],
            "environment": settings.compiler_variables(recipe.backend),
            "files": {label: file.sha256 for label, file in self.files.items()},
        }

    @cached_property
    def key(self) -> str:
        """The name of the cache directory for these inputs."""
        return f"{self.recipe.module}-{digest_of(self.description)[:32]}"

    @cached_property
    def supplied(self) -> dict[str, str]:
        """The digest of each supplied object, by its file's name."""
        sources = [source for _, source in self.recipe.supplied or ()]
        return {source.name: hashlib.sha256(source.text or b"").hexdigest() for source in sources}

    def unscanned(self, labels: Iterable[str]) -> list[str]:
        """Those of the compiler's dependencies that the scan missed, as it does a computed include."""
        known = {os.path.realpath(file.path) for file in self.files.values()}
        return sorted({label for label in labels if os.path.realpath(locate(label, self.roots)) not in known})

    def matches(self, hashes: Mapping[str, str]) -> bool:
        found = (try_read(locate(label, self.roots)) for label in hashes)
        return all(
            file and file.sha256 == sha256 for file, sha256 in zip(found, hashes.values(), strict=True)
        )

    def _read(self, path: str, *, is_text: bool = True) -> tuple[File, bytes]:
        try:
            file, content = read(path)
        except OSError as error:
            raise BuildError(f"cannot build {self.recipe}: cannot read {path}: {error.strerror}") from None
        # A compiler would answer with pages of stray characters.
        if is_text and content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            raise BuildError(f"cannot build {self.recipe}: {path} is UTF-16 text: save it as UTF-8")
        return file, content

    def _add_unit(self, unit: Source) -> None:
        if unit.text is None:
            file, content = self._read(unit.path)
        else:
            file, content = File("", hashlib.sha256(unit.text).hexdigest(), ()), unit.text
        self.files[self.label_of(unit)] = file
        self.contents[unit] = content
        if unit.suffix not in BINARY_SUFFIXES:
            self._follow(content, self.root_of(unit) if unit.directory else None)

    def _follow(self, unit_content: bytes, unit_root: str | None) -> None:
        """Adds the headers that a unit reaches, searching for each as the compiler will."""
        pending = [(unit_content, unit_root)]
        while pending:
            content, beside = pending.pop()
            for quoted, angled in _INCLUDE.findall(content):
                places = [beside, *self.include_roots] if quoted and beside else self.include_roots
                if (search := (quoted or angled, *places)) in self._searched:
                    continue
                self._searched.add(search)
                labels = (os.path.join(place, os.fsdecode(quoted or angled)) for place in places)
                label = next((label for label in labels if os.path.isfile(locate(label, self.roots))), None)
                if label and self._first_visit(locate(label, self.roots)):
                    self.files[label], header = self._read(locate(label, self.roots))
                    pending.append((header, os.path.dirname(label)))

    def _first_visit(self, path: str) -> bool:
        directory, name = os.path.split(path)
        if directory not in self._real_directories:
            self._real_directories[directory] = os.path.realpath(directory)
        known = len(self._visited)
        self._visited.add((self._real_directories[directory], name))
        return len(self._visited) > known
