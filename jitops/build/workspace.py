"""The scratch directory in which one library is compiled.

Compilers are given only plain relative names there: a symlink for each directory, and for each source a line
that includes it through that. So no user's path reaches a shell, and a compiler cache hits wherever the tree
is.
"""

import os
import re
import time
from pathlib import Path

from jitops.build import commands, embedding, inputs
from jitops.build.commands import Step, Unit
from jitops.build.inputs import File, Inputs
from jitops.build.recipe import BINARY_SUFFIXES, Source
from jitops.build.toolchains import Toolchain
from jitops.errors import BuildError

LIBRARY = "library.so"
_EMBEDDED = "jitops_objects.s"


class Workspace:
    def __init__(self, directory: Path, scanned: Inputs, toolchain: Toolchain, watched: list[str]) -> None:
        """`watched` are the labels of files that an earlier attempt found to be inputs too."""
        self.directory, self.inputs, self.toolchain = directory, scanned, toolchain
        self._started = time.time_ns()
        self._watched = {label: self._read(label) for label in watched}
        recipe = scanned.recipe
        directory.mkdir()
        for name, path in scanned.roots.items():
            (directory / name).symlink_to(path)
        defines = "".join(f"#define {name} {value}\n" for name, value in recipe.defines)
        (directory / commands.DEFINES_HEADER).write_bytes(os.fsencode(defines))
        named = [*((None, source) for source in recipe.sources), *recipe.code_objects]
        named += recipe.supplied or ()
        self.units = [self._stage(index, name, source) for index, (name, source) in enumerate(named)]
        self.steps = self._plan()

    def _stage(self, index: int, code_object: str | None, source: Source) -> Unit:
        arch, content = self.inputs.recipe.arch, source.text or self.inputs.contents[source]
        binary = source.suffix in BINARY_SUFFIXES
        problem = embedding.suffix_problem(source.suffix, arch)
        if not problem and binary:
            problem = embedding.image_problem(content, arch)
        if problem:
            raise BuildError(f"cannot build {self.inputs.recipe} from {source.path}: {problem}")
        if source.is_includable:
            content = os.fsencode(f'#include "{self.inputs.label_of(source)}"\n')
        staged = f"u{index}{source.suffix}"
        (self.directory / staged).write_bytes(content)
        return Unit(source, staged, staged if binary else f"u{index}.o", code_object)

    def _plan(self) -> list[Step]:
        """The last step links."""
        compiled = [unit for unit in self.units if unit.output != unit.staged]
        steps = [
            step for unit in compiled for step in commands.compile_steps(self.inputs, self.toolchain, unit)
        ]
        # The cpu archs run a code object as ordinary linked code.
        on_host = self.inputs.recipe.backend == "cpu"
        linked = [unit.output for unit in self.units if on_host or not unit.code_object]
        if objects := {u.code_object: None if on_host else u.output for u in self.units if u.code_object}:
            (self.directory / _EMBEDDED).write_text(embedding.assembly(objects))
            linked.append(_EMBEDDED)
        link = commands.link_command(self.inputs, self.toolchain, linked, LIBRARY)
        return [*steps, Step(LIBRARY, link, needs=tuple(step.output for step in steps))]

    def _read(self, label: str) -> File | None:
        return inputs.try_read(inputs.locate(label, self.inputs.roots))

    def unscanned(self) -> list[str]:
        """The labels of the files that the compiler read and the scan missed."""
        depfiles = [self.directory / step.depfile for step in self.steps if step.depfile]
        if not all(depfile.exists() for depfile in depfiles):
            raise BuildError(
                f"cannot build {self.inputs.recipe}: the compiler ignored -MMD, so its headers are unknown"
            )
        labels = [label for depfile in depfiles for label in _dependencies(depfile)]
        own = {commands.DEFINES_HEADER, *(unit.staged for unit in self.units)}
        return self.inputs.unscanned(label for label in labels if label not in own)

    def hashes_if_unchanged(self, unscanned: list[str]) -> dict[str, str] | None:
        """The hashes of those files, or None if any input may have changed while it was compiled."""
        if Inputs(self.inputs.recipe).files != self.inputs.files:
            return None
        hashes = {}
        for label in unscanned:
            file = self._read(label)
            # The file server's clock may differ from this one, so only the first attempt relies on it.
            if not file or (
                file != self._watched[label] if label in self._watched else file.stamp[0] >= self._started
            ):
                return None
            hashes[label] = file.sha256
        return hashes

    def real_paths(self, text: str) -> str:
        """A compiler's output, with the user's paths for the workspace's."""
        names = {unit.staged: unit.source.path for unit in self.units}
        names |= {f"{root}/": os.path.join(path, "") for root, path in self.inputs.roots.items()}
        pattern = rf"(?<![\w/.])(?:{re.escape(str(self.directory))}/|\./)?({'|'.join(map(re.escape, names))})"
        return re.sub(pattern, lambda match: names[match[1]], text)


def _dependencies(depfile: Path) -> list[str]:
    text = os.fsdecode(depfile.read_bytes()).replace("\\\n", " ")
    words = re.findall(r"(?:\\[ \t]|[^ \t\n])+", text.partition(":")[2])
    return [re.sub(r"\\([ \t#:])|\$(\$)", r"\1\2", word).removeprefix("./") for word in words]
