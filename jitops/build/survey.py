"""From what the tools did in a workspace to the footprint of its library."""

import os
import re
import time
from collections import defaultdict
from collections.abc import Iterable, Mapping
from functools import cache
from pathlib import Path

from jitops.base import limits
from jitops.base.errors import BuildError
from jitops.build import commands, messages, tracing
from jitops.build.commands import Step
from jitops.build.footprint import Footprint
from jitops.build.inputs import PROCESSOR, TOO_LARGE, File, Files, Inputs, Stamp
from jitops.build.recipe import SOURCE_SUFFIXES
from jitops.build.tracing import Note
from jitops.build.workspace import Workspace

# What any program may read as it runs.
_SYSTEM = re.compile(r"/(proc|sys|dev(?!/shm)|usr/(lib\d*|share)/([\w-]+/)?(gconv|locale|zoneinfo))/|/etc/$")
# The folders of an install prefix.
_INSTALLED = re.compile(r"(s?bin|lib(32|64|exec)?|share|etc|include|nvvm|targets|\w+(-\w+)?-linux[-\w]*)/")
# A shared library is only named by the link, and is read when the library is loaded.
_SHARED_LIBRARY = re.compile(r"\.so(\.\d+)*$")
_NATIVE = re.compile(rb"\b(march|mtune|mcpu)=native\b")
_HAS_INCLUDE = re.compile(rb'__has_include(?:_next)?\s*\(\s*(?:["<]([^">\n\0]+)[">])?')
# Compilers search it by default, but it belongs to none of them.
_LOCAL_HEADERS = "/usr/local/include/"


class Changed(Exception):
    """A file may have changed while it was compiled, so the library must not be kept."""


class Untraced(Exception):
    """The tracer did not see the compiler, which must therefore run again and make depfiles."""


class Survey:
    def __init__(self, workspace: Workspace) -> None:
        self._workspace, self._recipe = workspace, workspace.inputs.recipe
        self._files = Files(workspace.inputs.roots)
        self._prefix = f"{workspace.directory}/"
        self._notes = {step.output: tracing.notes(workspace.trace_of(step)) for step in workspace.steps}
        self._stamps: defaultdict[str, set[Stamp]] = defaultdict(set)
        self._headers: set[str] = set()
        self._absent: set[str] = set()
        self._others: set[str] = set()

        self._everywhere, self._chosen = (
            tracing.search_path(workspace.directory / report) for report in commands.SEARCH_REPORTS
        )
        self._own = self._toolchains_directories()
        self._counts = cache(self._is_users)
        programs = (note.path for note in self._every(tracing.PROGRAM))
        self._installs = {"/", *(re.sub(r"(?s)(.*/)(s?bin|libexec)/.*", r"\1", path) for path in programs)}

        for step in workspace.steps:
            self._add_headers(step)
        self._add_others()
        temporary = set(filter(self._was_temporary, self._headers | self._others))
        self._headers -= temporary
        self._others -= temporary

    def files(self) -> dict[str, File | None]:
        """Those that count, as they are now."""
        headers = {label: self._files.get(label, limits.TEXT_BYTES) for label in sorted(self._headers)}
        return headers | {label: self._files.get(label) for label in sorted(self._others)}

    def footprint(self, earlier: Mapping[str, File | None]) -> Footprint:
        """Raises Changed. `earlier` is what files() gave after the last attempt, if there was one."""
        inputs, states = self._workspace.inputs, {}
        for label, file in Inputs(self._recipe).declared.items():
            if file != inputs.declared[label]:
                raise Changed(inputs.path(label))
        for label, found in self.files().items():
            if found is TOO_LARGE:  # which the tracer would have refused
                problem = limits.too_large(inputs.path(label), limits.TEXT_BYTES)
                raise BuildError(f"cannot build {self._recipe}: {problem}")
            if not found or not self._is_unchanged(label, found, earlier):
                raise Changed(inputs.path(label))
            states[label] = found.state
        absent: defaultdict[str, list[str]] = defaultdict(list)
        for label in sorted(self._absent):
            directory, name = (label, ".") if label in inputs.roots else os.path.split(label)
            absent[directory].append(name or ".")
        footprint = Footprint(
            {label: states[label] for label in sorted(self._headers)},
            {directory: "/".join(names) for directory, names in absent.items()},
            {label: states[label] for label in sorted(self._others)},
        )
        if change := next(footprint.changes(self._files, needs_others=True), None):
            raise Changed(change)
        return footprint

    def _is_unchanged(self, label: str, file: File, earlier: Mapping[str, File | None]) -> bool:
        if not file.stamp:
            return True
        if self._stamps[label] - {file.stamp}:
            return False
        if before := earlier.get(label) or self._workspace.inputs.declared.get(label):
            return file == before
        # For an untraced read there is only the clock. A file server's may differ, so a retry does without.
        return not self._workspace.started <= file.stamp[0] <= time.time_ns()

    def _was_temporary(self, label: str) -> bool:
        is_new = any(stamp[0] >= self._workspace.started for stamp in self._stamps[label])
        return is_new and not os.path.lexists(self._files.path(label)) and label.startswith("/")

    def _every(self, kind: str) -> Iterable[Note]:
        return (note for notes in self._notes.values() for note in notes if note.kind == kind)

    def _toolchains_directories(self) -> tuple[str, ...]:
        """What -nostdinc removes is the compiler's own. Flags, variables and wrappers add the rest."""
        everywhere, chosen = self._everywhere, self._chosen
        own = {*everywhere.searched, *everywhere.nonexistent} - {*chosen.searched, *chosen.nonexistent}
        own |= {*commands.toolkit_directories(self._workspace.toolchain)}
        # Such as /usr/include, if a flag names it again.
        repeated = {*everywhere.duplicates} - {*chosen.duplicates}
        real = (os.path.realpath(self._workspace.directory / path) for path in own | repeated)
        return tuple(map(_as_prefix, {*filter(os.path.isabs, own), *real}))

    def _label(self, path: str) -> str | None:
        """None for what is jitops' own in the workspace, or the toolchain's."""
        path = path.removeprefix(self._prefix)
        while path.startswith("./"):
            path = path[2:].lstrip("/")
        if not path.startswith("/"):
            return path if path.partition("/")[0] in self._files.roots else None
        return path if self._counts(path.rpartition("/")[0] or "/") else None

    def _directory_labels(self, paths: Iterable[str]) -> set[str]:
        return {label.removesuffix("/") for path in paths if (label := self._label(f"{path}/"))}

    def _is_users(self, directory: str) -> bool:
        plain = _as_prefix(directory)
        return not (
            plain.startswith((*self._own, f"{self._workspace.directory.parent}/")) or _SYSTEM.match(plain)
        )

    def _is_installed(self, path: str) -> bool:
        """Whether it came with one of the programs that ran."""
        path = _as_prefix(path)
        return any(path.startswith(top) and _INSTALLED.match(path, len(top)) for top in self._installs)

    def _add_headers(self, step: Step) -> None:
        notes = self._notes[step.output]
        found = {note.path for note in notes if note.kind == tracing.HEADER}
        is_traced = any(os.path.basename(path) == commands.DEFINES_HEADER for path in found)
        for note in notes:
            if note.kind not in (tracing.HEADER, tracing.NO_HEADER):
                continue
            # gcc looks at its working directory, and clang at a header's before the header.
            if (label := self._label(note.path)) and self._label(f"{note.path}/"):
                (self._headers if note.kind == tracing.HEADER else self._absent).add(label)
                self._stamps[label].add(note.stamp)
        if not step.unit.endswith(SOURCE_SUFFIXES):
            return
        if not is_traced:
            if not step.depfile:
                raise Untraced
            depfile = self._workspace.directory / step.depfile
            if not depfile.exists():
                raise BuildError(
                    f"cannot build {self._recipe}: the compiler ignored -MD, so its headers are unknown"
                )
            found = set(tracing.dependencies(depfile))
            self._headers |= set(filter(None, map(self._label, found)))
        self._others |= {path for path in found if path.startswith(_LOCAL_HEADERS) and os.path.isfile(path)}
        self._absent |= self._directory_labels(self._chosen.nonexistent)
        self._assume_lookups(found, is_traced)

    def _assume_lookups(self, found: set[str], is_traced: bool) -> None:
        """Where lookups were not seen, takes every name that was found to have been tried there.

        That is so of a directory that the compiler dropped as a duplicate, since a link may yet move, and of
        every directory if it was not traced, as when it is linked statically or runs elsewhere.
        """
        places = set(self._everywhere.duplicates)
        beside = {os.path.dirname(path) for path in found if self._label(path)}
        if not is_traced:
            places |= {*self._chosen.searched, *beside, *self._workspace.inputs.roots}
        if not (labels := self._directory_labels(places)):
            return
        prefixes = {
            os.path.join(re.sub(r"^\./", "", path), "") for path in (*self._everywhere.searched, *beside)
        }
        paths = [path.removeprefix("./") for path in found]
        names = {path[len(prefix) :] for prefix in prefixes for path in paths if path.startswith(prefix)}
        if not is_traced:
            names |= self._names_asked_about(found)
        for label in (os.path.join(place, name) for place in labels for name in names):
            (self._headers if os.path.exists(self._files.path(label)) else self._absent).add(label)

    def _names_asked_about(self, found: set[str]) -> set[str]:
        names = set()
        for path in found:
            for name in _HAS_INCLUDE.findall(_bytes_of(self._workspace.directory / path)):
                if name:
                    names.add(os.fsdecode(name))
                elif label := self._label(path):
                    messages.say(
                        f"the compiler could not be traced, so {self._recipe} will not rebuild when a file "
                        f"appears that a macro names for __has_include in {self._files.path(label)}"
                    )
        return names

    def _add_others(self) -> None:
        toolchain = self._workspace.toolchain
        given = "\n".join([*self._recipe.flags, *self._recipe.link_flags, *toolchain.host[1:]])
        # A wrapper may keep a log or a count, and the toolchain's identity has its own text.
        skipped = {note.path for note in self._every(tracing.WRITTEN)} | {*toolchain.scripts}
        for note in self._every(tracing.OTHER_FILE):
            label = self._label(note.path)
            if not label or label in skipped or _SHARED_LIBRARY.search(label):
                continue
            if label in given or not self._is_installed(label):
                self._others.add(label)
                self._stamps[label].add(note.stamp)
        self._others |= {path for path in re.findall(r"@(/[^\n,]+)", given) if os.path.isfile(path)}
        stems = {Path(label).stem for label in self._others}
        missed = (self._label(note.path) for note in self._every(tracing.NO_OTHER_FILE))
        self._absent |= {label for label in missed if label and Path(label).stem in stems} - skipped
        # clang's preprocessor and code generator are one process.
        self._others |= {label for label in self._headers if label.endswith(".bc")}
        self._headers -= self._others

        texts = [
            given.encode(errors="replace"),
            str(self._workspace.inputs.description["environment"]).encode(),
        ]
        texts += (_bytes_of(Path(self._files.path(label))) for label in (*self._others, *toolchain.scripts))
        if any(map(_NATIVE.search, texts)):
            self._headers.add(PROCESSOR)
            messages.say(
                f"{self._recipe} is compiled for the native processor, and other kinds will rebuild it"
            )


def _as_prefix(path: str) -> str:
    return os.path.join(os.path.normpath(path), "")


def _bytes_of(path: Path) -> bytes:
    try:
        with open(path, "rb") as stream:
            return stream.read(limits.TEXT_BYTES)
    except OSError:
        return b""
