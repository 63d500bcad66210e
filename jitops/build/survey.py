"""From what the tools did in a workspace to the footprint of its library."""

import os
import re
import time
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path

from jitops.base import limits
from jitops.base.errors import BuildError
from jitops.build import commands, messages, tracing
from jitops.build.commands import Step
from jitops.build.footprint import Footprint, is_hashed, outline
from jitops.build.inputs import PROCESSOR, TOO_LARGE, File, Files, Inputs, Stamp
from jitops.build.ownership import LOCAL_HEADERS, Ownership
from jitops.build.recipe import SOURCE_SUFFIXES
from jitops.build.tracing import Note
from jitops.build.workspace import Workspace

_NATIVE = re.compile(rb"^(?!\s*#).*\b(march|mtune|mcpu)=native\b", re.MULTILINE)
_HAS_INCLUDE = re.compile(rb'__has_include(?:_next)?\s*\(\s*(?:["<]([^">\n\0]+)[">])?')
_LARGEST_OPTIONS = 1 << 20


class Changed(Exception):
    """A file may have changed while it was compiled, so the library must not be kept."""


class Untraced(Exception):
    """The tracer did not see the compiler, which must therefore run again and make depfiles."""


class Survey:
    def __init__(self, workspace: Workspace) -> None:
        """Raises Untraced."""
        self._workspace, self._recipe = workspace, workspace.inputs.recipe
        self._files = Files(workspace.inputs.roots)
        self._notes = {step.output: tracing.notes(workspace.trace_of(step)) for step in workspace.steps}
        self._owners = Ownership(workspace, (note.path for note in self._every(tracing.PROGRAM)))
        self._stamps: defaultdict[str, set[Stamp]] = defaultdict(set)
        # The labels for each part of the footprint.
        self._headers: set[str] = set()
        self._absent: set[str] = set()
        self._others: set[str] = set()
        self._surroundings: set[str] = set()

        for step in filter(workspace.has_run, workspace.steps):
            self._add_headers(step)
        self._add_relative_twins()
        self._add_others()
        self._headers = {label for label in self._headers if not self._was_temporary(label)}
        self._others = {label for label in self._others if not self._was_temporary(label)}
        self._add_processor()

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
            directory, name = (label, "") if label in inputs.roots else os.path.split(label)
            absent[directory].append(name or ".")
        footprint = Footprint(
            {label: states[label] for label in sorted(self._headers)},
            {directory: "/".join(names) for directory, names in sorted(absent.items())},
            {label: states[label] for label in sorted(self._others)},
            {label: outline(inputs.path(label)) for label in sorted(self._surroundings)},
        )
        if change := next(footprint.changes(self._files, could_build=True), None):
            raise Changed(change)
        return footprint

    def depends_only_on_its_text(self, step: Step) -> bool:
        """And on its command. A file that it only looked for, such as a profile, may be there next time."""
        if self._others or PROCESSOR in self._headers:
            return False
        return self._surroundings.isdisjoint(
            self._owners.label(note.path) for note in self._notes[step.output]
        )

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

    def _add_headers(self, step: Step) -> None:
        notes = [
            note for note in self._notes[step.output] if note.kind in (tracing.HEADER, tracing.NO_HEADER)
        ]
        for note in notes:
            # gcc looks at its working directory, and clang at a header's before the header.
            if (label := self._owners.label(note.path)) and self._owners.label(f"{note.path}/"):
                (self._headers if note.kind == tracing.HEADER else self._absent).add(label)
                self._stamps[label].add(note.stamp)
        if not step.unit.endswith(SOURCE_SUFFIXES):
            return
        paths = {note.path for note in notes}
        places = {root for root, path in self._files.roots.items() if not os.path.isdir(path)}
        places |= {
            path for path in self._owners.search_path.ignored if not f"{path}/".startswith(LOCAL_HEADERS)
        }
        if any(os.path.basename(path) == commands.DEFINES_HEADER for path in paths):
            self._assume_lookups(paths, places, set())
            return
        # It is linked statically, or ran elsewhere.
        if not step.depfile:
            raise Untraced
        if not (depfile := self._workspace.directory / step.depfile).exists():
            raise BuildError(
                f"cannot build {self._recipe}: the compiler ignored -MD, so its headers are unknown"
            )
        paths = set(tracing.dependencies(depfile))
        self._headers |= set(filter(None, map(self._owners.label, paths)))
        places |= {*self._owners.chosen.searched, *self._files.roots, *self._folders_of(paths)}
        self._assume_lookups(paths, places, self._names_asked_about(paths))

    def _folders_of(self, paths: set[str]) -> set[str]:
        return {os.path.dirname(path) for path in paths if self._owners.label(path)}

    def _assume_lookups(self, paths: set[str], places: set[str], more_names: set[str]) -> None:
        """Takes every name that was looked up anywhere to have been tried in these directories too.

        A compiler drops a directory that is missing or is a duplicate, which it may not stay.
        """
        if not (labels := set(filter(None, (self._owners.label(f"{place}/") for place in places)))):
            return
        folders = (*self._owners.search_path.searched, *self._folders_of(paths))
        prefixes = {os.path.join(folder.removeprefix("./"), "") for folder in folders}
        plain = [path.removeprefix("./") for path in paths]
        names = {path[len(prefix) :] for prefix in prefixes for path in plain if path.startswith(prefix)}
        for place in labels:
            exists = os.path.isdir(self._files.path(place))
            for label in (place + name for name in names | more_names):
                if not (exists and os.path.exists(path := self._files.path(label))):
                    self._absent.add(label)
                elif not os.path.isdir(path):
                    self._headers.add(label)

    def _names_asked_about(self, paths: set[str]) -> set[str]:
        names = set()
        for path in paths:
            for name in _HAS_INCLUDE.findall(_bytes_of(self._workspace.directory / path, limits.TEXT_BYTES)):
                if name:
                    names.add(os.fsdecode(name))
                elif label := self._owners.label(path):
                    messages.say(
                        f"the compiler could not be traced, so {self._recipe} will not rebuild when a file "
                        f"appears that a macro names for __has_include in {self._files.path(label)}"
                    )
        return names

    def _add_relative_twins(self) -> None:
        """A wrapper may make a root's path absolute, and then another checkout's own files must count."""
        for root, path in self._files.roots.items():
            prefix = os.path.join(os.path.realpath(path), "")
            if not any(f"{named}/".startswith(prefix) for named in self._owners.named):
                for labels in (self._headers, self._absent):
                    labels |= {
                        f"{root}/{label[len(prefix) :]}" for label in labels if label.startswith(prefix)
                    }

    def _add_others(self) -> None:
        # To clang, which preprocesses and assembles in one process, these looked like headers.
        depends = {os.path.realpath(file.path) for file in self._recipe.depends}
        found = {label for label in self._headers if label.endswith(".bc") or label.startswith(LOCAL_HEADERS)}
        self._headers -= found | {
            h for h in self._headers if depends and os.path.realpath(self._files.path(h)) in depends
        }
        for note in self._every(tracing.OTHER_FILE):
            # clang's -v reads cuda.h, only to print its version.
            if not note.path.endswith("/cuda.h") and (label := self._owners.other_label(note.path)):
                found.add(label)
                self._stamps[label].add(note.stamp)
        # Such as a plugin, which the dynamic linker reads.
        found |= {path for path in self._owners.named if os.path.isfile(path) and self._owners.label(path)}
        missed = {self._owners.other_label(note.path) for note in self._every(tracing.NO_OTHER_FILE)}

        # A wrapper may keep a log or a count, and the toolchain's identity has its own text.
        written = (note.path for note in self._every(tracing.WRITTEN))
        skipped = {*written, *self._workspace.toolchain.scripts, *self._headers, *self._absent}
        for label in found - skipped:
            is_plugin = any(flag.endswith(f"plugin={label}") for flag in self._recipe.flags)
            (self._others if is_plugin or is_hashed(self._files.path(label)) else self._surroundings).add(
                label
            )
        self._surroundings |= {label for label in missed if label and label.startswith("/")} - skipped - found
        if any(flag.startswith("-l") for flag in self._recipe.link_flags):
            self._surroundings.add("$LIBRARY_PATH")

    def _add_processor(self) -> None:
        toolchain, variables = self._workspace.toolchain, self._workspace.inputs.description["environment"]
        words = [*self._recipe.flags, *self._recipe.link_flags, *toolchain.host, *variables.values()]
        files = (Path(self._files.path(label)) for label in (*self._others, *toolchain.scripts))
        texts = [
            "\n".join(words).encode(errors="replace"),
            *(_bytes_of(file, _LARGEST_OPTIONS) for file in files),
        ]
        if any(b"=native" in text and b"\0" not in text and _NATIVE.search(text) for text in texts):
            self._headers.add(PROCESSOR)
            messages.say(
                f"{self._recipe} is compiled for the native processor, and other kinds will rebuild it"
            )


def _bytes_of(path: Path, most: int) -> bytes:
    try:
        with open(path, "rb") as stream:
            return stream.read(most)
    except OSError:
        return b""
