"""What a recipe declares, and the present state of any file that its build may depend on."""

import codecs
import hashlib
import json
import os
import stat
from collections.abc import Mapping
from functools import cached_property
from typing import Any, NamedTuple

from jitops.base import limits, paths, settings
from jitops.base.errors import BuildError
from jitops.build import flags
from jitops.build.recipe import BINARY_SUFFIXES, Recipe, Source

DEVICE_PRELUDE = "jitops/detail/device_source.h"
INLINE = "inline"
DEBUG_FLAGS = "flags of JITOPS_DEBUG"  # only the description of such a build has this
PROCESSOR = "the processor"  # a label that names no file, for what -march=native reads
# In an #include, or in an option of nvcc, which splits at commas and runs a shell.
_UNSPELLABLE = frozenset("""$`\\"';&|<>(){}*?~!#[],""")
_CHUNK = 1 << 16  # a larger one would be fresh pages each time

Stamp = tuple[int, ...]  # differs after any write, even one that is undone and hides its mtime


def digest_of(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def with_checksum(stored: Mapping[str, Any]) -> dict[str, Any]:
    return {**stored, "checksum": digest_of(stored)}


def remove_checksum(stored: dict[str, Any]) -> bool:
    """Says whether it was right."""
    return bool(stored.pop("checksum", None) == digest_of(stored))


def description_key(module: str, description: Mapping[str, Any]) -> str:
    return f"{module}-{digest_of(description)[:32]}"


class File(NamedTuple):
    state: str  # its SHA-256, or what it is if that cannot be had
    stamp: Stamp = ()
    is_utf16: bool = False


def read(path: str) -> File:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        status = os.fstat(descriptor)
        head = os.read(descriptor, min(status.st_size + 1, _CHUNK))
        digest = hashlib.sha256(head)
        while len(head) != status.st_size and (chunk := os.read(descriptor, _CHUNK)):
            digest.update(chunk)
    finally:
        os.close(descriptor)
    stamp = (status.st_ctime_ns, status.st_mtime_ns, status.st_ino)
    return File(digest.hexdigest(), stamp, head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)))


TOO_LARGE, NOT_A_FILE = File("too large"), File("not a file")


def examine(path: str, limit: int | None = None) -> File:
    """Raises OSError. It opens no pipe or device, which could block."""
    if path == PROCESSOR:
        from jitops.build import machine

        return File(digest_of(machine.processor()))
    status = os.stat(path)
    if not stat.S_ISREG(status.st_mode):
        return NOT_A_FILE
    return TOO_LARGE if limit and status.st_size > limit else read(path)


def locate(label: str, roots: Mapping[str, str]) -> str:
    """The path of the file that a label names."""
    root, _, rest = label.partition("/")
    return f"{roots[root].rstrip('/')}/{rest}" if root in roots else label


def utf16_problem(path: str) -> str:
    # A compiler would answer with pages of stray characters.
    return f"{path} is UTF-16 text: save it as UTF-8"


class Files:
    """The files under some roots, each examined once."""

    def __init__(self, roots: Mapping[str, str]) -> None:
        self.roots = dict(roots)
        self._examined: dict[str, File | None] = {}

    def path(self, label: str) -> str:
        return locate(label, self.roots)

    def get(self, label: str, limit: int | None = None) -> File | None:
        if label not in self._examined:
            try:
                self._examined[label] = examine(self.path(label), limit)
            except OSError:
                self._examined[label] = None
        return self._examined[label]

    def state(self, label: str, limit: int | None = None) -> str | None:
        return file.state if (file := self.get(label, limit)) else None


class Inputs(Files):
    """A recipe, and the files that it names as they are now. The headers come from footprint.py.

    Each directory that the recipe names is a root, called d0, d1 and so on. A file's label is its path from
    one of them, such as d0/../common.h, and so stays the same when the tree moves. A file that was reached in
    another way, such as by -I in the flags, has its absolute path for a label.
    """

    def __init__(self, recipe: Recipe, *, is_debug: bool | None = None) -> None:
        self.is_debug = settings.debug() if is_debug is None else is_debug
        if self.is_debug:
            from jitops.build import debugging

            recipe = debugging.with_checker(recipe)
        self.recipe = recipe
        units = [*recipe.sources, *(source for _, source in recipe.code_objects)]
        directories = [
            *(file.directory for file in (*units, *recipe.depends) if file.directory),
            *recipe.include_dirs,
        ]
        self._root_names = {path: f"d{i}" for i, path in enumerate(dict.fromkeys(directories))}
        super().__init__({**{name: path for path, name in self._root_names.items()}, "jitops": paths.INCLUDE})
        self.include_roots = [*(self._root_names[path] for path in recipe.include_dirs), "jitops"]
        self.declared = {self.label_of(unit): self._unit(unit) for unit in units}
        self.declared |= {self.label_of(file): self._require(file.path) for file in recipe.depends}
        self._examined |= self.declared

    def root_of(self, source: Source) -> str:
        return self._root_names[source.directory] if source.directory else INLINE

    def label_of(self, source: Source) -> str:
        return f"{self.root_of(source)}/{source.name}"

    def spelling(self, root: str) -> str:
        """What compilers call a root: its link in the workspace, or for line information its real path."""
        path = self.roots.get(root, root)
        return path if self.is_debug and _UNSPELLABLE.isdisjoint(path) else root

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
            "files": {label: file.state for label, file in self.declared.items()},
            **(self._debugging() if self.is_debug else {}),
        }

    def _debugging(self) -> dict[str, Any]:
        from jitops.build import debugging

        return {
            DEBUG_FLAGS: digest_of(debugging.all_flags(self.recipe.backend))[:16],
            "folders in the line information": self.roots,
        }

    @cached_property
    def key(self) -> str:
        """Names all builds of this description, whatever their headers held."""
        return description_key(self.recipe.module, self.description)

    def _unit(self, unit: Source) -> File:
        is_text = unit.suffix not in BINARY_SUFFIXES
        limit = limits.TEXT_BYTES if is_text else limits.OBJECT_BYTES
        if unit.text is None:
            file = self._require(unit.path, limit)
        else:
            file = TOO_LARGE if len(unit.text) > limit else File(hashlib.sha256(unit.text).hexdigest())
        if file is TOO_LARGE:
            raise BuildError(f"cannot build {self.recipe}: {limits.too_large(unit.path, limit)}")
        if is_text and file.is_utf16:
            raise BuildError(f"cannot build {self.recipe}: {utf16_problem(unit.path)}")
        return file

    def _require(self, path: str, limit: int | None = None) -> File:
        try:
            file = examine(path, limit)
        except OSError as error:
            raise BuildError(f"cannot build {self.recipe}: cannot read {path}: {error.strerror}") from None
        if file is NOT_A_FILE:
            raise BuildError(f"cannot build {self.recipe}: cannot read {path}: it is not a file")
        return file
